"""Run the script as a user would, and summarize its runs with the code behind --plot."""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tabulate import tabulate

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT))
import lunar_lander as ll  # noqa: E402

PROGRAM = [sys.executable, ROOT / "lunar_lander.py"]
EVALUATION_EPISODES = 300


def run_json_command(command, directory=None):
    """The JSON that a command prints, and the seconds that it took."""
    start_time = time.time()
    result = subprocess.run(list(map(str, command)), cwd=directory, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return json.loads(result.stdout), time.time() - start_time


def train_and_evaluate(seed, training_flags=(), shared_flags=()):
    """A run with its mean return on unseen episodes, and the seconds that training took."""
    command = [*PROGRAM, "--json", "--seed", seed, *shared_flags]
    with tempfile.TemporaryDirectory() as directory:
        summary, seconds = run_json_command([*command, *training_flags], directory)
        evaluation_flags = ["--eval", "--episodes", EVALUATION_EPISODES]
        evaluation, _ = run_json_command([*command, *evaluation_flags], directory)
        run = ll.read_run(Path(directory, summary["run_dir"]))

    return run._replace(mean_return=evaluation["mean"]), seconds


def print_group(label, runs):
    """A group's row in a comparison table, and then every seed's mean return and steps."""
    print(ll.format_comparison_table([ll.summarize_group(label, runs)], "github"))
    print("Mean returns:", *(ll.format_number(run.mean_return) for run in runs))
    print("Million steps:", *(f"{run.step_count / 1e6:.2f}" for run in runs), flush=True)


def compare_flags(flags_by_label, seeds, env_flags=()):
    """Run each set of training flags on the seeds. Each core takes one run at a time."""
    shared_flags = [*env_flags, "--workers", 1]
    with ThreadPoolExecutor(os.process_cpu_count()) as threads:
        futures_by_label = {
            label: [threads.submit(train_and_evaluate, seed, flags, shared_flags) for seed in seeds]
            for label, flags in flags_by_label.items()
        }
        for label, futures in futures_by_label.items():
            print_group(label, [future.result()[0] for future in futures])


def print_table(headers, rows):
    print(tabulate(rows, headers, "github", disable_numparse=True))


def add_seed_flags(parser, default_count):
    parser.add_argument("--seeds", type=int, default=default_count, help="how many seeds")
    parser.add_argument("--first", type=int, default=0, help="the first seed")


def get_seeds(options):
    return range(options.first, options.first + options.seeds)
