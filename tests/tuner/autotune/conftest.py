import pytest

from tilefit.db.store import Store
from tilefit.kernels.core.operator import forget
from tilefit.tuner import patch_triton
from tilefit.tuner.autotune import first_call, workers


@pytest.fixture(scope="module", autouse=True)
def _workers_end():
    yield
    workers.close_workers()


@pytest.fixture
def restart(monkeypatch):
    """Forgets what this process has read and said, and goes on in one mode or the other."""
    monkeypatch.setenv("TILEFIT_AUTOTUNE", "0")
    monkeypatch.setenv("TILEFIT_SHIPPED", "0")

    def again(*, tune):
        forget()
        first_call._first_reading.cache_clear()
        first_call._left_to_triton.clear()
        patch_triton(tune=tune)

    again(tune=True)
    return again


@pytest.fixture
def searches(database):
    """The trials of each stored race, oldest first."""

    def read():
        store = Store(database)
        return [store.searches(race_id=race.id)[0].trials for race in store.races()]

    return read
