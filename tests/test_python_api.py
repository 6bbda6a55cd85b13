"""Notebooks, debuggers, the caller's own process, and other libraries' configuration."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import lunar_lander as ll
from helpers import COMMAND, LANDER, SHIPPED_WEIGHTS, SIGN, replay, run_process, run_script, train

SCRIPT = COMMAND[1]
EVAL_FLAGS = ["--eval", "--weights", SHIPPED_WEIGHTS, "--episodes", "4", "--workers", "2"]
TRAIN_FLAGS = ["--env", SIGN, "--episodes", "10", "--weights", "w.p", "--workers", "2"]


def test_import_starts_nothing_and_loads_nothing_heavy():
    modules = set(run_script("import sys, lunar_lander; print(*sys.modules)").split())
    assert "lunar_lander" in modules and not {"tensorflow", "matplotlib", "PIL", "pygame"} & modules


@pytest.mark.parametrize(
    "tool", [["-m", "pdb", "-c", "continue", "-c", "quit"], ["-m", "cProfile"]], ids=str
)
def test_runs_under_a_debugger_or_profiler(tool):
    assert "reaches 180" in run_process([sys.executable, *tool, SCRIPT, *EVAL_FLAGS]).stdout


def test_runs_twice_in_a_notebook_and_sees_an_edit():
    shutil.copy(SCRIPT, "my.lander.py")
    output = run_script(f"""
from pathlib import Path
from IPython import InteractiveShell
shell, script = InteractiveShell.instance(), Path("my.lander.py")
for edit in ("float(reward)", "7.0"):
    source = script.read_text("utf-8")
    script.write_text(source.replace("append(float(reward))", f"append({{edit}})"), "utf-8")
    shell.run_line_magic("run", " ".join(["my.lander.py", *{TRAIN_FLAGS}]))
""")
    first, second = [line for line in output.splitlines() if line.startswith("Score:")]
    assert " 35.0 " in second and " 35.0 " not in first


@pytest.mark.parametrize("registration", ["", "sys.modules['submission'] = module"])
def test_loads_from_a_path_under_another_name(registration):
    output = run_script(f"""
import importlib.util, sys
spec = importlib.util.spec_from_file_location("submission", {SCRIPT!r})
module = importlib.util.module_from_spec(spec)
{registration}
spec.loader.exec_module(module)
module.main({EVAL_FLAGS})
""")
    assert "reaches 180" in output


def test_an_environment_may_be_defined_in_a_script_with_no_main_guard():
    output = run_script("""
import gymnasium as gym, helpers, toy_environments
print("once")
helpers.write_weights("w.p", helpers.make_sign_policy(50))
class Mine(toy_environments.Sign):
    pass
creators = Mine, "__main__:Mine", lambda: gym.wrappers.TransformReward(Mine(), abs)
for index, creator in enumerate(creators):
    gym.register(f"Mine{index}-v0", creator, max_episode_steps=5)
    print(helpers.replay(env=f"Mine{index}-v0", workers=2)["mean"])
""")
    assert output.split() == ["once", "5.0", "5.0", "5.0"]


def test_one_worker_runs_where_a_debugger_can_see_and_others_skip_breakpoints(monkeypatch):
    collect_episode = ll.collect_episode
    monkeypatch.setattr(ll, "collect_episode", lambda *args: breakpoint() or collect_episode(*args))
    options = {"env": LANDER, "weights": SHIPPED_WEIGHTS, "episodes": 3}
    hits = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: hits.append(True))

    assert replay(**options, workers=1) == replay(**options, workers=2)
    assert len(hits) == 3


def test_runs_from_another_thread_with_the_largest_seed():
    with ThreadPoolExecutor() as threads:
        assert threads.submit(train, episodes=10, workers=2, seed=2**64 - 1).result()["seed"] > 0


def test_other_libraries_configuration_does_not_change_the_result():
    Path("matplotlibrc").write_text("text.usetex: True")
    Path("keras.json").write_text('{"backend": "jax", "floatx": "float16"}')
    variables = {"KERAS_HOME": ".", "KERAS_BACKEND": "torch", "TF_USE_LEGACY_KERAS": "1"}
    variables |= {"KERAS_NNX_ENABLED": "true", "MATPLOTLIBRC": "matplotlibrc"}
    variables |= {"MPLBACKEND": "module://not_installed.backend_inline"}

    result = run_process([*COMMAND, *TRAIN_FLAGS], **variables)
    assert (result.returncode, result.stderr) == (0, "") and list(Path().glob("runs/*/curve.png"))

    train(episodes=10, weights="expected.p")
    assert Path("w.p").read_bytes() == Path("expected.p").read_bytes()


CALLER_SCRIPT = f"""
import faulthandler, gc, multiprocessing, os, random, signal, sys, threading, warnings
import cloudpickle, numpy as np, threadpoolctl, lunar_lander as ll

def get_state():
    return dict(
        variables=dict(os.environ),
        collector=(gc.isenabled(), gc.get_freeze_count()),
        path=list(sys.path),
        generators=(random.getstate(), np.random.get_state()[1].tolist()),
        handlers=[signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        warnings=list(warnings.filters),
        threads=[each.name for each in threading.enumerate() if "Feeder" not in each.name],
        children=multiprocessing.active_children(),
        blas_threads=threadpoolctl.threadpool_info()[0]["num_threads"],
        pickling=cloudpickle.list_registry_pickle_by_value(),
    )

gc.disable()
faulthandler.register(signal.SIGTERM, open("handled.txt", "w"))  # a handler in C
before = get_state()
for workers in (2, 1):
    ll.train(ll.Settings(env={SIGN!r}, episodes=10, workers=workers))
ll.replay(ll.Settings(weights={SHIPPED_WEIGHTS!r}, episodes=1, max_steps=5, gif="a.gif"))
ll.plot("runs/*")
signal.raise_signal(signal.SIGTERM)

import matplotlib
print([name for name, value in get_state().items() if value != before[name]])
print(matplotlib.get_backend())
multiprocessing.set_start_method("spawn")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="registers a signal handler in C")
def test_the_callers_process_is_left_as_it_was():
    assert run_script(CALLER_SCRIPT, MPLBACKEND="svg") == "[]\nsvg\n"
    assert "user_script.py" in Path("handled.txt").read_text()


def test_seeds_can_be_swept_in_the_callers_own_pool():
    script = f"""
import multiprocessing, pathlib, lunar_lander as ll

def train_seed(seed):
    path = pathlib.Path(str(seed))
    ll.train(ll.Settings(env={SIGN!r}, episodes=30, seed=seed, weights=path, workers=2))
    return path.read_bytes()

if __name__ == "__main__":
    with multiprocessing.Pool(1) as pool:
        first, second, repeated = pool.map(train_seed, [0, 1, 0])
    print(repeated == first != second)
"""
    assert run_script(script) == "True\n"


def test_what_the_machine_lacks_raises_failure(monkeypatch):
    Path("runs").touch()
    with pytest.raises(ll.Failure, match="runs"):
        train(episodes=10)

    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(ll.Failure, match="tensorflow"):
        train(episodes=10)


def test_report_survives_an_ascii_terminal():
    shutil.copy(SHIPPED_WEIGHTS, "שלי.p")
    flags = ["--eval", "--episodes", "1", "--weights", "שלי.p"]
    result = run_process([*COMMAND, *flags], PYTHONIOENCODING="ascii")
    assert result.returncode == 0 and "reaches 180" in result.stdout
