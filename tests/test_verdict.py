"""A run's final evaluation, its verdict, and which file it may replace."""

import json
import shlex
from pathlib import Path

import pytest

import lunar_lander as ll
from helpers import (
    SIGN,
    STUB_LANDER,
    make_sign_policy,
    make_single_action_policy,
    replay,
    train,
    write_weights,
)

# Every run with these flags takes action 0, and the file that it may replace takes action 1.
FIXED_POLICY = ["--head-start", "50", "0", "0", "0", "--start-draws", "1", "--episodes", "10"]
DEFAULT_FILE = "ws-StubLander-v0-noise-20-rewards-{}-{}.p"


def train_over_file(capsys, new_mean, old_mean, *flags):
    """What a run prints, the default file, and its old content. Returns deviate by 20."""
    path = Path(DEFAULT_FILE.format(new_mean, old_mean))
    write_weights(path, make_single_action_policy(1))
    old_content = path.read_bytes()

    env_kwargs = json.dumps({"noise": 20, "rewards": [new_mean, old_mean]})
    env_flags = ["--env", STUB_LANDER, "--env-kwargs", env_kwargs, "--workers", "1"]
    assert ll.main([*env_flags, *FIXED_POLICY, *flags]) == 0
    return capsys.readouterr().out, path, old_content


@pytest.mark.parametrize(
    ("new_mean", "old_mean", "is_replaced"),
    [
        (260, 280, True),
        (259, 280, False),
        (180, 190, True),
        (179, 180, False),
        (162, 179, True),
        (160, 179, False),
        (90, 100, True),
        (89, 100, False),
        (0, 1, False),
        (100, 121, False),
        (250, 100, True),
    ],
)
def test_the_default_file_is_kept_only_if_clearly_better(capsys, new_mean, old_mean, is_replaced):
    output, path, old_content = train_over_file(capsys, new_mean, old_mean, "--json")
    summary = json.loads(output)
    best_path = Path(summary["run_dir"], "best.p")

    assert (summary["score"], summary["previous_score"]) == (new_mean, old_mean)
    assert summary["passed"] is (new_mean >= 180)
    assert summary["env_steps"] == 10 + (2 * 30 if new_mean >= 230 else 4 * 30)  # and validation
    if is_replaced:
        assert path.read_bytes() == best_path.read_bytes() and summary["weights"] == str(path)
        assert Path(summary["previous"]).read_bytes() == old_content
    else:
        assert path.read_bytes() == old_content and summary["weights"] == str(best_path)
        assert summary["left_alone"] == str(path) and "previous" not in summary


def test_a_run_that_keeps_the_file_says_where_its_weights_are_and_how_to_evaluate_them(capsys):
    report, path, _ = train_over_file(capsys, 190, 250, "--seed", "7")
    [best_path] = Path().glob("runs/*/best.p")
    assert f"Weights:  {best_path}" in report and f"{path} is unchanged" in report
    assert "Score:    190.0" in report and "Before:   250.0" in report
    assert "as --eval --seed 7 gives it" in report
    assert report.count("Verdict") == 1 and "passes; it reaches 180" in report

    assert ll.main([*shlex.split(report.splitlines()[-1])[2:], "--workers", "1"]) == 0
    assert "Mean:     190.0" in capsys.readouterr().out


def test_a_named_file_is_always_written_and_backed_up(capsys):
    report, path, old_content = train_over_file(
        capsys, 0, 250, "--weights", DEFAULT_FILE.format(0, 250)
    )
    [backup_path] = Path().glob("runs/*/previous.p")
    assert path.read_bytes() == backup_path.with_name("best.p").read_bytes()
    assert backup_path.read_bytes() == old_content and str(backup_path) in report


def test_a_failing_run_writes_the_default_file_if_there_is_none():
    summary = train(episodes=1, weights=None, sharpness=1)
    assert (summary["passed"], summary["previous_score"]) == (False, None)
    assert Path("ws-Sign-v0.p").exists()


def test_the_lead_of_a_file_with_a_negative_mean_is_relative_to_its_magnitude(capsys):
    summaries = [json.loads(train_over_file(capsys, n, -100, "--json")[0]) for n in (-110, -111)]
    assert ["left_alone" in summary for summary in summaries] == [False, True]


@pytest.mark.parametrize(("name", "episodes"), [("Sign-v0", 200), ("NoThreshold-v0", 1)])
def test_an_unreadable_default_file_is_backed_up_and_replaced(name, episodes):
    Path(f"ws-{name}.p").write_bytes(b"not weights")
    options = {"env": f"toy_environments:{name}", "weights": None}
    summary = train(**options, episodes=episodes)
    assert Path(summary["previous"]).read_bytes() == b"not weights"
    assert replay(**options)["mean"] == summary["score"]


def test_a_failing_run_keeps_a_default_file_that_it_cannot_evaluate(capsys):
    Path("ws.p").write_bytes(b"another network")
    assert ll.main(["--episodes", "1", "--workers", "1"]) == 0
    assert "ws.p is unchanged, as it cannot be evaluated" in capsys.readouterr().out
    assert Path("ws.p").read_bytes() == b"another network"


@pytest.mark.parametrize(
    "limit", [{}, {"max_steps": 50}, {"max_steps": 2}, {"env_kwargs": {"max_episode_steps": 50}}]
)
def test_both_means_are_what_eval_gives_under_the_registered_time_limit(limit):
    write_weights("w.p", make_sign_policy(1))
    before = replay(seed=7)
    summary = train(episodes=1, seed=7, **limit)
    after = replay(seed=7)

    assert (summary["score"], summary["previous_score"]) == (after["mean"], before["mean"])
    assert summary["passed"] is after["passed"] is not None


def test_shortened_episodes_neither_stop_a_run_nor_solve_the_environment():
    summary = train(env_kwargs={"reward": 100}, max_steps=2, step_budget=500)
    assert summary["episodes"] == 250 and summary["solved_at_episode"] is None


@pytest.mark.parametrize(
    ("name", "options"), [("NoThreshold-v0", {}), ("NoTimeLimit-v0", {"max_steps": 50})]
)
def test_with_no_verdict_a_poor_run_does_not_replace_a_good_file(name, options, capsys):
    write_weights(f"ws-{name}.p", make_sign_policy(50))
    options = {"episodes": 1, "sharpness": 1, "weights": None} | options
    summary = train(env=f"toy_environments:{name}", **options)
    assert summary["passed"] is None and summary["left_alone"] == f"ws-{name}.p"

    assert ll.main([*shlex.split(summary["replay"])[2:], "--workers", "1"]) == 0
    assert f"Verdict:  none, since {summary['no_verdict']}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"env": "toy_environments:NoThreshold-v0"}, "no reward threshold"),
        ({"max_steps": 6}, "time limit"),
        ({"env_kwargs": {"max_episode_steps": 4}}, "time limit"),
        ({"env": SIGN, "max_steps": 5}, ""),
    ],
)
def test_a_verdict_needs_a_threshold_and_the_registered_time_limit(options, reason):
    write_weights("w.p", make_sign_policy(50))
    result = replay(**options)
    assert result["passed"] is (None if reason else True)
    assert reason in result.get("no_verdict", "")
