"""Eqs. 1-4 and the baseline, against worked values and finite differences."""

import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lunar_lander as ll
import toy_environments
from helpers import (
    flatten_weights,
    make_constant_policy,
    make_hyperparameters,
    make_random_batch,
    make_random_weights,
)

pytestmark = pytest.mark.usefixtures("configure_tensorflow")


def test_layers_give_the_worked_value():
    layers = [[[1, 0], [0, 2]], [0, -1], [[1], [-1]], [0.5], [[2, -2]], [0, 1]]
    # h1 = tanh([0.5, 1]) = [0.46212, 0.76159]; h2 = tanh(0.20052) = 0.19788
    logits = ll.compute_logits([np.array(layer) for layer in layers], np.array([0.5, 1]))
    np.testing.assert_allclose(logits, [0.39576, 0.60424], atol=1e-5)


def test_log_probs_and_entropy_are_those_of_the_softmax():
    logits = np.log(np.float32([[1, 3], [2, 2]]))
    log_probs = ll.compute_log_probs(logits, np.int32([1, 0]))
    np.testing.assert_allclose(np.exp(log_probs), [0.75, 0.5], rtol=1e-6)
    np.testing.assert_allclose(ll.compute_entropy(logits), [0.562335, np.log(2)], rtol=1e-5)


def test_actions_in_an_episode_follow_the_softmax():
    probabilities = [0.02, 0.08, 0.3, 0.6]  # negated Gumbel noise gives under 0.003 for the first
    env = toy_environments.Sign()
    env.action_space = gym.spaces.Discrete(4)
    weights = make_constant_policy(np.log(probabilities), input_count=1)

    episode = ll.collect_episode(gym.wrappers.TimeLimit(env, 20_000), weights, seed=0)
    np.testing.assert_allclose(np.bincount(episode.actions) / 20_000, probabilities, atol=0.007)


def test_action_noise_is_independent_of_the_environments_generator():
    env_noise = gym.utils.seeding.np_random(7)[0].gumbel(size=4)
    assert not np.allclose(next(ll.generate_gumbel_noise(7, 4)), env_noise)


@pytest.mark.parametrize(("origin", "expected"), [("step", [3, 4, 4]), ("start", [3, 2, 1])])
def test_discounted_returns_give_the_worked_values(origin, expected):
    assert ll.compute_discounted_returns(np.array([1.0, 2, 4]), 0.5, origin).tolist() == expected


@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
def test_normalization_gives_the_worked_values_in_any_unit(unit):
    returns = unit * np.array([1.0, 1, 5, 5])
    np.testing.assert_allclose(ll.normalize_values(returns), [-1, -1, 1, 1])


@given(st.floats(-1000, 1000), st.integers(1, 50))
def test_constant_returns_normalize_to_zero(value, length):
    returns = np.full(length, value)
    assert not ll.normalize_values(returns).any()


def compute_objective(weights, batch, gamma, origin):
    """The function whose gradient is Eq. 4, written straight from the assignment."""
    total = 0
    for observations, actions, rewards, _ in batch:
        steps = range(len(rewards))
        returns = np.array(
            [
                sum(gamma ** (k if origin == "start" else k - t) * rewards[k] for k in steps[t:])
                for t in steps
            ]
        )
        y = np.exp(ll.compute_logits(weights, observations[:-1]))
        y /= y.sum(axis=1, keepdims=True)
        total += np.log(y[steps, actions]) @ ((returns - returns.mean()) / returns.std())
    return total / len(batch)


def estimate_gradient(weights, *objective_arguments):
    """Eq. 4 by central differences, as one vector."""

    def perturb_objective(layer, index, delta):
        perturbed = [array.astype(float) for array in weights]
        perturbed[layer][index] += delta
        return compute_objective(perturbed, *objective_arguments)

    indices = [(n, index) for n, array in enumerate(weights) for index in np.ndindex(array.shape)]
    differences = [perturb_objective(*i, 1e-6) - perturb_objective(*i, -1e-6) for i in indices]
    return np.array(differences) / 2e-6


@pytest.mark.parametrize("origin", ["step", "start"])
def test_each_update_is_one_adam_step_along_eq_4_and_reports_its_metrics(origin):
    values = {"gamma": 0.9, "discount_from": origin, "adam_betas": (0.7, 0.8)}
    learner = ll.Reinforce(make_random_weights(), make_hyperparameters("plain", **values))
    first_moment = second_moment = 0

    for t, lengths in enumerate([[3, 12], [9, 7, 5], [4]], start=1):
        before = learner.policy.get_weights()
        batch = make_random_batch(lengths, seed=t)
        gradient = estimate_gradient(before, batch, 0.9, origin)
        first_moment = 0.7 * first_moment + 0.3 * gradient
        second_moment = 0.8 * second_moment + 0.2 * gradient**2
        expected = 0.005 * (first_moment / (1 - 0.7**t)) / np.sqrt(second_moment / (1 - 0.8**t))

        metrics = learner.update(batch)
        change = flatten_weights(learner.policy.get_weights()) - flatten_weights(before)
        is_above_epsilon = second_moment > 1e-6
        np.testing.assert_allclose(change[is_above_epsilon], expected[is_above_epsilon], atol=2e-5)

        expected_loss = -compute_objective(before, batch, 0.9, origin)
        assert float(metrics["loss"]) == pytest.approx(expected_loss, abs=1e-4)
        assert float(metrics["gradient_norm"]) == pytest.approx(np.linalg.norm(gradient), rel=1e-3)


def test_learning_rate_decays_linearly_to_its_floor():
    # With both betas at 0, Adam moves every weight by exactly the learning rate.
    values = {"learning_rate": 0.01, "decay_to": 0.2, "decay_steps": 4, "adam_betas": (0, 0)}
    learner = ll.Reinforce(make_random_weights(), make_hyperparameters("plain", **values))

    for expected in (0.01, 0.008, 0.006, 0.004, 0.002, 0.002):
        before = learner.policy.get_weights()[5]
        metrics = learner.update(make_random_batch([30]))
        np.testing.assert_allclose(abs(learner.policy.get_weights()[5] - before), expected, 0.01)
        assert float(metrics["learning_rate"]) == pytest.approx(expected)


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1e6, 0), (1, 5)])
def test_baseline_fits_returns_that_its_features_predict_in_any_unit(unit, offset):
    batch = make_random_batch([40] * 10)
    for observations, _, rewards, _ in batch:
        x = observations[:-1].astype(float)
        rewards[:] = x[:, 0] * x[:, 3] + abs(x[:, 1]) - x[:, 2] + (np.arange(40) / 40) ** 3
        observations[:] = unit * observations + offset

    hyper = ll.Hyperparameters(gamma=0, input_scale=[1 / unit] * 8, input_centre=[offset] * 8)
    learner = ll.Reinforce(make_random_weights(), hyper)
    _, metrics = learner.compute_advantages(batch)
    assert metrics["explained_variance"] == pytest.approx(1)


def test_the_baseline_is_subtracted_before_normalizing():
    # The episodes differ only in their returns, so the baseline is the mean of those: [3, 7].
    rewards = [[0.0, 2], [6.0, 12]]
    batch = [ll.Episode(np.zeros((3, 8)), None, np.array(each), True) for each in rewards]
    learner = ll.Reinforce(make_random_weights(), ll.Hyperparameters(gamma=0))

    advantages, metrics = learner.compute_advantages(batch)
    np.testing.assert_allclose(advantages, [1, -1, -1, 1])  # from [-3, -5] and [3, 5]
    assert metrics["explained_variance"] == pytest.approx(1 - 17 / 21, abs=1e-5)


@pytest.mark.parametrize("baseline", [False, True])
@given(st.lists(st.integers(2, 80), min_size=10, max_size=10))
def test_each_episodes_advantages_have_mean_0_and_deviation_1(baseline, lengths):
    learner = ll.Reinforce(make_random_weights(), ll.Hyperparameters(baseline=baseline))
    advantages, _ = learner.compute_advantages(make_random_batch([100, *lengths]))

    for episode_advantages in np.split(advantages, np.cumsum([100, *lengths[:-1]])):
        assert episode_advantages.mean() == pytest.approx(0, abs=1e-9)
        assert episode_advantages.std() == pytest.approx(1)


@pytest.mark.parametrize(("batch_size", "window"), [(1, 30), (10, 30), (20, 40), (40, 40)])
def test_baseline_is_fitted_on_the_recent_batches(batch_size, window):
    baseline = ll.LinearBaseline(ll.Hyperparameters(batch_size=batch_size))
    batch = [ll.Episode(np.zeros((2, 8)), None, None, True)] * batch_size

    for returns in np.arange(120).reshape(-1, batch_size, 1):
        [prediction], *_ = baseline.fit_predict(batch, list(returns))
    assert prediction == pytest.approx(np.mean(range(120 - window, 120)))


def test_baseline_fits_64_one_hot_inputs_in_little_memory():
    states = np.arange(641) % 64
    episode = ll.Episode(np.eye(64, dtype=np.float32)[states], None, None, True)
    returns = np.sin(states[:-1])
    baseline = ll.LinearBaseline(ll.Hyperparameters(input_scale=[4] * 64, input_centre=[0] * 64))

    tracemalloc.start()
    predictions = baseline.fit_predict([episode] * 10, [returns] * 10)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    np.testing.assert_allclose(predictions[0], returns, atol=1e-5)
    assert peak_bytes < 20 * 2**20  # a feature for every pair of inputs would take 500 MB


def test_scales_do_not_change_what_the_network_computes():
    hyper = ll.Hyperparameters(mirror=False, input_centre=np.linspace(-0.1, 0.1, 8))
    weights = [array / 10 for array in make_random_weights()]
    network = ll.Network(weights, hyper)
    [(observations, *_)] = make_random_batch([40])

    expected = ll.compute_logits(weights, observations)
    np.testing.assert_allclose(network(observations), expected, atol=1e-5)
    np.testing.assert_allclose(
        ll.compute_logits(network.get_weights(), observations), expected, 1e-4
    )


def test_scales_set_how_fast_the_weights_move():
    hyper = ll.Hyperparameters(mirror=False, baseline=False)
    weights = [array / 10 for array in make_random_weights()]
    learner = ll.Reinforce(weights, hyper)
    learner.update(make_random_batch([40]))

    pairs = zip(learner.policy.get_weights(), weights, strict=True)
    W1, b1, *_, b3 = (abs(after - before) / hyper.learning_rate for after, before in pairs)
    np.testing.assert_allclose(W1.max(axis=1), hyper.input_scale, rtol=0.01)
    np.testing.assert_allclose([b1.max(), b3.max()], [1, hyper.output_scale], rtol=0.01)


def test_plain_has_glorot_initialization_and_the_default_its_initial_bias():
    rng = np.random.default_rng(0)
    weights = ll.sample_initial_weights(rng, make_hyperparameters("plain", hidden=(392, 396)))
    deviations = [array.std() for array in weights]
    np.testing.assert_allclose(deviations, [200**-0.5, 0, 394**-0.5, 0, 200**-0.5, 0], rtol=0.06)

    weights = ll.sample_initial_weights(rng, ll.Hyperparameters())
    logits = ll.compute_logits(weights, np.full(8, 0.1, np.float32))
    np.testing.assert_allclose(logits, [2.2, 0, 0.7, 0], atol=0.5)


@pytest.mark.parametrize("mirror", [False, True])
def test_initial_weights_scale_each_input(mirror):
    hyper = ll.Hyperparameters(hidden=(992, 1), mirror=mirror)
    W1, *_ = ll.sample_initial_weights(np.random.default_rng(0), hyper)
    np.testing.assert_allclose(W1.std(axis=1) * 500**0.5, hyper.input_scale, rtol=0.15)


@given(st.integers(0, 1000), st.floats(0.1, 1000))
def test_limited_logits_stay_under_80_and_keep_their_proportions(seed, factor):
    weights = ll.scale_logits(make_random_weights(seed=seed), factor)
    observations = np.random.default_rng(seed).normal(scale=100, size=(200, 8))
    before = ll.compute_logits(weights, observations)
    after = ll.compute_logits(ll.limit_logits(weights), observations)

    ratio = abs(after).max() / abs(before).max()
    assert abs(after).max() < 80 and (ratio == 1 or factor > 5)
    np.testing.assert_allclose(after, ratio * before, atol=1e-3)


@pytest.mark.parametrize("algorithm", [ll.Reinforce, ll.ActorCritic])
def test_extreme_logits_and_degenerate_episodes_leave_the_weights_finite(algorithm):
    learner = algorithm(make_constant_policy([1000, -1000, 0, -1000]), make_hyperparameters())
    no_reward = [episode._replace(rewards=np.zeros(6)) for episode in make_random_batch([6])]

    for batch in (no_reward, make_random_batch([1]), make_random_batch([20, 1])):
        learner.update(batch)
        assert np.isfinite(flatten_weights(learner.policy.get_weights())).all()
