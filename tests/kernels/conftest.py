import pytest

from tilefit.kernels.core.device import identify


@pytest.fixture
def hopper(device):
    if identify(device).arch != 90:
        pytest.skip("needs Hopper")
    return identify(device)
