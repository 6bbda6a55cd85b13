"""One Stable-Baselines3 PPO run, for peers.py. Runs in the peer's own environment."""

import argparse
import json
import time

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

# Tuned for time to solve: the RL Zoo's settings are several times slower.
SETTINGS = {"n_steps": 256, "batch_size": 512, "n_epochs": 8, "learning_rate": 0.002}


class StopWhenSolved(BaseCallback):
    """Solved, as in lunar_lander.py: the last 100 training episodes average 200."""

    def __init__(self):
        super().__init__()
        self.returns, self.episode, self.time = [], None, None

    def _on_step(self):
        for info in self.locals["infos"]:
            if "episode" in info and not self.episode:
                self.returns.append(info["episode"]["r"])
                if len(self.returns) >= 100 and np.mean(self.returns[-100:]) >= 200:
                    self.episode, self.time = len(self.returns), time.time()
        return self.episode is None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("threads", type=int)
    parser.add_argument("steps", type=int)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    # Its default render mode piles up exhaust particles, which would slow it several times over.
    env = make_vec_env("LunarLander-v3", 16, env_kwargs={"render_mode": None})
    # Its 16 environments take consecutive seeds, so runs are spaced well apart.
    model = PPO("MlpPolicy", env, gamma=0.999, gae_lambda=0.98, seed=100 * options.seed, **SETTINGS)
    solved = StopWhenSolved()
    model.learn(options.steps, solved)
    print(json.dumps({"episode": solved.episode, "time": solved.time}))


if __name__ == "__main__":
    main()
