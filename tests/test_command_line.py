"""Flags and Settings. Bad input gets one line, before TensorFlow loads, and changes nothing."""

import json
import os
import pickle
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import lunar_lander as ll
from helpers import (
    COMMAND,
    ROOT,
    SIGN,
    build_process_variables,
    make_random_weights,
    make_sign_policy,
    read_settings,
    run_process,
    write_weights,
)

SIGN_AS = "--env toy_environments:SignAs-v0 --env-kwargs"
EXPECTED_ERRORS = {
    "--eval --weights missing.p --workers 1": "cannot read missing.p: No such file",
    "--resume missing.p": "cannot read missing.p",
    "--resume .": "it is a directory",
    "--resume ws.p --env CartPole-v1": "expected [(4, H1)",
    "--weights .": "cannot write .",
    "--weights models/": "cannot write models/: it names a directory",
    "--weights runs": "cannot write runs: it names a directory",
    "--weights nowhere/w.p": "cannot write nowhere",
    "--weights ws.p/w.p": "cannot write ws.p",
    "--weights a.p b.p": "only one file",
    "--weights a.p --weights b.p": "only one file",
    f"--weights {'x' * 300}.p": "File name too long",
    f"""{SIGN_AS} '{{"kind": "custom"}}'""": "of a fixed size, not Dict('mission': ",
    f"""{SIGN_AS} '{{"kind": "image"}}' --hidden 300 32""": "over the limit of 64 MB",
    f"""{SIGN_AS} '{{"kind": "image"}}' --baseline""": "up to 64 inputs",
    f"""{SIGN_AS} '{{"kind": "sequence"}}'""": "of a fixed size",
    "--eval --gif nowhere/a.gif": "cannot write nowhere",
    "--eval --gif ws.p": "ends in .gif",
    "--eval --csv nowhere/a.csv": "cannot write nowhere",
    "--eval --csv other.PKL": "would overwrite the weights",
    "--eval --csv ws.p": "would overwrite the weights",
    "--eval --weights ws.p ws.p --gif a.gif": "only one file",
    f"--eval --env {SIGN} --gif a.gif": "needs the render mode rgb_array",
    f"--eval --env {SIGN} --render": "needs the render mode human",
    "--env-kwargs {enable_wind:true}": "should be a JSON object",
    "--env-kwargs [1]": "should be a JSON object",
    """--env-kwargs '{"wind": true}'""": "unexpected keyword argument 'wind'",
    """--env-kwargs '{"gravity": 5}'""": "between -12 and 0",
    """--env-kwargs '{"continuous": true}'""": "needs Discrete actions",
    """--env-kwargs '{"max_episode_steps": 100001}'""": "from 1 to 100,000",
    """--env-kwargs '{"max_episode_steps": 9}' --max-steps 8""": "conflicts",
    "--env LunarLandr-v3": "Did you mean: `LunarLander`",
    "--env LunarLander-v2": "LunarLander-v3",
    "--env no_such_module:Maze-v0": "no_such_module",
    "--env Pendulum-v1": "needs Discrete actions",
    "--algorithm ppo": "'reinforce', 'plain' or 'actor-critic'",
    "--episodes 1e3": "valid integer",
    "--episodes 0": "--episodes: should be greater than or equal to 1",
    "--eval --episodes -5": "--episodes: should be greater than or equal to 1",
    "--seed -1": "--seed: should be greater than or equal to 0",
    f"--seed {10**30}": "--seed: should be less than",
    "--workers 65": "--workers: should be less than or equal to 6",
    "--hidden 16 0": "--hidden: should be greater than or equal to 1",
    "--hidden 16 1025": "--hidden: should be less than or equal to 1024",
    "--hidden 16": "--hidden: should be 2 numbers",
    "--batch-size 1001": "--batch-size: should be less than or equal to 1000",
    "--baseline-episodes 9": "should be greater than or equal to 10",
    "--max-steps 0": "--max-steps: should be greater than or equal to 1",
    "--learning-rate nan": "--learning-rate: should be a finite number",
    "--learning-rate 0": "--learning-rate: should be greater than 0",
    "--gamma 1.5": "less than or equal to 1",
    "--stop-at nan": "finite",
    "--adam-betas 0.9": "--adam-betas",
    "--head-start 1 2": "--head-start should be 4 numbers",
    "--head-start 0 1 0 2": "--head-start should be left-right symmetric",
    "--input-scale 1 1 1 1 1 1 1 2": "--input-scale should be left-right symmetric",
    "--input-centre 1 0 0 0 0 0 0 0": "--input-centre should be left-right symmetric",
    "--env CartPole-v1 --mirror": "only for the lander",
    "--ppo-clip 0.1": "only for --algorithm actor-critic",
    "--eval --no-mirror": "--mirror is only for training",
    "--eval --batch-size 10": "--batch-size is only for training",
    "--plot . --gamma 0.9": "--gamma has no meaning with --plot",
    "--plot ws.p": "found no run",
    "--greedy": "--greedy is only for --eval",
    "--gif a.gif": "--gif is only for --eval",
    "--csv a.csv": "--csv is only for --eval",
    "--resume ws.p --hidden 8 8": "--hidden has no meaning with --resume",
    "--resume ws.p --head-start 0 0 0 0": "--head-start has no meaning with --resume",
    "--resume ws.p --start-draws 3": "--start-draws has no meaning with --resume",
    "--resume ws.p --last-layer-start 1": "--last-layer-start has no meaning with --resume",
    "--resume ws.p --mirror": "--mirror has no meaning with --resume",
    "--resumed-spread 3": "only for --resume",
    "--algorithm actor-critic --discount-from step": "--discount-from has no meaning",
    "--algorithm actor-critic --no-baseline": "--baseline has no meaning",
    "--algorithm plain --baseline": "--baseline is only for --algorithm reinforce",
    "--algorithm plain --decay-steps 5": "--decay-steps has no meaning",
    "--no-baseline --baseline-episodes 20": "--baseline-episodes has no meaning",
    "--env toy_environments:NoThreshold-v0 --validation-episodes 2": "give --validate-above",
}


@pytest.mark.parametrize("arguments", EXPECTED_ERRORS, ids=lambda arguments: arguments[:70])
def test_bad_input_is_named(arguments, capsys, monkeypatch):
    monkeypatch.delattr(ll, "import_tensorflow")  # a call now raises NameError
    write_weights("ws.p", make_random_weights())
    before = Path("ws.p").read_bytes()

    assert ll.main(shlex.split(arguments)) == 1
    output, errors = capsys.readouterr()
    assert not output and errors.count("\n") == 1 and EXPECTED_ERRORS[arguments] in errors
    assert os.listdir() == ["ws.p"] and Path("ws.p").read_bytes() == before


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("discount_from", "Start"),
        ("algorithm", None),
        ("hidden", 16),
        ("hidden", (8.5, 8)),
        ("seed", None),
        ("seed", True),
        ("episodes", 1.5),
        ("batch_size", [10]),
        ("gamma", "high"),
        ("greedy", "no"),
        ("weights", 5),
        ("weights", []),
        ("gama", 0.9),
        ("env_kwargs", {"gravity": object()}),
    ],
)
def test_settings_rejects_a_bad_value_and_names_its_field(name, value):
    with pytest.raises(ll.Failure, match=name):
        ll.Settings(**{name: value})


@pytest.mark.parametrize(
    ("call", "options"), [(ll.train, {"gif": "a.gif"}), (ll.replay, {"gamma": 0.9})]
)
def test_python_cannot_give_a_setting_that_would_be_ignored(call, options):
    with pytest.raises(ll.Failure, match="only for"):
        call(ll.Settings(**options))


def test_numpy_values_and_text_become_plain_values():
    settings = ll.Settings(seed=np.int32(1), hidden=np.array([4, 5]), gamma=np.float32(0.5))
    assert repr(settings) == repr(ll.Settings(seed="1", hidden=(4, 5), gamma=0.5))


def test_none_and_switches_that_are_off_give_nothing():
    assert ll.Settings(gamma=None, hidden=None, weights=None, greedy=False).given() == {}


def test_a_hyperparameter_that_is_not_given_shows_no_other_algorithms_value():
    settings = ll.Settings(algorithm="plain", gamma=0.9)
    assert (settings.hidden, settings.model_dump()["hidden"], settings.gamma) == (None, None, 0.9)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"algorithm": "plain", "hidden": (32, 32)},
        {"algorithm": "actor-critic", "ppo_entropy": 0.003, "env": "CartPole-v1", "resume": "a.p"},
        {"weights": ["a.p", "b/"], "greedy": True, "env_kwargs": {"gravity": -5}},
    ],
)
def test_settings_survive_given_and_a_pickle(options):
    settings = ll.Settings(**options)
    for copy in (ll.Settings(**settings.given()), pickle.loads(pickle.dumps(settings))):
        assert copy == settings and copy.given() == settings.given()


def test_an_edited_dump_trains_on_another_environment():
    dump = ll.Settings(env=SIGN, episodes=10, workers=1).model_dump()
    summary = ll.train(ll.Settings(**dump | {"gamma": 0.5}))
    assert read_settings(summary)["gamma"] == 0.5


def test_repeated_weights_and_env_kwargs_accumulate(capsys):
    for name in ("a.p", "b.p"):
        write_weights(name, make_sign_policy(50))

    flags = f"--eval --json --workers 1 --env {SIGN} --weights a.p --weights b.p".split()
    flags += ["--env-kwargs", '{"reward": 3}', "--env-kwargs", '{"max_episode_steps": 2}']
    assert ll.main(flags) == 0
    rows = map(json.loads, capsys.readouterr().out.splitlines())
    assert [(row["weights"], row["mean"]) for row in rows] == [("a.p", 6), ("b.p", 6)]


def test_missing_box2d_is_named():
    Path("Box2D.py").write_text("raise ImportError")
    result = run_process(COMMAND)
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert "Box2D is not installed" in result.stderr


def test_a_read_only_file_is_rejected_before_training(monkeypatch, capsys):
    Path("ws.p").write_bytes(b"original")
    monkeypatch.setattr(os, "access", lambda _, mode: not mode & os.W_OK)  # root may write anything
    assert ll.main(["--episodes", "1"]) == 1
    assert "read-only" in capsys.readouterr().err and os.listdir() == ["ws.p"]


@pytest.mark.parametrize("flag", ["--gif", "--csv"])
def test_an_output_cannot_overwrite_the_evaluated_file(flag, capsys):
    write_weights("a.gif", make_random_weights())
    assert ll.main(["--eval", "--weights", "a.gif", flag, "./a.gif"]) == 1
    assert "would overwrite the weights" in capsys.readouterr().err


def test_a_closed_pipe_ends_the_output_quietly():
    write_weights("w.p", make_sign_policy(50))
    command = [*COMMAND, "--eval", "--json", "--env", SIGN, "--weights", *["w.p"] * 500]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}

    with subprocess.Popen(command, env=build_process_variables(), **pipes) as process:
        assert json.loads(process.stdout.readline())["mean"] == 5
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_printed_commands_are_quoted_for_windows(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: sys.executable)
    monkeypatch.setattr(sys, "platform", "win32")
    text = ll.format_command(r"runs\a-1\best.p", "R&D.p", "my file.p", '{"gravity": -5}')
    assert text.startswith("python ")  # PowerShell would not run a path in quotes
    assert text.endswith(r' runs\a-1\best.p "R&D.p" "my file.p" "{""gravity"": -5}"')


def test_help_describes_every_flag_and_the_readme_all_but_the_hyperparameters(capsys):
    with pytest.raises(SystemExit):
        ll.main(["--help"])
    help_text = " ".join(capsys.readouterr().out.split())
    readme = (ROOT / "README.md").read_text(encoding="utf-8")

    for name, field in ll.Settings.model_fields.items():
        flag = "--" + name.replace("_", "-")
        assert flag in help_text and field.description[:20] in help_text
        assert flag in readme or name in ll.ProgramHyperparameters.model_fields
