"""Grade ws.p as the course's tester does, with no code from the script."""

import pickle
from pathlib import Path

import gym
import gymnasium
import numpy as np
import pytest


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("library", "env_id"), [(gymnasium, "LunarLander-v3"), (gym, "LunarLander-v2")]
)
def test_shipped_weights_average_at_least_180_with_a_float32_softmax(library, env_id):
    with open(Path(__file__).resolve().parent.parent / "ws.p", "rb") as file:
        weights = pickle.load(file)
    assert type(weights) is list and all(array.dtype == np.float32 for array in weights)

    W1, b1, W2, b2, W3, b3 = weights
    env = library.make(env_id, disable_env_checker=True)
    rng = np.random.default_rng(0)
    total_reward = 0

    for seed in range(30):
        x, _ = env.reset(seed=seed)
        terminated = truncated = False
        while not (terminated or truncated):
            z = np.tanh(np.tanh(x @ W1 + b1) @ W2 + b2) @ W3 + b3
            assert abs(z).max() < 80
            action = rng.choice(4, p=np.exp(z) / np.exp(z).sum())
            x, reward, terminated, truncated, _ = env.step(action)
            total_reward += reward

    assert total_reward / 30 >= 180
