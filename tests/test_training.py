"""Whole training runs: what they learn, what their steps buy, and how they resume."""

import itertools
import math
from pathlib import Path

import numpy as np
import pytest

import lunar_lander as ll
import toy_environments
from helpers import (
    LANDER,
    SIGN,
    STUB_LANDER,
    assert_arrays_equal,
    make_constant_policy,
    make_random_weights,
    make_sign_policy,
    read_csv,
    read_log,
    read_settings,
    read_weights,
    replay,
    train,
    write_weights,
)

DEFAULTS = ll.ALGORITHMS["reinforce"]


def count_training_steps(summary):
    rows = read_csv(Path(summary["run_dir"], "metrics.csv"))
    return sum(10 * float(row["episode_length"]) for row in rows)


@pytest.mark.parametrize("algorithm", ["reinforce", "plain", "actor-critic"])
def test_cartpole_is_solved_and_most_steps_are_training(algorithm):
    summary = train(env="CartPole-v1", algorithm=algorithm, weights=None)
    assert summary["weights"] == "ws-CartPole-v1.p" and summary["passed"]
    assert summary["solved_at_episode"] <= summary["episodes"] < 5000
    assert count_training_steps(summary) > summary["env_steps"] / 2
    assert replay(env="CartPole-v1", weights=None)["mean"] == summary["score"] >= 475


@pytest.mark.parametrize(("algorithm", "episodes"), [("reinforce", 3000), ("actor-critic", 400)])
def test_a_short_run_learns_to_land(algorithm, episodes):
    summary = train(env=LANDER, algorithm=algorithm, episodes=episodes, stop_at=180, workers=2)
    assert summary["score"] > 150  # initial weights give about -200


def test_a_run_below_the_threshold_validates_only_at_its_end_and_saves_trained_weights():
    summary = train(env=LANDER, episodes=200)
    logged_step_count = int(read_log(summary["run_dir"], "training")[-1]["env_steps"])
    assert count_training_steps(summary) == pytest.approx(logged_step_count)

    initial = replay(env=LANDER, weights=Path(summary["run_dir"], "episode-0.p"))
    assert summary["chosen_at_episode"] > 0 and summary["score"] > initial["mean"] + 20


def test_a_policy_that_must_stay_stochastic_passes():
    assert train(env="toy_environments:Corridor-v0", head_start=(0, 0.5))["passed"]


@pytest.mark.parametrize("algorithm", ["reinforce", "actor-critic"])
def test_the_smallest_budget_still_trains_on_a_batch(algorithm):
    summary = train(env_kwargs={"reward": 2}, max_steps=1000, step_budget=1, algorithm=algorithm)
    assert (summary["episodes"], summary["chosen_at_episode"]) == (10, 10)
    assert not summary["already_good"]
    assert int(read_log(summary["run_dir"], "training")[0]["env_steps"]) == 10 * 1000


def test_episodes_overrides_the_default_stopping_rules_but_not_given_ones():
    options = {"env": STUB_LANDER, "head_start": (0, 50, 0, 50), "start_draws": 1}
    options["env_kwargs"] = {"rewards": [300] * 4}

    assert train(**options)["episodes"] == 100
    assert train(**options, episodes=253)["episodes"] == 253
    assert train(**options, episodes=253, stop_at=300)["episodes"] == 100
    assert train(**options, episodes=253, step_budget=20)["episodes"] == 20


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"baseline": True, "learning_rate": DEFAULTS.learning_rate, "batch_size": 10}),
        ({"baseline": False, "decay_to": 0}, {"baseline": False, "decay_to": 0}),
        ({"hidden": (8, 8)}, {"learning_rate": DEFAULTS.learning_rate, "hidden": [8, 8]}),
        ({"hidden": (16, 128)}, {"learning_rate": DEFAULTS.learning_rate / 4}),
        ({"resume": "wide.p"}, {"learning_rate": DEFAULTS.learning_rate / 4, "hidden": [16, 128]}),
        ({"hidden": (16, 128), "learning_rate": 0.01}, {"learning_rate": 0.01}),
        ({"algorithm": "plain", "hidden": DEFAULTS.hidden}, {"hidden": [32, 32], "sharpness": 1}),
        ({"algorithm": "plain"}, {"validate_every": 50, "validate_above": 100}),
        ({"algorithm": "actor-critic", "ppo_lambda": 0}, {"ppo_lambda": 0, "ppo_entropy": 0.003}),
        ({"algorithm": "actor-critic", "env": SIGN}, {"ppo_entropy": 0.03, "validate_every": 100}),
        ({"env": SIGN, "input_scale": [7]}, {"input_scale": [7], "validate_above": 4.5}),
    ],
)
def test_given_settings_override_the_algorithms_values(options, expected):
    write_weights("wide.p", make_random_weights((8, 16, 128, 4)))
    settings = read_settings(train(**{"env": STUB_LANDER, "episodes": 1} | options))
    assert {name: settings[name] for name in expected} == expected


def test_plain_has_the_handouts_values_and_no_additions():
    plain = ll.ALGORITHMS["plain"]
    assert (plain.hidden, plain.gamma, plain.batch_size) == ((15, 15), 0.99, 10)
    assert {*plain.input_scale, plain.output_scale, plain.sharpness, plain.last_layer_start} == {1}
    assert not (any(plain.head_start) or plain.mirror or plain.baseline)


@pytest.mark.parametrize(("baseline", "minimum"), [(False, 4), (True, 3.4)])
def test_resume_takes_its_sizes_from_the_file_and_keeps_learning(baseline, minimum):
    write_weights("start.p", make_sign_policy(0))  # a mean return of 2.5
    assert train(resume="start.p", episodes=500, baseline=baseline)["score"] > minimum
    assert read_weights("w.p")[2].shape == (1, 1)


@pytest.mark.parametrize(("logit", "expected"), [(0, 0), (2, 2), (20, DEFAULTS.resumed_spread)])
def test_resumed_logits_are_scaled_down_only_as_far_as_exploration_needs(logit, expected):
    write_weights("start.p", make_constant_policy([logit, -logit], input_count=1))
    summary = train(resume="start.p", episodes=10)

    [row] = read_csv(Path(summary["run_dir"], "metrics.csv"))
    p = 1 / (1 + math.exp(2 * expected))
    assert float(row["entropy"]) == pytest.approx(
        -p * math.log(p) - (1 - p) * math.log(1 - p), 1e-4
    )


@pytest.mark.parametrize("options", [{"episodes": 50, "learning_rate": 1}, {"stop_at": 5}])
def test_resume_never_ends_below_its_initial_weights(options):
    write_weights("w.p", make_sign_policy(50))
    summary = train(resume="w.p", **options)

    assert summary["episodes"] == options.get("episodes", 0)
    assert summary["already_good"] is ("stop_at" in options)
    assert_arrays_equal(read_weights("w.p"), make_sign_policy(50))


def test_each_resume_trains_and_selects_on_episodes_of_its_own_with_the_same_seed():
    write_weights("w.p", make_sign_policy(0))
    seed_sets = []
    for options in ({"weights": "other.p"}, {"resume": "w.p"}, {"resume": "w.p"}):
        toy_environments.RESET_SEEDS.clear()
        train(episodes=200, algorithm="plain", **options)
        seed_sets.append(set(toy_environments.RESET_SEEDS) - {0})  # which checks the interface

    evaluation_seeds = set(ll.get_episode_seeds(0, ll.EVALUATION)[:100])
    for first, second in itertools.combinations(seed_sets, 2):
        assert first & second == evaluation_seeds


def test_resume_chooses_under_the_time_limit_of_the_verdict():
    write_weights("w.p", make_constant_policy([-1, 1], input_count=1))
    options = {"max_steps": 2, "episodes": 300, "learning_rate": 0.1, "discount_from": "start"}
    summary = train(env="toy_environments:Reversal-v0", resume="w.p", **options)

    assert summary["best_at_episode"] > 0  # under the short limit, the new weights are better
    assert summary["chosen_at_episode"] == 0 and summary["score"] == summary["previous_score"]


def test_resumed_weights_with_huge_logits_are_saved_under_80():
    write_weights("start.p", make_sign_policy(300))
    assert train(resume="start.p")["score"] == 5

    for path in Path().glob("**/*.p"):
        peak = abs(ll.compute_logits(read_weights(path), np.float32([1]))).max()
        assert peak < 80 or path.name == "start.p"


def test_divergence_is_an_error_and_writes_no_weights(monkeypatch):
    monkeypatch.setattr(ll, "normalize_values", lambda values: values * np.nan)
    with pytest.raises(ll.Failure, match="diverged"):
        train()
    assert not Path("w.p").exists()
