"""The variance of Eq. 4's gradient estimate at fixed weights, with and without the baseline."""

import argparse
import itertools
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import tensorflow as tf

from common import add_seed_flags, get_seeds, ll, print_table

TRAINING_EPISODES = 300
BATCH_COUNT = 20


def compute_gradient(learner, batch):
    observations, actions = ll.concatenate_steps(batch)
    advantages, _ = learner.compute_advantages(batch)

    with tf.GradientTape() as tape:
        loss = learner.compute_loss(
            tf.constant(observations), actions, np.float32(advantages), len(batch)
        )
    return np.concatenate(tape.gradient(loss["loss"], learner.policy.variables), axis=None)


def collect_batches(seed):
    """Partly trained weights, and batches of their episodes."""
    collector = ll.RolloutCollector(gym.make(ll.LANDER))
    hyper = ll.Hyperparameters()
    learner = ll.Reinforce(ll.sample_initial_weights(np.random.default_rng(seed), hyper), hyper)
    training_seeds = ll.get_episode_seeds(seed, ll.TRAINING)[:TRAINING_EPISODES]
    for seeds in itertools.batched(training_seeds, 10, strict=True):
        learner.update(collector.collect_rollouts(learner.policy.get_weights(), seeds))

    weights = learner.policy.get_weights()
    episodes = collector.collect_rollouts(weights, range(10 * BATCH_COUNT))
    return weights, list(itertools.batched(episodes, 10, strict=True))


def compute_variance_ratio(weights, batches):
    """The summed variance of the gradient's components without the baseline, over that with it."""

    def compute_variance(baseline):
        learner = ll.Reinforce(weights, ll.Hyperparameters(baseline=baseline))
        return np.var([compute_gradient(learner, batch) for batch in batches], axis=0).sum()

    return compute_variance(baseline=False) / compute_variance(baseline=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_seed_flags(parser, default_count=4)

    rows = []
    for seed in get_seeds(parser.parse_args()):
        weights, batches = collect_batches(seed)
        normalized_ratio = compute_variance_ratio(weights, batches)
        with patch.object(ll, "normalize_values", np.asarray):
            raw_ratio = compute_variance_ratio(weights, batches)

        rows.append([seed, f"{raw_ratio:.1f}", f"{normalized_ratio:.1f}"])
    print_table(["Seed", "Ratio, without normalization", "With it"], rows)


if __name__ == "__main__":
    main()
