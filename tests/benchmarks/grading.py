"""The time and the peak memory of grading a directory, for a small class and a large one."""

import argparse
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from common import PROGRAM, ROOT, print_table


def measure_grading(file_count, episode_count):
    """(seconds, peak resident bytes of the script and its workers together)."""
    with tempfile.TemporaryDirectory() as directory:
        for index in range(file_count):
            shutil.copy(ROOT / "ws.p", Path(directory, f"{index}.p"))

        flags = ["--eval", "--weights", ".", "--csv", "grades.csv", f"--episodes={episode_count}"]
        start_time = time.time()
        process = psutil.Popen([*PROGRAM, *flags], cwd=directory, stdout=subprocess.DEVNULL)

        peak_bytes = 0
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                processes = [process, *process.children()]
                peak_bytes = max(peak_bytes, sum(each.memory_info().rss for each in processes))
            time.sleep(0.05)

        assert process.returncode == 0
        return time.time() - start_time, peak_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=10, help="for each file")
    options = parser.parse_args()

    rows = []
    for file_count in (10, 1000):
        seconds, peak_bytes = measure_grading(file_count, options.episodes)
        rows.append([file_count, f"{seconds:.1f}", f"{peak_bytes / 2**20:.0f}"])
    print_table(["Files", "Seconds", "Peak MB"], rows)


if __name__ == "__main__":
    main()
