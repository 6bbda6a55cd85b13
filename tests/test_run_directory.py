"""What a run writes in its directory, what it names that directory, and how it shows progress."""

import io
import json
import math
import os
import re
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import lunar_lander as ll
from helpers import (
    LANDER,
    STUB_LANDER,
    make_sign_policy,
    read_csv,
    read_log,
    replay,
    train,
    write_weights,
)

METRICS = "episode loss entropy gradient_norm learning_rate episode_length explained_variance"


def get_lines(axes):
    return {line.get_label(): np.array(line.get_data()) for line in axes.lines}


def test_files_and_summary_agree():
    write_weights("start.p", make_sign_policy(50))
    summary = train(resume="start.p", episodes=125, seed=3)
    directory = Path(summary["run_dir"])

    records = {"settings.json", "summary.json", "log.csv", "metrics.csv", "curve.png"}
    assert set(os.listdir(directory)) == records | {"best.p", "episode-0.p"}
    assert json.loads((directory / "summary.json").read_text()) == summary

    settings = json.loads((directory / "settings.json").read_text(), parse_constant=pytest.fail)
    assert (settings["seed"], settings["format"]) == (3, 3) and settings["started"] > 0
    assert [int(row["episode"]) for row in read_log(directory, "training")] == list(range(1, 126))

    last_row = read_log(directory, "validation")[-1]
    assert list(last_row) == ["kind", "episode", "score", "env_steps", "seconds"]
    assert int(last_row["episode"]) == summary["episodes"] == 125
    assert int(last_row["env_steps"]) == 5 * (125 + 3 * 50)
    assert summary["env_steps"] == 5 * (125 + 3 * 50 + 2 * 200)  # the last selection too
    assert summary["solved_at_episode"] == 100


@pytest.mark.parametrize(
    ("algorithm", "columns", "empty_columns"),
    [
        ("reinforce", METRICS, []),
        ("plain", METRICS, ["explained_variance"]),
        ("actor-critic", f"{METRICS} approx_kl clip_fraction", []),
    ],
)
def test_metrics_have_a_row_for_each_batch(algorithm, columns, empty_columns):
    summary = train(env=LANDER, algorithm=algorithm, episodes=25, max_steps=20)
    rows = read_csv(Path(summary["run_dir"], "metrics.csv"))
    assert [row["episode"] for row in rows] == ["10", "20", "25"]

    for row in rows:
        assert list(row) == columns.split()
        assert [name for name, cell in row.items() if not cell] == empty_columns
        assert float(row["episode_length"]) == 20 and 0.5 < float(row["entropy"]) <= math.log(4)


def test_a_run_below_gyms_threshold_is_not_solved():
    summary = train(env=STUB_LANDER, env_kwargs={"rewards": [199] * 4}, episodes=100)
    assert summary["solved_at_episode"] is None and summary["passed"]


def test_curve_shows_returns_against_episodes_above_the_diagnostics(figures):
    summary = train(episodes=250)
    returns = [float(row["score"]) for row in read_log(summary["run_dir"], "training")]
    moving_average = [np.mean(returns[max(0, end - 100) : end]) for end in range(1, 251)]
    [(returns_axes, *metric_axes)] = [figure.axes for figure in figures]

    lines = get_lines(returns_axes)
    np.testing.assert_allclose(lines["episode return"], [range(1, 251), returns])
    np.testing.assert_allclose(lines["mean of 100"], [range(1, 251), moving_average])
    assert lines["saved checkpoint"].tolist() == [[summary["chosen_at_episode"]], [5]]
    assert lines["reward threshold, 4.5"][1].tolist() == [4.5, 4.5]
    assert lines["validation mean"][0, -1] == 250

    rows = read_csv(Path(summary["run_dir"], "metrics.csv"))
    for axes, name in zip(metric_axes, ["entropy", "gradient_norm", "episode_length"], strict=True):
        assert axes.lines[0].get_xydata().tolist() == [
            [float(row["episode"]), float(row[name])] for row in rows
        ]


def test_curve_is_titled_with_the_flags_even_if_they_look_like_mathematics(figures):
    shutil.copy(train(episodes=10)["weights"], r"$\nope$ 月.p")
    train(episodes=10, gamma=0.9, resume=r"$\nope$ 月.p")
    expected = r"Sign-v0, gamma 0.9, episodes 10, resume $\nope$ 月.p, seed 0"
    assert figures[-1].get_suptitle() == expected


def test_directories_are_named_by_time_and_flags_and_never_collide(monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda *_: "20270101-120000")
    options = {"env": "CartPole-v1", "episodes": 1, "hidden": (8, 9), "mirror": False}
    names = [Path(train(**options, weights=None)["run_dir"]).name for _ in range(2)]

    expected = "20270101-120000_env-CartPole-v1_episodes-1_hidden-8-9_no-mirror_workers-1"
    assert names == [expected, f"{expected}_2"]


def test_any_text_makes_a_short_portable_directory_name():
    summary = train(
        env=STUB_LANDER, env_kwargs={"rewards": [1] * 200}, episodes=1, weights="é 月;."
    )
    assert re.fullmatch(r"[\w.-]{14,99}\w", Path(summary["run_dir"]).name, re.ASCII)


@pytest.mark.parametrize(("interval", "is_shown"), [(0, True), (1000, False)])
def test_progress_in_a_log_is_occasional_plain_lines(monkeypatch, capsys, interval, is_shown):
    monkeypatch.setattr(ll, "PROGRESS_LINE_INTERVAL", interval)
    train(episodes=20)
    replay(episodes=4)

    errors = capsys.readouterr().err
    assert (" 50% episode 10, training mean" in errors) is is_shown
    assert (" 75% 3 of 4 episodes\n" in errors) is is_shown
    assert "\r" not in errors


def test_progress_on_a_terminal_is_a_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    write_weights("w.p", make_sign_policy(1))
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(ll, "PROGRESS_DELAY", 0)
    replay()
    assert sys.stderr.getvalue().startswith("\r  0%|")
