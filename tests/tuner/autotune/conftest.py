import dataclasses

import pytest
import triton
from autotuned import FOUR, config, tuned_add

from tilefit.db.records import Cost, Finalist, Race, Run
from tilefit.db.store import Store
from tilefit.kernels.core.device import default_torch_device, identify
from tilefit.kernels.core.operator import forget
from tilefit.tuner import patch_triton
from tilefit.tuner.autotune import first_call, key, workers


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


@pytest.fixture
def store(database, restart):
    def add_race(n, *blocks, **changes):
        device = identify(default_torch_device()).id
        run = Run(kind="tune", device=device, versions={})
        source = key.source_fingerprint(tuned_add(FOUR))
        race = Race(
            run_id=run.id,
            kernel="autotuned.add_kernel",
            problem={"n": n, "dtypes": "fp32/fp32"},
            device=device,
            triton=triton.__version__,
            finalists=tuple(Finalist(key.stored(config(block)), 5.0, 0.0, source) for block in blocks),
            heuristic_us=None,
            cost=Cost(0),
            offered=tuple(key.digest(key.stored(each)) for each in FOUR),
        )
        Store(database).add([run, dataclasses.replace(race, **changes)])
        restart(tune=False)

    return add_race
