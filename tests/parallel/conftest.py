import pytest

from tests.parallel.ranks_support import Pool


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    pool = Pool(tmp_path_factory.mktemp("rendezvous"))
    yield pool
    pool.close()
