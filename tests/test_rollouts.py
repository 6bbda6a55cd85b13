"""The episode loop, its seeds, and the workers that run it."""

import errno
import multiprocessing
import os
import tempfile
from pathlib import Path

import gymnasium as gym
import loky
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lunar_lander as ll
import toy_environments
from helpers import (
    LANDER,
    make_constant_policy,
    make_random_weights,
    make_sign_policy,
    read_log,
    replay,
    train,
    write_weights,
)


@pytest.mark.parametrize(("limit", "length", "terminated"), [(50, 4, True), (3, 3, False)])
@pytest.mark.parametrize("env_id", ["Counter-v0", "ReusedBuffers-v0"])
def test_episode_ends_either_way_with_its_arrays_aligned(env_id, limit, length, terminated):
    env = gym.make(env_id, max_episode_steps=limit, disable_env_checker=True)
    weights = make_constant_policy([0, 0], input_count=1)
    episode = ll.collect_episode(ll.adapt_spaces(env), weights, seed=0)

    assert episode.terminated is terminated
    assert episode.observations[:, 0].tolist() == list(range(length + 1))
    assert episode.rewards.tolist() == (10 * np.arange(length) + 5 + episode.actions).tolist()


@pytest.mark.parametrize(
    ("logits", "greedy", "expected"),
    [
        ([0, 0, 0, 0.1], True, {3}),
        ([0, 0, 0, 0.1], False, {0, 1, 2, 3}),
        ([-1000, 1000, -1000, 1000], False, {1, 3}),
    ],
)
def test_greedy_takes_the_likeliest_action_and_sampling_any_likely_one(logits, greedy, expected):
    episode = ll.collect_episode(gym.make(LANDER), make_constant_policy(logits), 0, greedy)
    assert set(episode.actions) == expected


@given(st.lists(st.integers(0, 2**64 - 1), min_size=3, max_size=3))
def test_purposes_share_no_seed_even_between_runs_and_all_fit_in_31_bits(seeds):
    purposes = [ll.TRAINING, ll.VALIDATION, ll.EVALUATION]
    blocks = list(map(ll.get_episode_seeds, seeds, purposes, strict=True))
    assert blocks[0].stop <= blocks[1].start and blocks[1].stop <= blocks[2].start
    assert blocks[2].stop <= 2**31 and min(map(len, blocks)) >= 10_000_000


def test_training_validation_selection_and_evaluation_have_episodes_of_their_own():
    write_weights("start.p", make_sign_policy(50))
    toy_environments.RESET_SEEDS.clear()
    train(resume="start.p", episodes=100, algorithm="plain")
    training_run_seeds = set(toy_environments.RESET_SEEDS) - {0}  # which only checks the interface
    assert len(training_run_seeds) == 100 + 50 + 200 + 100

    toy_environments.RESET_SEEDS.clear()
    replay(episodes=500)
    evaluation_seeds = sorted(set(toy_environments.RESET_SEEDS) - {0})
    assert training_run_seeds & set(evaluation_seeds) == set(evaluation_seeds[:100])


@pytest.mark.parametrize("algorithm", ["reinforce", "actor-critic"])
def test_the_seed_changes_the_result_and_the_workers_do_not(algorithm):
    def train_lander(**options):
        summary = train(env=LANDER, algorithm=algorithm, episodes=30, **options)
        returns = [row["score"] for row in read_log(summary["run_dir"], "training")]
        content = Path("w.p").read_bytes()
        os.remove("w.p")
        return content, summary["env_steps"], returns

    assert train_lander(workers=1) == train_lander(workers=3) != train_lander(workers=1, seed=1)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("name", ["Unseeded", "Stateful"])
def test_an_episode_depends_only_on_its_seed_and_the_weights(name):
    write_weights("w.p", make_sign_policy(1))
    options = {"env": f"toy_environments:{name}-v0", "episodes": 230}  # more than one call's worth
    result = replay(**options, workers=2)
    assert result == replay(**options, workers=1) and result["std"] > 0


@pytest.mark.parametrize(("core_count", "episodes", "expected"), [(3, 9, 3), (8, 2, 2), (1, 9, 0)])
def test_there_is_a_worker_for_each_core_and_episode(monkeypatch, core_count, episodes, expected):
    child_counts = []
    monkeypatch.setattr(loky, "cpu_count", lambda: core_count)
    monkeypatch.setattr(ll, "print_report", lambda *_: child_counts.append(count_workers()))

    write_weights("ws.p", make_random_weights())
    assert ll.main(["--eval", "--episodes", str(episodes)]) == 0
    assert child_counts == [expected]


def count_workers():
    return sum("LokyProcess" in " ".join(child.cmdline()) for child in psutil.Process().children())


def test_a_worker_that_cannot_start_leaves_nothing_behind(monkeypatch):
    process_class = loky.backend.get_context().Process
    start_process = process_class.start

    def start_only_one(process):
        if multiprocessing.active_children():
            raise OSError(errno.EAGAIN, "too many processes")
        start_process(process)

    monkeypatch.setattr(process_class, "start", start_only_one)
    with pytest.raises(ll.Failure, match="too many processes"):
        train(workers=2)

    for child in multiprocessing.active_children():
        child.join(timeout=30)
    assert not multiprocessing.active_children()


def test_a_full_temporary_directory_is_named_and_left_empty(monkeypatch):
    def run_out_of_space(_results):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    os.mkdir("scratch")
    monkeypatch.setattr(tempfile, "tempdir", os.path.abspath("scratch"))
    stub_pickle = type("StubPickle", (), {"dumps": run_out_of_space, "loads": ll.pickle.loads})
    monkeypatch.setattr(ll, "pickle", stub_pickle)  # the workers get the script's globals by value

    with pytest.raises(ll.Failure, match=r"temporary directory .*scratch: No space left"):
        train(workers=2)
    assert not os.listdir("scratch")
