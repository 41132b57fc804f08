import pytest

from fusile.backends.triton.runtime.device import open_device
from tests.backends.triton.simulated import VENDORS, simulated


@pytest.fixture(params=VENDORS)
def gpu(request):
    with simulated(request.param, memory=1 << 22, compiles=False) as gpu:
        yield gpu


@pytest.fixture
def device(gpu):
    return open_device(gpu.vendor)
