"""Tests run kernels on the GPU if there is one, else in Triton's interpreter, and never touch the user's database."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
ON_GPU = os.environ.get("TRITON_INTERPRET") != "1"
SUPPORT = str(Path(__file__).parent / "support")

# Child processes must find the support modules, and must not mistake the checkout's folders for packages.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), SUPPORT]))
os.environ["PYTHONSAFEPATH"] = "1"
torch.set_num_threads(1)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a GPU")


def pytest_runtest_teardown(item):
    if item.get_closest_marker("gpu") and torch.cuda.is_initialized():
        torch.cuda.empty_cache()  # Some take gigabytes, and other test processes share the card.


@pytest.fixture
def device():
    return torch.device("cuda", 0) if ON_GPU else torch.device("cpu")


@pytest.fixture(autouse=True)
def database(tmp_path, monkeypatch):
    """The path of this test's own database, which does not exist yet."""
    path = tmp_path / "tilefit.sqlite"
    monkeypatch.setenv("TILEFIT_DB", str(path))
    if operator := sys.modules.get("tilefit.kernels.core.operator"):
        operator.forget()
    return path


@pytest.fixture
def triton_release(monkeypatch):
    """Makes the lookup take the installed Triton for another release."""
    from tilefit.kernels.core.proof import warn_of_lock
    from tilefit.kernels.core.registry import KERNELS

    def pretend(version):
        warn_of_lock.cache_clear()
        for kernel in KERNELS.values():
            monkeypatch.setitem(vars(kernel), "facts", dataclasses.replace(kernel.facts, triton=version))

    return pretend


@pytest.fixture
def python():
    """Runs Python in a new process and returns its output. Keywords set environment variables; None removes one."""

    def run(*arguments, **variables):
        environment = {name: value for name, value in (os.environ | variables).items() if value is not None}
        done = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
