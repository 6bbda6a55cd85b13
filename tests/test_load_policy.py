"""load_policy: a saved policy in the user's own loop."""

import re
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import lunar_lander as ll
import toy_environments
from helpers import (
    ROOT,
    SHIPPED_WEIGHTS,
    make_constant_policy,
    make_random_weights,
    run_script,
    write_weights,
)


def sample_actions(count, **options):
    policy = ll.load_policy("w.p", **options)
    return [policy(np.zeros(8)) for _ in range(count)]


def test_actions_follow_the_softmax_unless_greedy():
    write_weights("w.p", make_constant_policy(np.log([0.1, 0.2, 0.4, 0.3])))
    frequencies = np.bincount(sample_actions(10_000, seed=0)) / 10_000
    np.testing.assert_allclose(frequencies, [0.1, 0.2, 0.4, 0.3], atol=0.015)
    assert {(type(action), action) for action in sample_actions(50, greedy=True)} == {(int, 2)}


def test_a_seed_makes_the_actions_repeatable():
    write_weights("w.p", make_constant_policy([0, 0, 0, 0]))
    assert sample_actions(50, seed=1) == sample_actions(50, seed=1) != sample_actions(50, seed=2)
    assert sample_actions(50) != sample_actions(50)


@pytest.mark.parametrize("kind", ["number", "scalar", "tuple", "matrix", "dict"])
def test_a_raw_observation_gives_the_action_of_its_flattened_form(kind):
    env = toy_environments.make_sign_as(kind)
    space = env.observation_space
    weights = make_random_weights((gym.spaces.flatdim(space), 5, 3, 2), seed=4)
    weights[-1] -= ll.compute_logits(weights, gym.spaces.flatten(space, env.reset(seed=0)[0])) * 0.9
    write_weights("w.p", weights)
    policy = ll.load_policy("w.p", greedy=True, env=env if kind in ("tuple", "dict") else None)

    for seed in range(10):
        observation, _ = env.reset(seed=seed)
        logits = ll.compute_logits(weights, gym.spaces.flatten(space, observation))
        assert policy(observation) == logits.argmax()


def test_actions_start_where_the_environments_do():
    write_weights("w.p", make_constant_policy([0, 50], input_count=1))
    assert ll.load_policy("w.p", env=toy_environments.Counter())([0]) == 6


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: ll.load_policy("missing.p"), "No such file"),
        (lambda: ll.load_policy(None), "as a path"),
        (lambda: ll.load_policy("short.p"), "shapes do not fit"),
        (lambda: ll.load_policy("empty-list.p"), "shapes do not fit"),
        (lambda: ll.load_policy("w.p", seed=-1), "seed -1"),
        (lambda: ll.load_policy("w.p", env=toy_environments.Sign()), "has 4 actions"),
        (lambda: ll.load_policy("w.p")(np.zeros(4)), "takes 8 inputs"),
        (lambda: ll.load_policy("w.p")((np.zeros(8), {})), "takes 8 inputs.*reset returns"),
        (lambda: ll.load_policy("w.p")({"x": 1}), "give load_policy the env"),
        (lambda: ll.load_policy("w.p")(np.full(8, np.nan)), "takes 8 inputs"),
    ],
)
def test_bad_input_raises_failure(call, expected):
    write_weights("w.p", make_random_weights())
    write_weights("short.p", make_random_weights()[:3])
    write_weights("empty-list.p", [])
    with pytest.raises(ll.Failure, match=expected):
        call()


@pytest.mark.parametrize("kind", ["number", "scalar", "tuple", "matrix", "dict"])
def test_the_whole_result_of_reset_is_named_as_such(kind):
    env = toy_environments.make_sign_as(kind)
    write_weights("w.p", make_random_weights((gym.spaces.flatdim(env.observation_space), 2, 2, 2)))
    with pytest.raises(ll.Failure, match=r"reset returns \(observation, info\)"):
        ll.load_policy("w.p", env=env)(env.reset(seed=0))


def test_the_readmes_loop_lands_without_tensorflow():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    [source] = re.findall(r"```python\n([^`]*load_policy[^`]*)```", readme)
    shutil.copy(SHIPPED_WEIGHTS, "ws.p")
    Path("tensorflow.py").write_text("raise SystemExit('TensorFlow was imported')")
    assert float(run_script(source)) > 200
