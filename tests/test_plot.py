"""--plot: how runs are read, grouped, labelled, summarized and drawn."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import lunar_lander as ll
from helpers import COMMAND, DATA_DIRECTORY, replay, run_process, train

HEADER = "kind,episode,score,env_steps,seconds\n"


def write_run(name, score=250, returns=(0, 100), overrides=(), **given):
    """A directory as a run with these flags leaves it. With no `score`, the run was stopped."""
    directory = Path("runs", str(name))
    directory.mkdir(parents=True)

    settings = dict(ll.Settings()) | dict(ll.ALGORITHMS[given.get("algorithm", "reinforce")])
    settings |= given | {"format": 3, "code_hash": "abc", "started": 0, "given": list(given)}
    settings |= dict(overrides)
    (directory / "settings.json").write_text(json.dumps(settings))

    rows = [f"training,{n},{value},{10 * n},0.5\n" for n, value in enumerate(returns, start=1)]
    rows += [f"validation,{len(returns)},77.5,{10 * len(returns) + 5},0.5\n"]
    (directory / "log.csv").write_text(HEADER + "".join(rows))

    if score is not None:
        summary = {"score": score, "env_steps": 10 * score}
        (directory / "summary.json").write_text(json.dumps(summary))
    return directory


def get_labels():
    return [row["label"] for row in ll.plot("runs/*")]


def test_runs_that_differ_only_in_seed_workers_or_file_are_one_group(capsys):
    write_run("a", 210, returns=[200] * 100)
    write_run("b", 260, returns=[0] * 50 + [200] * 100, seed=1, workers=1)
    write_run("c", 220, seed=2, weights="other.p", gamma=0.995)
    write_run("d", 100, returns=[200] * 99, gamma=0.9)

    usual, other = ll.plot(sorted(Path("runs").iterdir()))
    assert usual == {
        "env": "LunarLander-v3",
        "label": "gamma 0.995",
        "runs": 3,
        "seeds": [0, 1, 2],
        "median": 220,
        "min": 210,
        "max": 260,
        "validation_only": 0,
        "env_steps": 2200,
        "solved": 2,
        "solved_at_episode": 150,
    }
    assert (other["label"], other["solved"], other["solved_at_episode"]) == ("gamma 0.9", 0, None)

    assert ll.main(["--plot", "runs/a", "--plot", "runs/*", "--json"]) == 0
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == [usual, other]

    assert ll.main(["--plot", "runs/a", "runs/b", "--plot", "runs/c", "runs/d"]) == 0
    header, _, row, *_ = (" ".join(line.split()) for line in capsys.readouterr().out.splitlines())
    assert header == "Environment Group Runs Seeds Median final evaluation Range Steps Solved"
    assert row == "LunarLander-v3 gamma 0.995 3 3 220.0 210.0 to 260.0 2,200 2 of 3, at episode 150"


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({}, {"algorithm": "actor-critic"}, ["algorithm reinforce", "algorithm actor-critic"]),
        ({}, {"gamma": 0.9, "mirror": False}, ["gamma 0.995, mirror", "gamma 0.9, no-mirror"]),
        ({"sharpness": 2}, {"sharpness": 2, "batch_size": 5}, ["batch-size 10", "batch-size 5"]),
        ({}, {"overrides": {"output_scale": 4}}, ["output-scale 3.5", "output-scale 4"]),
        ({}, {"overrides": {"code_hash": "def"}}, ["code-hash abc", "code-hash def"]),
        ({"resume": "a.p"}, {"resume": "b.p", "seed": 1}, ["algorithm reinforce"]),
        ({}, {"resume": "b.p"}, ["no-resume", "resume"]),
        ({"stop_at": 400}, {"overrides": {"stop_at": 400}}, ["algorithm reinforce"]),
        ({"env_kwargs": {"g": [5]}}, {"env_kwargs": {"g": [5.0]}}, ["algorithm reinforce"]),
    ],
)
def test_a_label_names_the_flags_that_differ_and_not_what_follows(first, second, expected):
    write_run("a", **first)
    write_run("b", **second)
    assert get_labels() == expected


def test_a_label_omits_a_flag_that_does_not_apply_to_its_algorithm():
    write_run("a", baseline=False)
    write_run("b", baseline=True)
    write_run("c", algorithm="actor-critic", ppo_clip=0.1)
    assert get_labels() == [
        "algorithm reinforce, no-baseline",
        "algorithm reinforce, baseline",
        "algorithm actor-critic, ppo-clip 0.1",
    ]


@pytest.mark.parametrize("other_algorithm", ["reinforce", "plain"])
def test_a_label_shows_the_learning_rate_that_wider_layers_change(other_algorithm):
    train(episodes=1, hidden=(64, 64))
    train(episodes=1, algorithm=other_algorithm)
    assert any(label.endswith("hidden 64 64, learning-rate 0.004") for label in get_labels())


def test_a_repeated_run_counts_once_by_the_copy_that_finished():
    write_run("a", score=None, returns=[0] * 300)
    write_run("b", 100)
    write_run("c", 100, workers=1)
    write_run("d", 200, seed=1)
    [row] = ll.plot("runs/*")
    assert (row["seeds"], row["median"], row["validation_only"]) == ([0, 1], 150, 0)


def test_resumed_runs_with_one_seed_are_repeats_only_if_their_returns_are():
    for name, returns in {"a": [1, 2], "b": [1, 2], "c": [3, 4]}.items():
        write_run(name, returns=returns, resume="ws.p")
    assert [row["runs"] for row in ll.plot("runs/*")] == [2]


def test_each_environment_has_its_own_panel(figures):
    write_run("a")
    write_run("b", env="CartPole-v1")
    write_run("c", env_kwargs={"gravity": -5})

    expected = ["LunarLander-v3", "CartPole-v1", 'LunarLander-v3 {"gravity": -5}']
    assert [row["env"] for row in ll.plot("runs/*")] == expected
    assert [panel.get_suptitle() for panel in figures[0].subfigs] == expected
    with Image.open("runs/comparison.png") as image:
        assert image.height > image.width


def test_the_line_is_the_median_and_the_band_the_range_against_episodes_and_steps(figures):
    for value, length in {1: 300, 2: 200, 9: 300}.items():
        write_run(value, returns=[value] * length, seed=value)
    ll.plot("runs/*")

    for axes, x_range in zip(figures[0].axes, [(1, 300), (10, 3000)], strict=True):
        x, y = axes.lines[0].get_data()
        assert (x[0], x[-1]) == x_range and np.allclose(y, 2)
        assert set(axes.collections[0].get_paths()[0].vertices[:, 1]) == {1, 9}

    labels = [text.get_text() for text in figures[0].subfigs[0].legends[0].get_texts()]
    assert labels == ["algorithm reinforce (3 runs)", "reward threshold, 200"]


def test_the_line_is_a_moving_average_of_100_episodes(figures):
    write_run("a", returns=[0] * 200 + [100] * 200)
    ll.plot("runs/a")
    x, y = figures[0].axes[0].lines[0].get_data()
    np.testing.assert_allclose(y, np.clip(x - 200, 0, 100))


@pytest.mark.parametrize(
    ("commit", "median", "step_count", "validation_only"),
    [("04f2ea1", 12.488, 2359, 1), ("52758db", 11.583, 739, 1), ("023d413", 21.11, 11970, 0)],
)
def test_a_directory_from_each_released_format_opens(commit, median, step_count, validation_only):
    directory = DATA_DIRECTORY / f"run-{commit}"
    [row] = ll.plot(directory)
    assert (row["env"], row["median"]) == ("CartPole-v1", pytest.approx(median, abs=1e-3))
    assert (row["env_steps"], row["validation_only"]) == (step_count, validation_only)
    assert replay(env="CartPole-v1", weights=directory / "best.p")["mean"] > 8


def test_runs_in_several_formats_are_told_apart_by_format():
    train(env="CartPole-v1", episodes=1)
    for commit in ("023d413", "52758db"):
        shutil.copytree(DATA_DIRECTORY / f"run-{commit}", f"runs/run-{commit}")
    assert [label.partition(",")[0] for label in get_labels()] == [f"format {n}" for n in (3, 2, 1)]


def test_a_stopped_run_counts_with_its_best_validation_and_is_starred(capsys):
    with open(write_run("a", score=None) / "log.csv", "a") as log:
        log.write("training,3,12")

    assert ll.main(["--plot", "runs/a"]) == 0
    output = capsys.readouterr().out
    assert "77.5*" in output and "best in validation" in output


def test_a_run_that_was_stopped_at_once_has_no_mean():
    (write_run("a", score=None) / "log.csv").write_text(HEADER)
    assert ll.plot("runs/a")[0]["median"] is None


def reverse_columns(text):
    return "".join(",".join(line.split(",")[::-1]) + "\n" for line in text.splitlines())


LOG_VARIANTS = {
    "Windows": lambda text: ("\ufeff" + text.replace("\n", "\r\n") + ",,,,\r\n\r\n").encode(),
    "UTF-16 with tabs": lambda text: text.replace(",", "\t").encode("utf-16"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ",").encode(),
    "sorted": lambda text: (HEADER + "".join(sorted(text.splitlines(True)[1:])[::-1])).encode(),
    "reordered columns": lambda text: reverse_columns(text).encode(),
    "added column": lambda text: text.replace("\n", ",né\n").encode("cp1252"),
    "capitals and spaces": lambda text: text.upper().replace(",", " , ").encode(),
    "title": lambda text: f"One kind of run\n\n{text}".encode(),
    "no final newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("variant", LOG_VARIANTS)
def test_a_log_as_a_spreadsheet_saves_it_gives_the_same_result(variant):
    path = write_run("a", score=None, returns=[0.5] * 30 + [250.5] * 120) / "log.csv"
    path.write_bytes(LOG_VARIANTS[variant](path.read_text()))

    [row] = ll.plot("runs/a")
    assert (row["solved_at_episode"], row["median"], row["env_steps"]) == (110, 77.5, 1505)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("settings.json", None, "No such file"),
        ("settings.json", "[]", "dictionary"),
        ("settings.json", '{"env": "A", "started": 0, "format": 4}', "format"),
        ("summary.json", '{"score": "high"}', "score"),
        ("log.csv", None, "No such file"),
        ("log.csv", "", "no header"),
        ("log.csv", "kind,episode,reward,env_steps\n", "score"),
        ("log.csv", f"{HEADER}training,1,nan,1,1\n", "line 2 has the score 'nan'"),
        ("log.csv", f"{HEADER}training,1,5,1,1\ntraining,3,5,1,1\n", "episode 2 is missing"),
        ("log.csv", f"{HEADER}training,1,5,1,1\ntraining,1,5,1,1\n", "episode 1 is missing or"),
    ],
)
def test_a_damaged_directory_costs_only_itself_and_its_cause_is_named(name, content, cause, capsys):
    write_run("good")
    damaged_path = write_run("bad") / name
    damaged_path.unlink()
    if content is not None:
        damaged_path.write_text(content)
    Path("runs/notes").mkdir()

    assert ll.main(["--plot", "runs/*", "--json"]) == 1
    output, errors = capsys.readouterr()
    assert json.loads(output)["runs"] == 1 and Path("runs/comparison.png").exists()
    assert errors.count("\n") == 1 and all(part in errors for part in ("bad", name, cause))


def test_plot_needs_no_tensorflow():
    write_run("a")
    Path("tensorflow.py").write_text("raise SystemExit('TensorFlow was imported')")
    result = run_process([*COMMAND, "--plot", "runs/a"])
    assert (result.returncode, result.stderr) == (0, "") and "250.0" in result.stdout
