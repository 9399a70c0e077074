import pytest

from tests.parallel.ranks_support import Pool


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    pool = Pool(tmp_path_factory.mktemp("rendezvous"))
    yield pool
    pool.close()


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """These tests are slow, but need no hub. bitsandbytes would ask it for a kernel."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
