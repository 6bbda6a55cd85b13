"""Functions and constants that several test files share."""

import csv
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np

import lunar_lander as ll

ROOT = Path(__file__).resolve().parent.parent
COMMAND = [sys.executable, str(ROOT / "lunar_lander.py")]
SHIPPED_WEIGHTS = str(ROOT / "ws.p")
DATA_DIRECTORY = ROOT / "tests" / "data"
LANDER = "LunarLander-v3"
SIGN = "toy_environments:Sign-v0"
STUB_LANDER = "toy_environments:StubLander-v0"


def build_process_variables(**variables):
    """Environment variables with which a process can import the script and the toy environments."""
    paths = os.pathsep.join(map(str, [Path.cwd(), ROOT, ROOT / "tests"]))
    return os.environ | {"PYTHONPATH": paths} | variables


def run_process(command, **variables):
    """Run a command, and assert that it prints no traceback."""
    env = build_process_variables(**variables)
    result = subprocess.run(command, capture_output=True, text=True, env=env, input="", timeout=120)
    assert "Traceback (most" not in result.stdout + result.stderr
    return result


def run_script(source, **variables):
    """What a user's own script prints."""
    Path("user_script.py").write_text(source, encoding="utf-8")
    result = run_process([sys.executable, "user_script.py"], **variables)
    assert result.returncode == 0
    return result.stdout


def train(**options):
    """Train in this process; by default on Sign-v0, into w.p."""
    return ll.train(ll.Settings(**{"env": SIGN, "weights": "w.p", "workers": 1} | options))


def replay(**options):
    """Evaluate in this process; by default w.p, on Sign-v0."""
    return ll.replay(ll.Settings(**{"env": SIGN, "weights": "w.p", "workers": 1} | options))


def write_weights(path, weights):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(pickle.dumps(weights))


def read_weights(path):
    return pickle.loads(Path(path).read_bytes())


def read_settings(summary):
    return json.loads(Path(summary["run_dir"], "settings.json").read_text())


def read_csv(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def read_log(run_directory, kind):
    return [row for row in read_csv(Path(run_directory, "log.csv")) if row["kind"] == kind]


def flatten_weights(weights):
    return np.concatenate(weights, axis=None)


def make_random_weights(sizes=(8, 5, 3, 4), seed=0):
    rng = np.random.default_rng(seed)
    input_count, h1, h2, action_count = sizes
    shapes = [(input_count, h1), h1, (h1, h2), h2, (h2, action_count), action_count]
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def make_constant_policy(logits, input_count=8):
    """Weights that give these logits for every observation."""
    weights = [0 * array for array in make_random_weights((input_count, 2, 2, len(logits)))]
    return [*weights[:5], np.float32(logits)]


def make_single_action_policy(action):
    """StubLander-v0 rewards the four actions with -100, 170, 250 and 300."""
    return make_constant_policy(50 * np.eye(4)[action])


def make_sign_policy(logit):
    """Weights for Sign-v0: optimal if `logit` is large, and always wrong if it is very negative."""
    layers = [[[9]], [0], [[9]], [0], [[0, logit]], [0, 0]]
    return [np.float32(layer) for layer in layers]


def make_random_batch(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [
        ll.Episode(
            rng.normal(scale=0.3, size=(length + 1, 8)).astype(np.float32),
            rng.integers(4, size=length),
            rng.normal(size=length),
            terminated=True,
        )
        for length in lengths
    ]


def make_hyperparameters(algorithm="reinforce", **values):
    return ll.ALGORITHMS[algorithm].model_copy(update=values)


def assert_arrays_equal(actual, expected):
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_array, expected_array, strict=True)
