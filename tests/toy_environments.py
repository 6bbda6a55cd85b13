"""Tiny environments whose returns are known. Use them as `toy_environments:<Name>-v0`."""

import ctypes
import os
import random
import sys
import threading
import time
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.box2d.lunar_lander import LunarLander
from gymnasium.envs.classic_control import CartPoleEnv

RESET_SEEDS = []  # of every reset of Sign in this process
OPEN_WINDOWS = []  # every Rendering environment in this process that has drawn and is not closed


class Counter(gym.Env):
    """Observes the step index, and rewards 10 * index + action. Its actions are 5 and 6."""

    observation_space = spaces.Box(0, 100, (1,))

    def __init__(self, length=4, dtype="int64"):
        self.action_space = spaces.Discrete(2, start=5, dtype=dtype)
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.step_index = 0
        return np.float32([0]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = 10 * self.step_index + int(action)
        self.step_index += 1
        return np.float32([self.step_index]), reward, self.step_index == self.length, False, {}


class ReusedBuffers(Counter):
    """Counter, but each observation and reward overwrites the last one, in a float64 array."""

    def reset(self, *, seed=None, options=None):
        self.observation = np.zeros(1)
        self.reward = np.zeros(())
        return self.observation, super().reset()[1]

    def step(self, action):
        self.observation[:], self.reward[()], *others = super().step(action)
        return self.observation, self.reward, *others


class Sign(gym.Env):
    """Observes -1 or +1, and gives `reward` for the matching action."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, reward=1.0):
        self.reward = reward

    def sample_observation(self):
        self.is_positive = self.np_random.integers(2)
        return np.float32([2 * self.is_positive - 1])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        RESET_SEEDS.append(seed)
        return self.sample_observation(), {}

    def step(self, action):
        reward = self.reward * (action == self.is_positive)
        return self.sample_observation(), reward, False, False, {}


class Unseeded(Sign):
    """Never seeds itself, and draws its reward from every generator that it can reach."""

    observation_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return self.sample_observation(), {}

    def step(self, action):
        reward = self.action_space.sample() + self.observation_space.sample()[0]
        reward += random.random() + np.random.random() + self.np_random.random()
        return self.sample_observation(), reward, False, False, {}


class Stateful(Sign):
    """Halves its reward at every step that this object has ever taken."""

    def step(self, action):
        self.reward /= 2
        return super().step(action)


class Reversal(Counter):
    """Action 5 is worth 1 on each of the first two steps, and -10 on each later one."""

    def step(self, action):
        observation, _, *others = super().step(action)
        reward = 1 if self.step_index <= 2 else -10
        return observation, reward * (action == 5), *others


class Corridor(Counter):
    """Sutton and Barto's Example 13.1: every cell looks the same, and the second swaps the actions.

    The best policy is stochastic, with a mean return of -11.7.
    """

    def reset(self, *, seed=None, options=None):
        self.cell = 0
        return np.float32([1]), {}

    def step(self, action):
        direction = 1 if (action == 6) != (self.cell == 1) else -1
        self.cell = max(0, self.cell + direction)
        return np.float32([1]), -1, self.cell == 3, False, {}


class Hanging(Sign):
    def step(self, action):
        Path("hanging").touch()
        time.sleep(1000)


class Crashing(Sign):
    """Kills its process at its second step, once for each file named crash-*."""

    step_count = 0

    def step(self, action):
        self.step_count += 1
        for path in Path().glob("crash-*") if self.step_count == 2 else []:
            path.unlink(missing_ok=True)
            os._exit(1)
        return super().step(action)


class Rendering(Sign):
    """Renders its last action and its frame count, at the given frame rate."""

    metadata: ClassVar = {"render_modes": ["rgb_array"]}

    def __init__(self, fps=None, render_mode=None):
        super().__init__()
        if fps:
            self.metadata = self.metadata | {"render_fps": fps}
        self.render_mode = render_mode
        self.frame_count = 0

    def step(self, action):
        self.last_action = action
        if self.render_mode == "human" and self not in OPEN_WINDOWS:
            OPEN_WINDOWS.append(self)
        return super().step(action)

    def render(self):
        self.frame_count += 1
        return np.full((4, 4, 3), [self.frame_count * 40 % 256, 255 * self.last_action, 0], "uint8")

    def close(self):
        OPEN_WINDOWS.clear()


class HumanOnly(Rendering):
    metadata: ClassVar = {"render_modes": ["human"]}


class NoRenderModes(Sign):
    metadata: ClassVar = {"render_modes": None}


class NeedsReset(Sign):
    """`close` fails unless `reset` has succeeded, which it does not for seeds above `max_seed`."""

    def __init__(self, max_seed=2**32):
        super().__init__()
        self.max_seed = max_seed

    def reset(self, *, seed=None, options=None):
        assert seed <= self.max_seed, "seed too large"
        self.handles = []
        return super().reset(seed=seed)

    def close(self):
        self.handles.clear()


class Verbose(Sign):
    """Prints through Python, through file descriptor 1, and through C's buffered stdout."""

    def __init__(self):
        super().__init__()
        print("from print")
        print("from __stdout__", file=sys.__stdout__)
        os.write(1, b"from write\n")
        ctypes.CDLL(None).printf(b"from printf\n")


class ChangesDirectory(Sign):
    def __init__(self):
        super().__init__()
        os.chdir("assets")

    def step(self, action):
        Path("level.txt").read_text()
        return super().step(action)


class Unpicklable:
    def __init__(self):
        self.lock = threading.Lock()

    def __deepcopy__(self, memo):
        return self


class Faulty(Sign):
    """Sign, with the named fault."""

    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        if fault == "missing file":
            Path("prices.csv").read_text()

    def reset(self, *, seed=None, options=None):
        observation, info = super().reset(seed=seed)
        self.step_count = 0
        return observation if self.fault == "no info" else (observation, info)

    def step(self, action):
        observation, reward, *others = super().step(action)
        self.step_count += 1
        match self.fault:
            case "key error":
                return {}["speed"]
            case "exit":
                sys.exit("licence expired")
            case "four values":
                return observation, reward, False, {}
            case "wrong shape":
                observation = observation[None]
            case "no reward":
                reward = None
            case "swapped info":
                others = [False, {"lives": 3}, False]
            case "later NaN reward" if self.step_count > 1:
                reward = np.nan
            case "later inf observation" if self.step_count > 1:
                observation = observation * np.inf
        return observation, reward, *others


class StubLander(LunarLander):
    """A lander by class, with no physics: its one step gives `rewards[action]`."""

    def __init__(self, rewards=(-100, 170, 250, 300), final_observation=(0,) * 8, noise=0):
        super().__init__()
        self.rewards = rewards
        self.final_observation = np.float32(final_observation)
        self.noise = noise

    def reset(self, *, seed=None, options=None):
        self.offset = self.noise * (-1) ** seed  # mean 0, and standard deviation `noise`
        return np.zeros(8, np.float32), {}

    def step(self, action):
        return self.final_observation, self.rewards[action] + self.offset, True, False, {}


def make_sign_as(kind):
    """Sign, with its observation in another space."""
    forms = {
        "number": (spaces.Discrete(2), lambda x: int(x[0] > 0)),
        "scalar": (spaces.Box(-1, 1, ()), lambda x: x[0]),
        "tuple": (spaces.Tuple([spaces.Discrete(3)] * 2), lambda x: (1, int(x[0] > 0))),
        "matrix": (spaces.Box(-1, 1, (2, 2)), lambda x: np.tile(x, (2, 2))),
        "dict": (spaces.Dict(sign=spaces.Box(-1, 1, (1,))), lambda x: {"sign": x}),
        "sequence": (spaces.Sequence(spaces.Discrete(2)), lambda x: (1,)),
        "custom": (spaces.Dict(mission=spaces.Space()), lambda x: {"mission": "go"}),
        "image": (spaces.Box(-1, 1, (96, 96, 3)), lambda x: np.tile(x, (96, 96, 3))),
        "out of range": (spaces.Discrete(2), lambda x: -1),
    }
    space, convert = forms[kind]
    return gym.wrappers.TransformObservation(Sign(), convert, space)


def make_sign_between(values, bounds):
    """Sign, which observes one of two `values` in a Box with these `bounds`."""
    space = spaces.Box(*map(float, bounds), (1,))
    return gym.wrappers.TransformObservation(Sign(), lambda x: [values[int(x[0] > 0)]], space)


def make_cartpole_in(unit=1, offset=0, bound=np.inf):
    """CartPole, measured in another unit and from another origin."""
    space = spaces.Box(-bound, bound, (4,))
    return gym.wrappers.TransformObservation(CartPoleEnv(), lambda x: x * unit + offset, space)


def make_rescaled_lander(scale=0.01, shift=0):
    return gym.wrappers.TransformReward(gym.make("LunarLander-v3"), lambda r: r * scale + shift)


for env_class in [Counter, ReusedBuffers, Reversal]:
    gym.register(f"{env_class.__name__}-v0", env_class, max_episode_steps=50)
for env_class in [Sign, *Sign.__subclasses__(), HumanOnly]:
    gym.register(f"{env_class.__name__}-v0", env_class, max_episode_steps=5, reward_threshold=4.5)

gym.register("Corridor-v0", Corridor, max_episode_steps=200, reward_threshold=-14)
gym.register("OneStep-v0", Counter, max_episode_steps=50, kwargs={"length": 1})
gym.register("NoThreshold-v0", Sign, max_episode_steps=5)
gym.register("NoTimeLimit-v0", Sign, reward_threshold=4.5)
gym.register("Unpicklable-v0", lambda _lock: Sign(), 4.5, False, 5, kwargs={"_lock": Unpicklable()})
gym.register("SignAs-v0", make_sign_as, max_episode_steps=5, reward_threshold=4.5)
gym.register("SignBetween-v0", make_sign_between, max_episode_steps=5)
gym.register("CartPoleIn-v0", make_cartpole_in, max_episode_steps=500, reward_threshold=475)
gym.register("StubLander-v0", StubLander, max_episode_steps=5, reward_threshold=200)
gym.register("RenamedLander-v0", LunarLander, max_episode_steps=1000)
gym.register("RescaledLander-v0", make_rescaled_lander, max_episode_steps=1000, reward_threshold=2)
gym.register("RescaledNoThreshold-v0", make_rescaled_lander, max_episode_steps=1000)
