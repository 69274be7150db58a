import pytest
import torch
from engine_layers.session import chosen_engine

from tilefit.engines import FAMILIES


@pytest.fixture(scope="session")
def serving():
    """The engine has loaded its plugins, with every family enabled, and set up one rank."""
    engine = chosen_engine("sglang", "vllm")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEFIT_ENABLE", ",".join(FAMILIES))
        engine.load_plugins()
        with engine.started():
            yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
