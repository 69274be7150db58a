"""The shipped database belongs to the current kernels, and covers what it promises."""

import runpy
from pathlib import Path

import pytest

from tilefit.db.location import SHIPPED
from tilefit.db.records import canonical
from tilefit.db.store import Store
from tilefit.tuner.run.session import race_key

SHIP = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "ship.py"))


@pytest.fixture(scope="module")
def races():
    with Store(SHIPPED, read_only=True) as store:
        return store.races()


def test_it_is_small():
    assert SHIPPED.stat().st_size < 5_000_000


def test_every_row_is_valid_for_the_current_kernels(races):
    assert races
    assert [race for race in races if not SHIP["is_current"](race)] == []


@pytest.mark.parametrize("device", ["h100-80gb-hbm3", "h200"])
def test_it_covers_the_models_and_the_usual_shapes(races, device):
    stored = {(race.kernel, canonical(race.problem)) for race in races if race.device.name == device}
    assert {race_key(job) for job in SHIP["wanted"]() if job.kernel.examples} <= stored
