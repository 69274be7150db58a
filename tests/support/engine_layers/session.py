"""The engine that tests/engines/run has chosen for this process."""

import importlib
import os

import pytest


def chosen_engine(*wanted):
    """Its module of layers. Any other run skips the caller: loading a plugin changes a process for good."""
    name = os.environ.get("TILEFIT_TEST_ENGINE")
    if name not in wanted:
        pytest.skip("runs inside an engine: make test-engines", allow_module_level=True)
    return importlib.import_module(f"engine_layers.in_{name}")
