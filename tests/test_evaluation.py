"""--eval on one file: its statistics, its report, its GIF and its window."""

import json
import math
from pathlib import Path

import gymnasium as gym
import numpy as np
import pygame
import pytest
from PIL import Image, ImageSequence

import lunar_lander as ll
import toy_environments
from helpers import (
    COMMAND,
    LANDER,
    SHIPPED_WEIGHTS,
    STUB_LANDER,
    make_constant_policy,
    make_sign_policy,
    replay,
    run_process,
    write_weights,
)

RENDERING = "toy_environments:Rendering-v0"
FREE_FALL = make_constant_policy([9, 0, 0, 0])


def collect_evaluation_episodes(weights, episode_count):
    seeds = ll.get_episode_seeds(0, ll.EVALUATION)[:episode_count]
    return ll.RolloutCollector(gym.make(LANDER)).collect_rollouts(weights, seeds)


def read_durations(path):
    with Image.open(path) as gif:
        return [frame.info["duration"] for frame in ImageSequence.Iterator(gif)]


@pytest.mark.parametrize(
    ("x", "velocity", "expected"),
    [
        (-0.19, [0, 0], "at_rest_on_pad"),
        (-0.21, [0, 0], "at_rest_off_pad"),
        (0, [0, -0.01], "crashed"),
        (-1.01, [-1, 0], "out_of_bounds"),
    ],
)
def test_outcome_follows_from_the_final_observation(x, velocity, expected):
    write_weights("w.p", FREE_FALL)
    env_kwargs = {"final_observation": [x, 0, *velocity, 0, 0, 0, 0]}
    result = replay(env=STUB_LANDER, env_kwargs=env_kwargs, episodes=2)
    assert (result["outcomes"][expected], result["timed_out"]) == (2, 0)


def test_statistics_are_those_of_the_episodes():
    write_weights("ws.p", FREE_FALL)
    result = ll.replay(ll.Settings(episodes=30))
    returns = [episode.total_reward for episode in collect_evaluation_episodes(FREE_FALL, 30)]

    assert result["mean"] == pytest.approx(np.mean(returns))
    assert result["std"] == pytest.approx(np.std(returns))
    assert result["standard_error"] == pytest.approx(np.std(returns, ddof=1) / 30**0.5)
    assert (result["min"], result["max"], result["passed"]) == (min(returns), max(returns), False)
    assert result["outcomes"]["crashed"] == sum(result["outcomes"].values()) == 30


def test_truncated_episodes_are_counted_as_timed_out():
    result = replay(env=LANDER, weights=SHIPPED_WEIGHTS, max_steps=9, episodes=3)
    assert result["timed_out"] == result["outcomes"]["timed_out"] == 3

    write_weights("w.p", make_sign_policy(1))
    assert replay()["timed_out"] == 100
    assert replay(env="toy_environments:Counter-v0")["timed_out"] == 0


def test_report_labels_one_greedy_episode_under_another_time_limit(capsys):
    flags = ["--weights", SHIPPED_WEIGHTS, "--greedy", "--episodes=1", "--max-steps=9"]
    assert ll.main(["--eval", *flags]) == 0

    report = capsys.readouterr().out
    assert "(time limit changed to 9 steps), greedy actions" in report
    assert "1  timed out (100.0%)" in report and "standard error" not in report


def test_greedy_evaluation_takes_only_the_likeliest_action():
    write_weights("w.p", make_constant_policy([0, 0, 0.1, 0]))
    assert replay(env=STUB_LANDER, greedy=True)["mean"] == 250 != replay(env=STUB_LANDER)["mean"]


def test_evaluation_needs_no_tensorflow_and_prints_one_json_object():
    Path("tensorflow.py").write_text("raise SystemExit('TensorFlow was imported')")
    process = run_process([*COMMAND, "--eval", "--json", "--weights", SHIPPED_WEIGHTS])
    result = json.loads(process.stdout)
    assert (result["episodes"], result["mode"], result["passed"]) == (100, "sampled", True)


def test_gif_shows_the_first_episodes_in_real_time_and_changes_no_result():
    write_weights("w.p", FREE_FALL)
    result = replay(env=LANDER, episodes=4, gif="a.gif")
    assert result == replay(env=LANDER, episodes=4) | {"gif": "a.gif"}

    lengths = [len(episode.actions) for episode in collect_evaluation_episodes(FREE_FALL, 3)]
    frame_count = sum(math.ceil(length / 2) for length in lengths)  # at 50 steps a second
    assert sum(read_durations("a.gif")) == 40 * frame_count


@pytest.mark.parametrize(
    ("fps", "seconds"), [(None, 2.4), (2, 20), (4, 15), (30, 2), (60, 1), (1000, 0.06)]
)
def test_gif_has_the_environments_frame_rate_and_at_most_20_seconds_an_episode(fps, seconds):
    write_weights("w.p", make_sign_policy(1))
    replay(env=RENDERING, env_kwargs={"fps": fps}, max_steps=60, episodes=1, gif="a.gif")

    durations = read_durations("a.gif")
    assert sum(durations) == pytest.approx(1000 * seconds, abs=20)
    assert min(durations) >= 20  # browsers slow anything shorter down


@pytest.mark.parametrize(("greedy", "expected"), [(True, {True}), (False, {False, True})])
def test_gif_shows_greedy_actions_if_asked(greedy, expected):
    write_weights("w.p", make_constant_policy([0, 0.1], input_count=1))
    replay(env=RENDERING, greedy=greedy, gif="a.gif")

    with Image.open("a.gif") as gif:
        pixels = [frame.convert("RGB").getpixel((0, 0)) for frame in ImageSequence.Iterator(gif)]
    assert {green > 128 for _, green, _ in pixels} == expected


def test_render_without_a_display_points_to_gif(monkeypatch, capsys):
    monkeypatch.setenv("SDL_VIDEODRIVER", "offscreen")  # what SDL picks when there is no display
    assert ll.main(["--eval", "--render", "--episodes", "1", "--weights", SHIPPED_WEIGHTS]) == 1
    assert "--gif" in capsys.readouterr().err


@pytest.fixture
def display(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(pygame.display, "get_driver", lambda: "x11")


def test_window_reports_each_episode_until_it_is_closed(display, monkeypatch, capsys):
    write_weights("ws.p", FREE_FALL)
    [first] = collect_evaluation_episodes(FREE_FALL, 1)
    events = [[]] * len(first.actions) + [[pygame.event.Event(pygame.QUIT)]]
    monkeypatch.setattr(pygame.event, "get", lambda: events.pop(0))

    assert ll.main(["--eval", "--render", "--episodes", "5", "--workers", "1"]) == 0
    output, errors = capsys.readouterr()
    assert errors == f"Episode 1: {first.total_reward:.1f}, crashed\n"
    assert "Episodes: 5" in output and not pygame.display.get_init()


def test_render_needs_only_the_human_mode_and_closes_its_environment(display, capsys):
    write_weights("w.p", make_sign_policy(0.01))
    replay(env="toy_environments:HumanOnly-v0", render=True, greedy=True, episodes=2)
    assert capsys.readouterr().err.count("5.0, timed out") == 2
    assert not toy_environments.OPEN_WINDOWS
