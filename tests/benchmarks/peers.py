"""Seconds from launch to a solved lander, for the actor-critic and Stable-Baselines3's PPO.

The peer is no dependency of the project. Give it an environment of its own:

    python -m venv peer && peer/bin/pip install stable-baselines3 'gymnasium[box2d]'
    python tests/benchmarks/peers.py peer/bin/python
"""

import argparse
import csv
import json
import math
import os
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

from common import PROGRAM, add_seed_flags, get_seeds, print_table, run_json_command

EPISODES = 600  # well past solved; the budget does not change how the actor-critic learns


def solve_with_actor_critic(seed):
    """(seconds, episodes) until the last 100 training episodes averaged 200."""
    flags = ["--json", "--algorithm", "actor-critic", "--episodes", EPISODES, "--seed", seed]
    with tempfile.TemporaryDirectory() as directory:
        launch_time = time.time()
        summary, _ = run_json_command([*PROGRAM, *flags], directory)

        run_directory = Path(directory, summary["run_dir"])
        started = json.loads((run_directory / "settings.json").read_text())["started"]
        with open(run_directory / "log.csv", newline="") as log:
            rows = [row for row in csv.DictReader(log) if row["kind"] == "training"]

    episode = summary["solved_at_episode"]
    if not episode:
        return math.inf, math.inf
    return started + float(rows[episode - 1]["seconds"]) - launch_time, episode


def run_peer(python, thread_count, seed, steps):
    return run_json_command(
        [python, Path(__file__).with_name("sb3_ppo.py"), seed, thread_count, steps]
    )


def solve_with_peer(python, thread_count, seed):
    launch_time = time.time()
    result, _ = run_peer(python, thread_count, seed, steps=1_000_000)
    return (result["time"] or math.inf) - launch_time, result["episode"] or math.inf


def find_fastest_thread_count(python):
    def measure_seconds(thread_count):
        return run_peer(python, thread_count, seed=0, steps=50_000)[1]

    measure_seconds(1)  # so that both trials find the files in memory
    return min({1, os.cpu_count()}, key=measure_seconds)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("python", help="the interpreter that has Stable-Baselines3")
    add_seed_flags(parser, default_count=7)
    options = parser.parse_args()

    thread_count = find_fastest_thread_count(options.python)
    peer = partial(solve_with_peer, options.python, thread_count)
    rounds = [(solve_with_actor_critic(seed), peer(seed)) for seed in get_seeds(options)]
    names = ["Actor-critic", f"Stable-Baselines3's PPO, {thread_count} thread(s)"]

    rows = []
    for name, results in zip(names, zip(*rounds, strict=True), strict=True):
        seconds, episodes = zip(*results, strict=True)
        each = ", ".join(f"{value:.1f}" for value in seconds)
        rows.append([name, f"{median(seconds):.1f}", each, f"{median(episodes):,.0f}"])
    print_table(["Learner", "Median seconds", "Each seed", "Median episodes"], rows)


if __name__ == "__main__":
    main()
