"""Part I's loop: when it validates, which checkpoint it keeps, and when it stops."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import lunar_lander as ll
from helpers import make_constant_policy, make_hyperparameters


def run_learn(means, **values):
    """Learn with stubs. The weights after n training episodes have the logits [n / 100, 1].

    `means` has (training mean, validation mean) for each 100 episodes. A validation mean may be a
    function of the logits.
    """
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
        mean = mean(*weights[-1]) if callable(mean) else mean
        return [ll.Episode(None, None, np.float64(mean), True)] * len(seeds)

    def get_weights():
        return make_constant_policy([len(result.training_seeds) / 100, 1])

    collector.collect_rollouts = collect_rollouts
    values = {"episodes": 100 * len(means), "sharpness": 4, "validate_above": 200} | values
    policy = SimpleNamespace(get_weights=get_weights)
    learner = SimpleNamespace(policy=policy, update=len, hyper=make_hyperparameters(**values))
    history = ll.History()
    history.report_checkpoint = result.checkpoints.append

    result.best = ll.learn(learner, collector, history, seed=0)
    return result


def get_logits(checkpoint):
    return pytest.approx(checkpoint.weights[-1].tolist())


def test_below_the_threshold_a_checkpoint_is_the_average_that_earned_the_training_mean():
    result = run_learn([(-150, 0), (199, 0), (210, 220)])
    first, second, _ = result.checkpoints
    assert (first.mean_return, second.mean_return, len(result.validations)) == (-150, 199, 1)
    assert [get_logits(first), get_logits(second)] == [[0.45, 1], [1.45, 1]]


def test_the_average_weights_each_batch_by_its_episodes_in_the_training_mean():
    *_, checkpoint, _ = run_learn([(0, 0)] * 2, episodes=130, batch_size=60).checkpoints
    assert get_logits(checkpoint) == [(30 * 0 + 60 * 0.6 + 10 * 1.2) / 100, 1]


def test_from_the_threshold_scaled_checkpoints_are_validated_on_fixed_episodes():
    result = run_learn([(199, 0), (200, 260), (240, 250), (150, 0)], validation_episodes=7)
    assert [each.is_validated for each in result.checkpoints] == [False, True, True, False]
    assert (result.best.episode, result.best.mean_return) == (200, 260)
    assert get_logits(result.best) == [4 * 1.45, 4]

    first, second = result.validations
    assert first == second and len(set(first)) == 7


@pytest.mark.parametrize(("unscaled_mean", "expected"), [(209, 1), (205, 1), (204, 4)])
def test_scaling_is_kept_only_where_it_scores_higher(unscaled_mean, expected):
    best = run_learn([(210, lambda _, factor: unscaled_mean if factor == 1 else 205)]).best
    assert (best.weights[-1][1], best.mean_return) == (expected, max(unscaled_mean, 205))


def test_unscaled_weights_are_not_validated_if_their_training_mean_is_behind_the_best():
    assert len(run_learn([(200, 260), (250, 240)]).validations) == 2


def test_without_scaling_a_checkpoint_is_validated_once():
    assert len(run_learn([(210, 205)], sharpness=1).validations) == 1


@pytest.mark.parametrize(
    ("mean", "stop_at", "expected"),
    [(269, 274, 30), (270, 274, 150), (260, 260, 150), (259, 260, 30)],
)
def test_a_validation_is_abandoned_only_below_both_thresholds(mean, stop_at, expected):
    result = run_learn([(200, mean)], stop_at=stop_at)
    assert len(set().union(*result.validations)) == expected and result.best.mean_return == mean


def test_a_poor_validation_does_not_displace_a_better_training_mean():
    assert run_learn([(190, 0), (210, 100)]).best.episode == 100


@pytest.mark.parametrize(
    ("optimum", "episode"), [([1.45, 1], 200), ([5.8, 4], 200), ([3, 1], 300), ([12, 4], 300)]
)
def test_with_no_validated_best_it_is_compared_with_the_last_weights_each_also_scaled(
    optimum, episode
):
    result = run_learn([(-150, 0), (199, 0), (50, lambda logit, _: 7 - abs(logit - optimum[0]))])
    assert (get_logits(result.best), result.best.episode) == (optimum, episode)
    assert result.best.mean_return == pytest.approx(7) and result.checkpoints[-1] is result.best
    assert result.validations == [result.validations[0]] * 4 and len(result.validations[0]) == 30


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
        ({"episodes": 123}, [100, 123]),
        ({"episodes": 100, "validate_every": 35}, [40, 80, 100]),
        ({"step_budget": 125}, [100, 130]),
        ({"step_budget": 1}, [10]),
    ],
)
def test_checkpoints_come_at_the_interval_and_at_the_end(values, expected):
    result = run_learn([(-5, 0)] * 3, **values)
    assert [checkpoint.episode for checkpoint in result.checkpoints[:-1]] == expected
    assert len(set(result.training_seeds)) == expected[-1] and result.best.episode > 0


@pytest.mark.parametrize("training_mean", [0, 250])
def test_every_checkpoint_has_logits_under_80(training_mean):
    result = run_learn([(training_mean + index / 100, 260) for index in range(90)])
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
    hyper = make_hyperparameters(**values, batch_size=episode_count)
    weights = ll.choose_initial_weights(collector, hyper, seed=0)

    assert len(sampled) == expected and weights is sampled[-1]
    assert all((first[0] != second[0]).any() for first, second in itertools.pairwise(sampled))
