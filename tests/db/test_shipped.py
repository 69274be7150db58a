"""The shipped database belongs to the current kernels, and covers what it promises."""

import runpy
from pathlib import Path

import pytest
from reported import benched, model_benched, run

from tilefit.db.location import SHIPPED
from tilefit.db.records import canonical
from tilefit.db.store import Store
from tilefit.tuner.run.session import race_key

SHIP = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "ship.py"))


@pytest.fixture(scope="module")
def races():
    return Store(SHIPPED, read_only=True).races()


def test_it_is_small():
    assert SHIPPED.stat().st_size < 5_000_000


def test_every_row_is_valid_for_the_current_kernels(races):
    assert races
    assert [race for race in races if not SHIP["is_current"](race)] == []


def test_publishing_carries_each_models_latest_benchmark(tmp_path, monkeypatch):
    working, shipped = tmp_path / "working.sqlite", tmp_path / "shipped.sqlite"
    monkeypatch.setitem(SHIP["publish"].__globals__, "SHIPPED", shipped)
    old, new = run("old", "bench"), run("new", "bench", day=1)
    kept = [
        *model_benched(old, "other", "decode", 1, 9.0, stock=10.0),
        *model_benched(new, "m", "decode", 1, 8.0, stock=9.0),
    ]
    dropped = [*model_benched(old, "m", "decode", 1, 7.0, stock=9.0), *benched(new, 16, 1.0, kernel="removed")]
    Store(working).add([old, new, *kept, *dropped])
    for sources in ([working], []):
        SHIP["publish"](sources)
        assert {each.id for each in Store(shipped, read_only=True).benchmarks()} == {each.id for each in kept}


@pytest.mark.parametrize("device", ["h100-80gb-hbm3", "h200"])
def test_it_covers_the_models_and_the_usual_shapes(races, device):
    stored = {(race.kernel, canonical(race.problem)) for race in races if race.device.name == device}
    assert {race_key(job) for job in SHIP["wanted"]() if job.kernel.examples} <= stored
