"""Runs that are stopped, or that fail, lose nothing and leave nothing behind."""

import errno
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

import lunar_lander as ll
from helpers import (
    COMMAND,
    SIGN,
    build_process_variables,
    make_sign_policy,
    read_csv,
    read_log,
    read_settings,
    train,
    write_weights,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses signals and memory maps")

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
ENDLESS_RUN = ["--env", SIGN, "--workers", "2", "--weights=-it's mine.p", "--episodes", "1000000"]
ENDLESS_RUN += ["--hidden", "32", "16", "--no-mirror", "--env-kwargs", '{"reward": 2}']


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def has_loaded(process, library):
    return library in Path(f"/proc/{process.pid}/maps").read_text()


def get_workers(process):
    return [child for child in process.children() if "LokyProcess" in " ".join(child.cmdline())]


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_for_checkpoint():
    """The run's best.p, once it holds trained weights."""
    [path] = wait_until(lambda: list(Path().glob("runs/*/episode-100.p")))
    return path.with_name("best.p")


@contextmanager
def start_process(command):
    Path("-it's mine.p").write_bytes(b"original")
    os.mkdir("scratch")
    env = build_process_variables(TMPDIR=os.path.abspath("scratch"))

    with psutil.Popen(command, **PIPES, env=env, start_new_session=True) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def stop_process(process, send_signal):
    """Stop a run, assert what must hold however that is done, and return its stderr."""
    children = process.children()
    send_signal(process)
    output, errors = process.communicate(timeout=60)
    wait_until(lambda: all(map(has_exited, children)))

    assert "Traceback" not in output + errors and "Warning" not in errors
    assert Path("-it's mine.p").read_bytes() == b"original"
    assert not os.listdir("scratch")
    return errors


def signal_group(number):
    return lambda process: os.killpg(process.pid, number)


START_UP_STAGES = {
    "workers spawned": get_workers,
    "workers importing": lambda run: any(has_loaded(each, "numpy") for each in get_workers(run)),
    "TensorFlow importing": lambda run: has_loaded(run, "tensorflow"),
}


@pytest.mark.parametrize("stage", START_UP_STAGES)
def test_ctrl_c_during_start_up(stage):
    with start_process([*COMMAND, *ENDLESS_RUN]) as process:
        wait_until(lambda: START_UP_STAGES[stage](process))
        errors = stop_process(process, signal_group(signal.SIGINT))
    assert process.returncode == 130 and errors.endswith("Interrupted.\n")


@pytest.mark.parametrize(
    ("send_signal", "status", "message"),
    [
        (signal_group(signal.SIGINT), 130, "Interrupted"),
        (signal_group(signal.SIGTERM), 143, "Interrupted"),
        (signal_group(getattr(signal, "SIGHUP", None)), 129, "Interrupted"),
        (lambda process: get_workers(process)[0].kill(), 1, "worker process"),
    ],
    ids=["Ctrl-C", "SIGTERM", "SIGHUP", "dead worker"],
)
def test_a_stopped_run_keeps_its_best_and_prints_a_resume_command(send_signal, status, message):
    with start_process([*COMMAND, *ENDLESS_RUN]) as process:
        best_path = wait_for_checkpoint()
        errors = stop_process(process, send_signal)
    assert process.returncode == status and message in errors
    assert best_path.with_name("curve.png").exists()

    [command] = [line for line in errors.splitlines() if "--resume" in line]
    assert ll.main([*shlex.split(command)[2:], "--episodes", "10", "--workers", "1"]) == 0
    [summary_path] = Path().glob("runs/*/summary.json")
    settings = read_settings({"run_dir": summary_path.parent})
    assert (settings["hidden"], settings["env_kwargs"]) == ([32, 16], {"reward": 2})
    assert Path("-it's mine.p").read_bytes() != b"original"


@pytest.mark.parametrize(
    ("update_count", "expected"),
    [(5, "Only the initial weights are saved"), (15, "so far, after 100 episodes, are saved")],
)
def test_ctrl_c_says_which_weights_the_actor_critic_has_saved(
    update_count, expected, monkeypatch, capsys
):
    remaining_updates = [{"gradient_norm": 1}] * update_count

    def update_or_interrupt(*_):
        if not remaining_updates:
            raise KeyboardInterrupt
        return remaining_updates.pop()

    monkeypatch.setattr(ll.ActorCritic, "update", update_or_interrupt)
    assert ll.main(["--algorithm", "actor-critic", "--max-steps", "5", "--workers", "1"]) == 130
    assert expected in capsys.readouterr().err


def test_under_nohup_sighup_is_ignored_and_sigkill_leaves_whole_files():
    with start_process(["nohup", *COMMAND, *ENDLESS_RUN]) as process:
        best_path = wait_for_checkpoint()
        assert [has_loaded(worker, "tensorflow") for worker in get_workers(process)] == [False] * 2

        os.killpg(process.pid, signal.SIGHUP)
        row_count = len(read_log(best_path.parent, "training"))
        wait_until(lambda: len(read_log(best_path.parent, "training")) > row_count + 100)

    assert process.returncode == -signal.SIGKILL
    assert ll.load_policy(best_path, greedy=True)([1]) == 1
    assert ll.plot(best_path.parent)[0]["validation_only"] == 1


@pytest.mark.parametrize("workers", ["1", "2"])
def test_ctrl_c_reaches_an_environment_that_hangs(workers):
    write_weights("w.p", make_sign_policy(1))
    flags = ["--env", "toy_environments:Hanging-v0", "--weights", "w.p", "--workers", workers]
    with start_process([*COMMAND, "--eval", *flags]) as process:
        wait_until(Path("hanging").exists)
        stop_process(process, signal_group(signal.SIGINT))
    assert process.returncode == 130


@pytest.mark.parametrize("has_earlier_csv", [False, True])
def test_ctrl_c_keeps_the_finished_rows_and_an_earlier_csv(has_earlier_csv):
    write_weights("w.p", make_sign_policy(50))
    if has_earlier_csv:
        Path("grades.csv").write_text("earlier")
    flags = ["--json", "--env", SIGN, "--csv", "grades.csv", "--weights", *["w.p"] * 2000]

    with start_process([*COMMAND, "--eval", *flags]) as process:
        assert json.loads(process.stdout.readline())["mean"] == 5
        errors = stop_process(process, signal_group(signal.SIGINT))
    assert process.returncode == 130
    assert (Path("grades.csv").read_bytes() == b"earlier") is has_earlier_csv

    name = "grades-partial.csv" if has_earlier_csv else "grades.csv"
    first, *_, last = rows = read_csv(name)
    assert (len(rows), first["mean"], first["error"]) == (2000, "5.0", "")
    assert last["passed"] == "" and last["error"].startswith("not graded")
    assert f"of 2,000 files were graded: see {name}" in errors


def fail_on_write(monkeypatch, name, error):
    """Raise `error` when a file with this name is about to be replaced."""
    replace_file = Path.replace

    def replace_or_fail(source, target):
        if target.name == name:
            raise error
        replace_file(source, target)

    monkeypatch.setattr(Path, "replace", replace_or_fail)


@pytest.mark.parametrize("name", ["best.p", "previous.p", "ws.p"])
def test_a_full_disk_damages_nothing(monkeypatch, capsys, name):
    fail_on_write(monkeypatch, name, OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
    Path("ws.p").write_bytes(b"original")

    assert ll.main(["--env", SIGN, "--episodes", "10", "--weights", "ws.p", "--workers", "1"]) == 1
    assert f"{name}: No space left on device" in capsys.readouterr().err
    assert Path("ws.p").read_bytes() == b"original"
    assert sorted(os.listdir()) == ["runs", "ws.p"]


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt(), 130), (OSError("full"), 1)])
def test_a_stop_while_the_curve_is_written_costs_no_weights(monkeypatch, capsys, error, status):
    fail_on_write(monkeypatch, "curve.png", error)
    flags = ["--env", SIGN, "--episodes", "10", "--weights", "w.p", "--workers", "1"]
    assert ll.main(flags) == status
    assert "Weights:  w.p" in capsys.readouterr().err and Path("w.p").exists()


def test_an_unwritable_curve_does_not_hide_what_stopped_the_run(monkeypatch):
    fail_on_write(monkeypatch, "curve.png", OSError("full"))
    options = {"env_kwargs": {"fault": "later NaN reward"}, "algorithm": "plain"}
    with pytest.raises(ll.Failure, match="NaN"):
        train(env="toy_environments:Faulty-v0", **options)
