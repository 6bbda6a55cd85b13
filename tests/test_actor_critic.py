"""The actor-critic: its advantages, its critic, its clipping and its entropy bonus."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lunar_lander as ll
from helpers import make_constant_policy, make_hyperparameters

pytestmark = pytest.mark.usefixtures("configure_tensorflow")

OBSERVATIONS = np.full((2, 8), 0.1, np.float32)


def make_learner(logits=(0, 0, 0, 0), **values):
    hyper = make_hyperparameters("actor-critic", mirror=False, **values)
    return ll.ActorCritic(make_constant_policy(logits), hyper)


def make_episode(rewards, terminated=True):
    length = len(rewards)
    observations = np.linspace([0.1] * 8, [-0.3] * 8, length + 1, dtype=np.float32)
    return ll.Episode(observations, np.zeros(length, int), np.array(rewards, float), terminated)


def make_bandit_batch(rewards):
    """One-step episodes of each action in turn, ten times over, from the same observation."""
    pairs = enumerate(rewards)
    return [ll.Episode(OBSERVATIONS, np.array([a]), np.array([r]), True) for a, r in pairs] * 10


def compute_probabilities(learner):
    odds = np.exp(ll.compute_logits(learner.policy.get_weights(), OBSERVATIONS[0]))
    return odds / odds.sum()


# TD errors: 1 + 0.5 * 4 - 2 = 1, then 2 - 4 = -2 if terminated or 2 + 0.5 * 8 - 4 = 2 if not.
@pytest.mark.parametrize(("terminated", "expected"), [(True, [0.5, -2]), (False, [1.5, 2])])
def test_gae_bootstraps_only_after_truncation(terminated, expected):
    advantages = ll.compute_gae(make_episode([1, 2], terminated), np.array([2.0, 4, 8]), 0.5, 0.5)
    assert advantages.tolist() == expected


@given(st.lists(st.tuples(st.floats(-100, 100), st.floats(-100, 100)), min_size=1, max_size=30))
def test_gae_with_lambda_1_is_the_return_less_the_baseline(steps):
    rewards, baseline = np.transpose(steps)
    advantages = ll.compute_gae(make_episode(rewards), np.append(baseline, 7), 0.99, gae_lambda=1)
    expected = ll.compute_discounted_returns(rewards, 0.99) - baseline
    np.testing.assert_allclose(advantages, expected, atol=1e-8)


@pytest.mark.parametrize(("ppo_lambda", "expected"), [(0, [1, 8]), (0.5, [3, 8]), (1, [5, 8])])
def test_ppo_lambda_sets_the_critic_targets(ppo_lambda, expected):
    learner = make_learner(gamma=0.5, ppo_lambda=ppo_lambda)  # a new critic predicts 0
    _, targets = learner.compute_critic_targets([make_episode([1, 8])])
    assert targets.tolist() == expected


def test_objective_clips_only_changes_that_improve_it():
    ratio = np.float32([2, 0.5, 2, 0.5, 1.125])
    advantages = np.float32([1, 1, -1, -1, 2])
    objective = ll.compute_clipped_objective(ratio, advantages, clip_range=0.25)
    assert objective.numpy().tolist() == [1.25, 0.5, -2, -0.75, 2.25]


def test_diagnostics_give_the_worked_values():
    old_logits = np.log(np.float32([[4, 2, 1, 1]] * 4))  # the ratios are 0.5, 1, 2 and 2
    zeros = np.zeros(4, np.float32)
    observations = np.zeros((4, 8), np.float32)
    metrics = make_learner().train_step(observations, np.arange(4), old_logits, zeros, zeros)

    assert float(metrics["clip_fraction"]) == 0.75
    assert float(metrics["approx_kl"]) == pytest.approx((1.5 - np.log(2)) / 4)
    assert float(metrics["entropy"]) == pytest.approx(np.log(4))


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_critic_learns_the_return_from_each_step_in_any_unit(unit):
    batch = [make_episode([20 * unit, 10 * unit])] * 20
    learner = make_learner(gamma=1)
    history = [learner.update(batch)["explained_variance"] for _ in range(6)]

    values, _ = learner.compute_critic_targets(batch[:1])
    assert values / unit == pytest.approx([30, 10], abs=1)
    assert history[0] < 0.5 and history[-1] > 0.99


def test_entropy_bonus_flattens_the_policy_if_no_action_is_better():
    learner = make_learner([2, 0, 0, 0])
    before = compute_probabilities(learner)[0]
    learner.update(make_bandit_batch([1.0] * 4))
    assert compute_probabilities(learner)[0] < before - 0.05


def test_advantages_are_normalized_so_the_reward_scale_does_not_matter():
    small = make_learner()
    large = make_learner()
    small.update(make_bandit_batch([1.0, 0, 0, 0]))
    large.update(make_bandit_batch([1100.0, 1000, 1000, 1000]))
    np.testing.assert_allclose(
        compute_probabilities(small), compute_probabilities(large), atol=5e-3
    )


def test_one_batch_raises_the_better_actions_only_to_about_the_clip_range():
    learner = make_learner(learning_rate=0.02)
    learner.update(make_bandit_batch([1.0, 1, 0, 0]))
    assert 1.2 < compute_probabilities(learner)[:2].sum() / 0.5 < 1.6  # unclipped, it would near 2


def test_each_epoch_uses_every_step_once_in_a_new_order():
    minibatches = list(make_learner(ppo_passes=2, ppo_minibatches=3).sample_minibatches(12))
    first_epoch, second_epoch = np.reshape(minibatches, (2, 12)).tolist()
    assert len(minibatches) == 6 and first_epoch != second_epoch
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(12))


def test_an_epoch_samples_200_steps_an_episode_from_a_batch_of_long_episodes():
    learner = make_learner(batch_size=3, ppo_passes=2, ppo_minibatches=2)
    first_epoch, second_epoch = map(set, np.reshape([*learner.sample_minibatches(3000)], (2, -1)))
    assert len(first_epoch) == len(second_epoch) == 600 < len(first_epoch | second_epoch)
