import signal

import hypothesis
import pytest

import lunar_lander as ll

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# A shell's background job ignores Ctrl-C, and would pass that on to the runs that we interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def use_empty_directory(tmp_path, monkeypatch):
    """No test may touch the checkout's ws.p or runs/."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def configure_tensorflow():
    """For tests that call Part I directly: TensorFlow's threads cannot be set after first use."""
    ll.import_tensorflow()


@pytest.fixture
def figures(monkeypatch):
    """Every figure that is saved during the test."""
    from matplotlib.figure import Figure

    saved_figures = []
    save_figure = Figure.savefig

    def record_figure(figure, *arguments, **options):
        saved_figures.append(figure)
        save_figure(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", record_figure)
    return saved_figures
