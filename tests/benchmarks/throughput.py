"""The default run's speed, beside an earlier commit's and the bare simulator's, seed by seed."""

import argparse
import multiprocessing
import subprocess
import sys
import tempfile
import time
from statistics import median

import gymnasium as gym
import loky

from common import (
    ROOT,
    add_seed_flags,
    get_seeds,
    ll,
    print_group,
    print_table,
    run_json_command,
    train_and_evaluate,
)

BARE_LOOP_SECONDS = 1


def measure_bare_loop(recorded_actions):
    """Steps a second with no policy at all: the actions come from recorded landings."""
    env = gym.make(ll.LANDER, disable_env_checker=True)
    step_count = 0
    start_time = time.perf_counter()

    while time.perf_counter() - start_time < BARE_LOOP_SECONDS:
        for seed, actions in enumerate(recorded_actions):
            env.reset(seed=seed)
            for action in actions:
                env.step(action)
            step_count += len(actions)

    return step_count / (time.perf_counter() - start_time)


def record_actions():
    collector = ll.RolloutCollector(gym.make(ll.LANDER))
    episodes = collector.collect_rollouts(ll.load_weights(ROOT / "ws.p"), range(30))
    return [episode.actions.tolist() for episode in episodes]


def time_commit(commit, seed):
    """(steps, seconds) of the default run at another commit."""
    with tempfile.TemporaryDirectory() as directory:
        with open(f"{directory}/lunar_lander.py", "wb") as script:
            command = ["git", "show", f"{commit}:lunar_lander.py"]
            subprocess.run(command, cwd=ROOT, stdout=script, check=True)

        command = [sys.executable, "lunar_lander.py", "--json", "--seed", seed]
        summary, seconds = run_json_command(command, directory)

    return summary["env_steps"], seconds


def format_row(name, timings, bare_speed):
    seconds = [duration for _, duration in timings]
    speed = median(step_count / duration for step_count, duration in timings)
    extremes = f"{min(seconds):.0f} to {max(seconds):.0f}"
    times = [f"{median(seconds):.1f}", extremes, f"{sum(seconds):.0f}"]
    return [name, *times, f"{speed:,.0f}", f"{speed / bare_speed:.0%}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help="the commit to compare with")
    add_seed_flags(parser, default_count=20)
    options = parser.parse_args()

    core_count = loky.cpu_count()
    actions_by_core = [record_actions()] * core_count
    runs = []
    current_timings = []
    earlier_timings = []
    bare_speeds = []

    with multiprocessing.get_context("spawn").Pool(core_count) as pool:
        for seed in get_seeds(options):
            run, seconds = train_and_evaluate(seed)
            runs.append(run)
            current_timings.append((run.step_count, seconds))
            bare_speeds.append(sum(pool.map(measure_bare_loop, actions_by_core)))
            earlier_timings.append(time_commit(options.commit, seed))
            print(seed, run.mean_return, current_timings[-1], earlier_timings[-1], file=sys.stderr)

    bare_speed = median(bare_speeds)
    headers = ["Default run", "Median seconds", "Range", "Total", "Steps a second", "Of the limit"]
    rows = [
        format_row("This version", current_timings, bare_speed),
        format_row(f"Commit {options.commit}", earlier_timings, bare_speed),
    ]

    print_group("This version", runs)
    print_table(headers, rows)
    print(f"The limit, a bare Gymnasium loop on each core: {bare_speed:,.0f} steps a second")


if __name__ == "__main__":
    main()
