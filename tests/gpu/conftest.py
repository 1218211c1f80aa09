import pytest

from tests.gpu.simulated_cuda import simulated_cuda


@pytest.fixture
def gpu():
    with simulated_cuda() as device:
        yield device
