"""Users' own environments: how they are found, checked, normalized and diagnosed."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

import lunar_lander as ll
import toy_environments
from helpers import (
    COMMAND,
    LANDER,
    SHIPPED_WEIGHTS,
    SIGN,
    STUB_LANDER,
    make_constant_policy,
    make_random_weights,
    make_sign_policy,
    read_settings,
    replay,
    run_process,
    train,
    write_weights,
)

FAULTY = "toy_environments:Faulty-v0"
USER_MODULE = """
import os, gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv
os.chdir(os.path.join(os.path.dirname(__file__), "assets"))
class Pole(CartPoleEnv):
    def reset(self, **options):
        open("level.txt").close()
        return super().reset(**options)
gym.register("Pole-v0", Pole, max_episode_steps=9)
"""


@pytest.fixture
def assets():
    os.mkdir("assets")
    Path("assets/level.txt").touch()


@pytest.mark.parametrize("workers", ["1", "2"])
def test_a_module_in_the_working_directory_is_found_even_if_it_changes_directory(assets, workers):
    Path("my_envs.py").write_text(USER_MODULE)
    write_weights("ws-Pole-v0.p", make_random_weights((4, 2, 2, 2)))
    flags = ["--eval", "--json", "--env", "my_envs:Pole-v0", "--workers", workers]
    assert json.loads(subprocess.check_output([*COMMAND, *flags]))["max"] == 9


def test_paths_resolve_in_the_launch_directory(assets, tmp_path):
    train(env="toy_environments:ChangesDirectory-v0", episodes=10)
    assert Path.cwd() == tmp_path and sorted(os.listdir()) == ["assets", "runs", "w.p"]
    assert os.listdir("assets") == ["level.txt"]


@pytest.mark.parametrize(
    "units", [{"unit": 1000}, {"unit": 0.001, "bound": 10}, {"offset": 1000}], ids=str
)
def test_cartpole_is_learned_in_any_units_and_the_file_takes_raw_observations(units):
    options = {"env": "toy_environments:CartPoleIn-v0", "env_kwargs": units}
    summary = train(**options, episodes=1000, stop_at=100, validation_episodes=10)
    assert summary["episodes"] < 1000 and summary["score"] > 90  # random actions give 22


@pytest.mark.parametrize(
    ("bounds", "values", "expected"),
    [
        ([-4.8, 4.8], [-0.2, 0.2], [0, 1]),
        ([0, 1], [0, 0], [0, 4]),
        ([-4000, 4000], [-200, 200], [0, 0.0005]),
        ([999, 1001], [1000, 1000.5], [1000, 2]),
        (["-inf", "inf"], [-1000, 3000], [0, 0.001]),
        ([0, "inf"], [500, 510], [505, 0.4]),
        ([-1e4, 1e4], [-1, 1], [0, 2]),
        (["-inf", "inf"], [7, 7], [7, 1]),
    ],
)
def test_an_input_is_normalized_by_its_bounds_unless_they_are_loose(bounds, values, expected):
    env_kwargs = {"bounds": bounds, "values": values}
    summary = train(env="toy_environments:SignBetween-v0", env_kwargs=env_kwargs, episodes=1)
    settings = read_settings(summary)
    assert settings["input_centre"] + settings["input_scale"] == pytest.approx(expected)


@pytest.mark.parametrize(("algorithm", "scale"), [("reinforce", 2), ("plain", 1)])
def test_another_environment_has_none_of_the_landers_values(algorithm, scale):
    settings = read_settings(train(algorithm=algorithm, step_budget=1, env_kwargs={"reward": 3}))
    expected = {"input_scale": [scale], "head_start": [0, 0], "mirror": False, "stop_at": 4.5}
    expected |= {"task": "Sign-v0", "env_kwargs": {"reward": 3}}
    assert {name: settings[name] for name in expected} == expected


@pytest.mark.parametrize("kind", ["number", "scalar", "tuple", "matrix", "dict"])
def test_any_observation_that_can_be_flattened_is_learned_from(kind):
    assert train(env="toy_environments:SignAs-v0", env_kwargs={"kind": kind}, episodes=300)[
        "passed"
    ]


def test_the_baseline_is_on_unless_there_are_too_many_inputs():
    options = {"env": "toy_environments:SignAs-v0", "episodes": 1, "hidden": (1, 1)}
    summaries = [train(**options, env_kwargs={"kind": kind}) for kind in ("matrix", "image")]
    assert [read_settings(summary)["baseline"] for summary in summaries] == [True, False]


@pytest.mark.parametrize("dtype", ["int32", "uint8", "int64"])
def test_actions_fit_the_space_whatever_its_dtype(dtype):
    write_weights("w.p", make_constant_policy([0, 50], input_count=1))
    assert replay(env="toy_environments:Counter-v0", env_kwargs={"dtype": dtype})["mean"] == 84


@pytest.mark.parametrize("name", ["NoRenderModes", "NeedsReset", "Unpicklable"])
@pytest.mark.filterwarnings("ignore:.*render_modes")
def test_only_what_gymnasium_documents_is_assumed(name):
    write_weights("w.p", make_sign_policy(50))
    assert replay(env=f"toy_environments:{name}-v0")["mean"] == 5


@pytest.mark.parametrize(
    ("name", "env_kwargs", "thresholds"),
    [
        ("RenamedLander", {}, {"pass": 180}),
        ("RescaledLander", {}, {"solved": 2}),
        ("RescaledNoThreshold", {"scale": -1, "shift": -500}, {}),
    ],
)
def test_the_pass_threshold_needs_the_landers_own_rewards_and_the_outcomes_do_not(
    name, env_kwargs, thresholds
):
    options = {"env": f"toy_environments:{name}-v0", "env_kwargs": env_kwargs}
    result = replay(**options, weights=SHIPPED_WEIGHTS, episodes=3)
    assert result["marks"] == thresholds and result["passed"] is (True if thresholds else None)
    assert result["outcomes"]["at_rest_on_pad"] == 3


def test_a_rescaled_lander_validates_and_stops_at_its_own_threshold():
    settings = read_settings(train(env="toy_environments:RescaledLander-v0", step_budget=1))
    assert (settings["validate_above"], settings["stop_at"], settings["mirror"]) == (2, 2, True)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"env_kwargs": {}, "max_steps": 9}, "ws.p"),
        ({"env": "CartPole-v1"}, "ws-CartPole-v1.p"),
        ({"env_kwargs": {"enable_wind": True}}, "ws-LunarLander-v3-enable_wind-true.p"),
        ({"env_kwargs": '{"gravity": -1.5}'}, "ws-LunarLander-v3-gravity--1.5.p"),
    ],
)
def test_ws_p_is_only_for_the_lander_with_no_keyword_arguments(options, expected):
    with pytest.raises(ll.Failure, match=re.escape(f"cannot read {expected}: No such file")):
        replay(**{"env": LANDER, "weights": None} | options)


def test_long_keyword_arguments_each_get_a_default_file_that_eval_finds():
    paths = set()
    for reward in (1, 2):
        options = {"env": STUB_LANDER, "env_kwargs": {"rewards": [0] * 200 + [reward]}}
        path = train(**options, weights=None, episodes=1)["weights"]
        assert replay(**options, weights=None)["weights"] == path
        paths.add(path)
    assert len(paths) == 2


def test_keyword_arguments_reach_the_workers_and_label_the_result():
    write_weights("w.p", make_sign_policy(50))
    result = replay(env_kwargs={"reward": 3}, workers=2)
    assert (result["env"], result["mean"]) == ('Sign-v0 {"reward": 3}', 15)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("missing file", r"FileNotFoundError: .*'prices.csv' \(.*toy_environments.py, line"),
        ("exit", "SystemExit: licence expired"),
        ("no info", r"reset returned array.*expected \(observation, info\)"),
        ("four values", r"step returned .*expected \(observation, reward, terminated, truncated"),
        ("wrong shape", r"step returned the observation .* of shape \(1, 1\); expected .*\(1,\)"),
        ("no reward", "step returned the reward None"),
        ("swapped info", "step returned the truncated {'lives': 3}"),
        ("later NaN reward", "NaN or inf"),
        ("later inf observation", "NaN or inf"),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_faulty_environment_is_named_before_training(fault, expected):
    write_weights("start.p", make_sign_policy(1))
    options = {"env": FAULTY, "env_kwargs": {"fault": fault}}

    with pytest.raises(ll.Failure, match=f"Faulty-v0: .*{expected}"):
        replay(**options, weights="start.p")
    with pytest.raises(ll.Failure, match=f"Faulty-v0: .*{expected}"):
        train(**options)
    assert os.listdir() == ["start.p"]


@pytest.mark.parametrize("workers", [1, 2])
def test_an_exception_is_reported_with_its_type_message_file_and_line(workers):
    with pytest.raises(ll.Failure) as failure:
        train(env=FAULTY, env_kwargs={"fault": "key error"}, workers=workers)

    path = toy_environments.__file__
    lines = [line.strip() for line in Path(path).read_text().splitlines()]
    line_number = lines.index('return {}["speed"]') + 1
    assert str(failure.value).endswith(f"KeyError: 'speed' ({path}, line {line_number})")


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("NeedsReset", {"env_kwargs": {"max_seed": 0}}, "seed too large"),
        ("SignAs", {"env_kwargs": {"kind": "out of range"}}, "the observation -1"),
        ("Unpicklable", {"workers": 2}, r"--workers 1.*cannot pickle '_thread.lock'"),
    ],
)
def test_the_first_cause_is_the_one_that_is_named(name, options, expected):
    with pytest.raises(ll.Failure, match=expected):
        train(env=f"toy_environments:{name}-v0", **options)


@pytest.mark.skipif(os.name != "posix", reason="calls the C library")
@pytest.mark.parametrize("workers", ["1", "2"])
def test_with_json_stdout_holds_only_json(workers):
    write_weights("w.p", make_sign_policy(50))
    flags = ["--env", "toy_environments:Verbose-v0", "--weights", "w.p", "--workers", workers]
    result = run_process([*COMMAND, "--eval", "--json", "--episodes", "2", *flags])

    assert json.loads(result.stdout)["mean"] == 5
    assert all(name in result.stderr for name in ["print\n", "__stdout__", "write", "printf"])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"env": "MountainCar-v0", "max_steps": 9}, ["--max-steps"]),
        ({"env": "toy_environments:OneStep-v0"}, ["--algorithm actor-critic"]),
        ({"env": "FrozenLake-v1", "env_kwargs": {"is_slippery": False}, "start_draws": 50}, []),
        ({"env": "toy_environments:OneStep-v0", "algorithm": "actor-critic"}, []),
        ({"env": SIGN}, []),
    ],
)
def test_a_run_with_nothing_to_learn_says_so_early_and_in_its_summary(options, expected, capsys):
    summary = train(episodes=60, **{"start_draws": 1} | options)
    errors = capsys.readouterr().err

    for text in (errors, summary.get("advice", "")):
        hints = [hint for hint in ("--max-steps", "--algorithm actor-critic") if hint in text]
        assert hints == expected
    assert (
        errors.count("warning: after 30 episodes") == summary["nothing_to_learn"] == len(expected)
    )


@pytest.mark.parametrize("algorithm", ["reinforce", "actor-critic"])
@pytest.mark.usefixtures("configure_tensorflow")
def test_an_edit_that_zeroes_every_gradient_gets_a_warning(algorithm, monkeypatch, capsys):
    import tensorflow as tf

    def compute_zeros(_tape, _loss, variables):
        return [tf.zeros_like(variable) for variable in variables]

    monkeypatch.setattr(tf.GradientTape, "gradient", compute_zeros)
    assert train(episodes=40, algorithm=algorithm)["nothing_to_learn"]
    assert "after 30 episodes: Every gradient was zero" in capsys.readouterr().err
