import functools
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported, which torch may do.
if "PYTEST_XDIST_WORKER" in os.environ:  # Threads that outnumber the cores spend their time waiting for each other.
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """Plans are cached for all the workers of one test run. Models stay where they are."""
    from huggingface_hub.constants import HF_HOME

    os.environ.update(HF_HOME=HF_HOME, XDG_CACHE_HOME=str(tmp_path_factory.getbasetemp().parent / "cache"))


@pytest.fixture(autouse=True, scope="session")
def _interruptible():
    """A shell's background job ignores SIGINT, and so would the commands that the tests send Ctrl-C to."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _alone(request, tmp_path, monkeypatch):
    """Each test has its own working folder, and the quick ones no hub."""
    monkeypatch.chdir(tmp_path)
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random model of a family."""
    from benchmarks.random_models import save_tiny

    return functools.cache(lambda family="llama", **c: save_tiny(tmp_path_factory.mktemp(family), family, **c))


@pytest.fixture
def recipe(tiny):
    """A small recipe, with the given sections merged in."""
    from tests.runs_support import small_recipe

    return lambda **changes: small_recipe(tiny(), **changes)
