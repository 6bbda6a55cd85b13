"""--eval on a class's files: one row each, whatever is wrong with any of them."""

import json
import os
import shutil
from pathlib import Path

import pytest

import lunar_lander as ll
from helpers import (
    DATA_DIRECTORY,
    STUB_LANDER,
    make_constant_policy,
    make_sign_policy,
    make_single_action_policy,
    read_csv,
    replay,
    write_weights,
)

CRASHING = "toy_environments:Crashing-v0"


def write_submission(path, action=2):
    write_weights(path, make_single_action_policy(action))


def list_graded_files(weights):
    rows = replay(env=STUB_LANDER, weights=weights, episodes=1)
    return [Path(row["weights"]).as_posix() for row in rows]


@pytest.fixture
def grading_flags():
    """The flags that grade a good file, a damaged one, a failing one and a missing one."""
    write_submission("1e3")
    Path("cut\x1b.p").write_bytes(b"\x80")
    write_submission("{weak}.p", action=0)
    names = ["1e3", "cut\x1b.p", "{weak}.p", "missing.p"]
    return ["--eval", "--env", STUB_LANDER, "--workers", "1", "--weights", *names]


def test_table_gives_each_file_a_row_and_continues_past_a_rejection(grading_flags, capsys):
    assert ll.main(grading_flags) == 1
    title, _, _, good, damaged, weak, missing = capsys.readouterr().out.splitlines()
    assert title == "StubLander-v0, 100 episodes each, sampled actions"
    assert good.split() == ["1e3", "250.0", "0.0", "100.0%", "passes"]
    assert weak.split()[:2] == ["{weak}.p", "-100.0"] and weak.endswith("fails")
    assert "truncated" in damaged and "\x1b" not in damaged and "No such file" in missing


def test_json_and_csv_give_the_same_rows_in_order(grading_flags, capsys):
    assert ll.main([*grading_flags, "--json", "--csv", "grades.csv"]) == 1
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [row["weights"] for row in rows] == grading_flags[-4:]
    assert [row["passed"] for row in rows] == [True, False, False, False]
    assert ["error" in row for row in rows] == [False, True, False, True]

    for row, csv_row in zip(rows, read_csv("grades.csv"), strict=True):
        values = row | row.get("outcomes", {})
        assert csv_row.pop("weights").removeprefix("./") == row["weights"]
        assert csv_row == {name: str(values.get(name, "")) for name in csv_row}
        assert {"mean", "passed", "error", "at_rest_on_pad"} < csv_row.keys()


def test_csv_keeps_names_as_text():
    names = ["=1+1/ws.p", "+1.p", "-2.p", "@a.p", "007", 'é,"月";=1/ws.p', "12345/ws.p"]
    for name in names:
        write_submission(name)
    replay(env=STUB_LANDER, weights=names, csv="grades.csv")

    expected = [f"./{name}" for name in names[:5]] + names[5:]
    assert [Path(row["weights"]) for row in read_csv("grades.csv")] == list(map(Path, names))
    assert [row["weights"][:3] for row in read_csv("grades.csv")] == [n[:3] for n in expected]
    assert Path("grades.csv").read_bytes().startswith(b"\xef\xbb\xbf")  # Excel needs it for UTF-8


def test_files_share_their_episodes_and_a_low_mean_is_no_error(capsys):
    for name in ("b.p", "a.p"):
        write_weights(name, make_constant_policy([1, 0, 0, 0]))
    assert ll.main(["--eval", "--json", "--episodes", "4", "--weights", "*.p"]) == 0

    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert first == second | {"weights": "a.p"} and not first["passed"]


def test_a_directory_gives_every_weights_file_below_it_in_sorted_order():
    expected = ["hw [1]/a.p", "hw [1]/b/deep/er/ws.p", "hw [1]/b/ws.p", "hw [1]/c.p/ws.p"]
    for name in [*reversed(expected), "hw [1]/b/notes.txt", "hw [1]/b/._ws.p", "other/ws.p"]:
        write_submission(name)

    assert list_graded_files("hw [1]") == list_graded_files("hw [1]/**/*.p") == expected
    assert list_graded_files("hw [1]/**/ws.p") == expected[1:]
    assert list_graded_files("other/") == ["other/ws.p"]


def test_a_directory_with_no_weights_file_gets_a_row_that_says_so():
    os.mkdir("late")
    [row] = replay(weights="late")
    assert row["weights"] == "late" and "*.p" in row["error"]


def test_every_student_gets_a_row_and_one_with_no_weights_an_error(capsys):
    graded = ["class/a/ws.pkl", "class/b/WS.P", "class/c/src/Model.Pickle"]
    for name in [*graded, "class/c/report/a.txt", "class/d/ws.txt", "class/__MACOSX/a/._ws.pkl"]:
        write_submission(name)
    os.mkdir("class/e")
    os.mkdir("class/.git")

    assert (
        ll.main(f"--eval --env {STUB_LANDER} --workers 1 --weights class --csv g.csv".split()) == 1
    )
    rows = read_csv("g.csv")
    assert [Path(row["weights"]).as_posix() for row in rows] == [*graded, "class/d", "class/e"]
    assert ["no weights file" in row["error"] for row in rows] == [False] * 3 + [True] * 2


@pytest.mark.parametrize("commit", ["04f2ea1", "52758db", "023d413"])
def test_run_directories_below_a_submission_are_graded_only_if_named(commit):
    write_submission("class/a/ws.p")
    write_submission("class/b/results/ws.p")
    Path("class/b/results/log.csv").touch()
    for student in "ac":
        shutil.copytree(DATA_DIRECTORY / f"run-{commit}", f"class/{student}/runs/1")

    assert list_graded_files("class") == ["class/a/ws.p", "class/b/results/ws.p", "class/c"]
    assert list_graded_files("class/a") == ["class/a/ws.p"]
    for pattern in ("class/a/runs/*", "class/a/runs"):
        assert list_graded_files([pattern] * 2) == ["class/a/runs/1/best.p"] * 2


def test_brackets_are_text():
    write_submission("a1/ws.p")
    assert list_graded_files(["a[1]/ws.p", "a?/*.p"]) == ["a[1]/ws.p", "a1/ws.p"]


@pytest.mark.parametrize("name", ["x" * 300 + "/ws.p", "nul\0.p", "good.p/ws.p", "loop", "pipe"])
@pytest.mark.skipif(os.name != "posix", reason="makes a symbolic link and a pipe")
def test_an_unreadable_path_costs_only_its_own_row(name):
    write_submission("good.p")
    os.symlink("loop", "loop")
    os.mkfifo("pipe")
    bad, good = replay(env=STUB_LANDER, weights=[name, "good.p"], csv="grades.csv")
    assert bad["error"].startswith("cannot read") and good["mean"] == 250


def test_a_dead_worker_is_replaced_and_charged_to_no_file():
    write_weights("w.p", make_sign_policy(50))
    Path("crash-1").touch()
    rows = replay(env=CRASHING, weights=["w.p", "w.p"], workers=2)
    assert [row["mean"] for row in rows] == [5, 5] and not Path("crash-1").exists()


def test_workers_that_keep_dying_end_the_table_with_their_own_error(capsys):
    write_weights("w.p", make_sign_policy(50))
    for index in range(20):
        Path(f"crash-{index}").touch()

    assert ll.main(f"--eval --json --env {CRASHING} --workers 2 --weights w.p w.p".split()) == 1
    output, errors = capsys.readouterr()
    assert not output and "worker process" in errors


def test_json_gives_an_object_for_a_rejected_file_that_is_the_only_one(capsys):
    assert ll.main(["--eval", "--json", "--workers", "1", "--weights", "missing.p"]) == 1
    row = json.loads(capsys.readouterr().out)
    assert row["weights"] == "missing.p" and "No such file" in row["error"]
