"""The symmetry of the lander's policy under left-right reflection."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lunar_lander as ll
from helpers import (
    STUB_LANDER,
    flatten_weights,
    make_random_batch,
    make_random_weights,
    read_settings,
    train,
    write_weights,
)

pytestmark = pytest.mark.usefixtures("configure_tensorflow")

OBSERVATION = np.float32([0.3, 0.9, -0.2, -0.5, 0.1, 0.4, 1, 0])
REFLECTION = np.float32([-0.3, 0.9, 0.2, -0.5, -0.1, -0.4, 0, 1])


def acts_symmetrically(weights):
    nothing, left, main, right = ll.compute_logits(weights, OBSERVATION)
    return np.allclose(
        ll.compute_logits(weights, REFLECTION), [nothing, right, main, left], atol=1e-4
    )


@given(st.integers(1, 7), st.integers(1, 7), st.integers(0, 100))
def test_symmetrizing_swaps_the_side_engines_and_is_idempotent(h1, h2, seed):
    weights = ll.symmetrize_weights(make_random_weights((8, h1, h2, 4), seed))
    assert acts_symmetrically(weights)
    assert np.array_equal(flatten_weights(ll.symmetrize_weights(weights)), flatten_weights(weights))


def test_a_symmetric_policy_still_tells_left_from_right():
    weights = ll.symmetrize_weights(make_random_weights((8, 6, 4, 4)))
    _, left, _, right = ll.compute_logits(weights, OBSERVATION)
    assert abs(left - right) > 0.1


@pytest.mark.parametrize("algorithm", ["reinforce", "actor-critic", "plain"])
def test_a_policy_starts_and_stays_symmetric_except_in_plain(algorithm):
    hyper = ll.ALGORITHMS[algorithm]
    initial = ll.sample_initial_weights(np.random.default_rng(0), hyper)
    learner = (ll.ActorCritic if algorithm == "actor-critic" else ll.Reinforce)(initial, hyper)
    learner.update(make_random_batch([50, 60]))

    learned = learner.policy.get_weights()
    assert acts_symmetrically(initial) is acts_symmetrically(learned) is (algorithm != "plain")
    expected = ll.compute_logits(learned, OBSERVATION)
    np.testing.assert_allclose(learner.policy(OBSERVATION[None])[0], expected, atol=1e-4)

    if algorithm == "actor-critic":
        value, reflected, other = learner.critic(np.stack([OBSERVATION, REFLECTION, -OBSERVATION]))
        assert abs(value - reflected) < 1e-5 < abs(value - other)


@pytest.mark.parametrize("is_symmetric", [True, False])
def test_resumed_weights_are_symmetrized_only_if_they_were_symmetric(is_symmetric):
    weights = make_random_weights()
    write_weights("start.p", ll.symmetrize_weights(weights) if is_symmetric else weights)
    summary = train(env=STUB_LANDER, resume="start.p", episodes=10)
    assert read_settings(summary)["mirror"] is is_symmetric
