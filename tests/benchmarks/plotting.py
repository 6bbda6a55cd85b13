"""The time that --plot takes on a few runs and on many, each of 2,000 training episodes."""

import json
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from common import PROGRAM, print_table, run_json_command

GROUP_COUNT = 3


def measure_plotting(template_directory, run_count):
    """Seconds to compare copies of a run, which differ in their seeds and discount factors."""
    settings = json.loads((template_directory / "settings.json").read_text())

    with tempfile.TemporaryDirectory() as directory:
        for seed in range(run_count):
            run_directory = shutil.copytree(template_directory, Path(directory, "runs", str(seed)))
            overrides = {"seed": seed, "gamma": 1 - seed % GROUP_COUNT / 100}
            (run_directory / "settings.json").write_text(json.dumps(settings | overrides))

        command = [*PROGRAM, "--plot", "runs/*"]
        start_time = time.time()
        subprocess.run(command, cwd=directory, stdout=subprocess.DEVNULL, check=True)
        return time.time() - start_time


def main():
    with tempfile.TemporaryDirectory() as directory:
        flags = ["--json", "--episodes", 2000, "--max-steps", 5]
        summary, _ = run_json_command([*PROGRAM, *flags], directory)
        template_directory = Path(directory, summary["run_dir"])
        rows = [[count, f"{measure_plotting(template_directory, count):.1f}"] for count in (3, 300)]

    print_table(["Runs", "Seconds"], rows)


if __name__ == "__main__":
    main()
