"""Part I's loop: when it validates, which checkpoint it keeps, and when it stops."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import lunar_lander as ll
from helpers import make_constant_policy, make_hyperparameters


def run_learn(means, **values):
    """Learn with stubs. `means` has (training mean, validation mean) for each 100 episodes."""
    result = SimpleNamespace(checkpoints=[], validations=[], training_seeds=[])
    collector = SimpleNamespace(step_count=0)

    def collect_rollouts(weights, seeds):
        collector.step_count += len(seeds)
        is_validation = seeds[0] >= ll.get_episode_seeds(0, ll.VALIDATION).start
        if is_validation:
            result.validations.append(list(seeds))
        else:
            result.training_seeds += seeds

        mean = means[(len(result.training_seeds) - 1) // 100][is_validation]
        return [ll.Episode(None, None, np.float64(mean), True)] * len(seeds)

    def get_weights():
        return make_constant_policy([len(result.training_seeds) / 100, 0])

    collector.collect_rollouts = collect_rollouts
    learner = SimpleNamespace(policy=SimpleNamespace(get_weights=get_weights), update=len)
    hyper = make_hyperparameters(**{"episodes": 100 * len(means), "sharpness": 4} | values)
    result.best = ll.learn(
        collector,
        hyper,
        weights=get_weights(),
        algorithm=lambda *_: learner,
        on_checkpoint=result.checkpoints.append,
    )
    return result


def test_below_the_threshold_the_training_mean_ranks_checkpoints_at_no_cost():
    result = run_learn([(-150, 0), (199, 0), (50, 0)])
    assert (result.best.episode, result.best.mean_return, result.validations) == (200, 199, [])
    assert result.best.weights[-1].tolist() == [2, 0]  # the policy that earned it, unscaled


def test_from_the_threshold_scaled_checkpoints_are_validated_on_fixed_episodes():
    result = run_learn([(199, 0), (200, 260), (270, 250), (150, 0)], validation_episodes=7)
    assert [each.is_validated for each in result.checkpoints] == [False, False, True, True, False]
    assert (result.best.episode, result.best.mean_return) == (200, 260)
    assert result.best.weights[-1].tolist() == [8, 0]

    first, second = result.validations
    assert first == second and len(set(first)) == 7


def test_a_poor_validation_does_not_displace_a_better_training_mean():
    assert run_learn([(190, 0), (210, 100)]).best.episode == 100


@pytest.mark.parametrize(("stop_at", "expected"), [(249, 200), (250, 200), (251, 300), (261, 400)])
def test_training_stops_when_validation_reaches_stop_at(stop_at, expected):
    result = run_learn([(270, 240), (270, 250), (270, 260), (270, 0)], stop_at=stop_at)
    assert len(result.training_seeds) == expected


def test_a_stop_at_below_the_threshold_is_met_only_in_validation():
    result = run_learn([(60, 40), (60, 55), (60, 99)], stop_at=50)
    assert (result.best.episode, result.best.mean_return) == (200, 55)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"episodes": 123}, [0, 100, 123]),
        ({"episodes": 100, "validate_every": 35}, [0, 40, 80, 100]),
        ({"step_budget": 125}, [0, 100, 130]),
        ({"step_budget": 1}, [0, 10]),
    ],
)
def test_checkpoints_come_at_the_interval_and_at_the_end(values, expected):
    result = run_learn([(-5, 0)] * 3, **values)
    assert [checkpoint.episode for checkpoint in result.checkpoints] == expected
    assert len(set(result.training_seeds)) == expected[-1] and result.best.episode > 0


@pytest.mark.parametrize("training_mean", [0, 250])
def test_every_checkpoint_has_logits_under_80(training_mean):
    result = run_learn([(training_mean + index / 100, 0) for index in range(90)])
    peaks = [checkpoint.weights[-1].max() for checkpoint in result.checkpoints]
    assert 78 < max(peaks) < 80


@pytest.mark.parametrize(
    ("values", "episode_count", "expected"),
    [({}, 2, 3), ({"start_draws": 2}, 2, 2), ({"step_budget": 1}, 2, 1), ({}, 1, 1)],
)
def test_initial_weights_are_resampled_until_the_returns_differ(values, episode_count, expected):
    sampled = []
    collector = SimpleNamespace(step_count=1)

    def collect_rollouts(weights, seeds):
        sampled.append(weights)
        returns = seeds if len(sampled) == 3 else [0] * len(seeds)
        return [ll.Episode(None, None, np.float64(each), True) for each in returns]

    collector.collect_rollouts = collect_rollouts
    hyper = make_hyperparameters(**values)
    weights, _ = ll.collect_first_batch(collector, hyper, range(episode_count))

    assert len(sampled) == expected and weights is sampled[-1]
    assert all((first[0] != second[0]).any() for first, second in itertools.pairwise(sampled))
