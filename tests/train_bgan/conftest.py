import pytest

from sbg import Cache
from tests.toy_outputs import write_toy_cache


@pytest.fixture(scope="session")
def toy_cache(tmp_path_factory):
    """To read only: tests that save a generator work on a copy."""
    return Cache(write_toy_cache(tmp_path_factory.mktemp("toy") / "cache.zarr"))
