"""What a student does to the script: cuts Part I out, and makes the README's edits."""

import importlib.util
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from helpers import (
    LANDER,
    ROOT,
    SIGN,
    STUB_LANDER,
    make_random_batch,
    read_csv,
    read_weights,
    run_process,
    run_script,
    train,
)

pytestmark = pytest.mark.usefixtures("configure_tensorflow")

SOURCE = (ROOT / "lunar_lander.py").read_text(encoding="utf-8")


@pytest.fixture
def import_source(monkeypatch):
    def import_source(source):
        Path("edited.py").write_text(source, encoding="utf-8")
        spec = importlib.util.spec_from_file_location("edited", "edited.py")
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "edited", module)
        spec.loader.exec_module(module)
        return module

    return import_source


def edit_source(old, new):
    assert SOURCE.count(old) == 1
    return SOURCE.replace(old, new)


def test_part_one_runs_alone_and_writes_the_weights_that_the_whole_script_does():
    part_one, _ = edit_source("= 30_000", "= 200").split("# ══ Part II")
    thread_counts = ["OPENBLAS_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"]
    variables = dict.fromkeys(thread_counts, "1")  # as in Part II, so that both round alike
    output = run_script(f"{part_one}run_assignment()\n", KERAS_BACKEND="torch", **variables)
    assert "Episode 100: training mean" in output and "Wrote ws.p" in output

    train(env=LANDER, episodes=200)
    for alone, whole in zip(read_weights("ws.p"), read_weights("w.p"), strict=True):
        np.testing.assert_allclose(alone, whole, atol=1e-3)


def test_part_one_has_eq_1_on_its_first_page_and_imports_only_what_it_uses():
    part_one, _ = SOURCE.split("# ══ Part II")
    assert "h1 = tanh(x @ W1 + b1)" in "".join(part_one.splitlines()[:60])

    Path("part_one.py").write_text(part_one, encoding="utf-8")
    flags = ["--isolated", "--target-version=py314", "--select=F", "part_one.py"]
    assert run_process([sys.executable, "-m", "ruff", "check", *flags]).returncode == 0


def test_another_activation_is_used_in_rollouts_and_in_updates(import_source):
    layer = "backend.dot(h, W) + b"
    script = import_source(edit_source(f"backend.tanh({layer})", f"backend.maximum({layer}, 0)"))
    hyper = script.Hyperparameters()
    weights = script.sample_initial_weights(np.random.default_rng(0), hyper)
    [(x, *_)] = make_random_batch([9])

    W1, b1, W2, b2, W3, b3 = weights
    expected = ((x @ W1 + b1).clip(0) @ W2 + b2).clip(0) @ W3 + b3
    np.testing.assert_allclose(script.compute_logits(weights, x), expected, atol=1e-4)
    np.testing.assert_allclose(script.Network(weights, hyper)(x), expected, atol=1e-4)


@pytest.mark.parametrize("algorithm", ["reinforce", "plain", "actor-critic"])
def test_a_third_hidden_layer_trains_saves_and_resumes(import_source, algorithm):
    script = import_source(edit_source("...] = (32, 32)", "...] = (32, 32, 32)"))
    flags = f"--env {STUB_LANDER} --weights w.p --episodes 10 --workers 1 --algorithm {algorithm}"

    assert script.main(flags.split()) == 0 == script.main([*flags.split(), "--resume", "w.p"])
    assert len(read_weights("w.p")) == 8


def test_an_entropy_bonus_with_a_flag_of_its_own(import_source):
    loss = "-tf.reduce_sum(log_probs * advantages"
    source = edit_source(loss, f"{loss} + self.hyper.bonus * entropy")
    field = '    bonus: float = 0\n    """The coefficient of the entropy bonus."""\n'
    script = import_source(source.replace("    # Adam\n", field))

    final_entropies = []
    for bonus in (0, 10):
        settings = script.Settings(env=SIGN, episodes=200, workers=1, bonus=bonus)
        rows = read_csv(Path(script.train(settings)["run_dir"], "metrics.csv"))
        final_entropies.append(float(rows[-1]["entropy"]))
    assert final_entropies[0] < 0.3 and final_entropies[1] > 0.6


@pytest.mark.parametrize("algorithm", ["reinforce", "actor-critic"])
def test_a_metric_that_a_loss_returns_reaches_the_csv(import_source, algorithm):
    assert SOURCE.count('"loss": ') == 2
    script = import_source(SOURCE.replace('"loss": ', '"twos": 0 * logits + 2, "loss": '))
    summary = script.train(script.Settings(env=SIGN, algorithm=algorithm, episodes=20, workers=1))

    rows = read_csv(Path(summary["run_dir"], "metrics.csv"))
    assert [row["twos"] for row in rows] == ["2.0", "2.0"]


def test_a_comparison_separates_an_edit_to_the_code_and_not_one_to_a_comment(import_source):
    sources = [
        SOURCE,
        edit_source('"""Learn from one batch."""', '"""Reworded."""\n\n        # A new comment.'),
        edit_source("keras.optimizers.Adam(", "keras.optimizers.Adamax("),
    ]
    for seed, source in enumerate(sources):
        script = import_source(source)
        script.train(script.Settings(env=SIGN, episodes=1, seed=seed, workers=1))

    rows = script.plot("runs/*")
    assert sorted(sorted(row["seeds"]) for row in rows) == [[0, 1], [2]]
    assert all(re.fullmatch("code-hash [0-9a-f]{8}", row["label"]) for row in rows)
