import sys

import pytest

from tilefit.kernels.core.registry import KERNELS, OPERATORS


@pytest.fixture(autouse=True)
def forget_registrations(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    before = set(KERNELS)
    yield
    for name in KERNELS.keys() - before:
        del KERNELS[name], OPERATORS[name]
