"""The shipped database belongs to the current kernels, and covers what it promises."""

import runpy
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from reported import benched, model_benched, run

from tilefit.db.location import SHIPPED
from tilefit.db.records import canonical
from tilefit.db.store import Store
from tilefit.kernels.core.registry import KERNELS
from tilefit.tuner.run.session import race_key

ROOT = Path(__file__).parents[2]
SHIP = runpy.run_path(str(ROOT / "scripts" / "ship.py"))


@pytest.fixture(scope="module")
def races():
    return Store(SHIPPED, read_only=True).races()


def test_it_is_small():
    assert SHIPPED.stat().st_size < 8_000_000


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


@pytest.mark.slow
def test_only_races_whose_binaries_are_unchanged_are_carried_over_an_edit(races, python, tmp_path):
    for name in "cli", "dashboards", "db", "kernels", "scripts", "tuner":
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("shipped.sqlite*", "__pycache__"))
    shutil.copy(ROOT / "Makefile", tmp_path)
    subprocess.run(["make", "--silent", "-C", tmp_path, "build/tree"], check=True)
    edits = {"kv_cache": ("kv_cache", "to_head", "offset"), "norm_rope": ("rope", "+ eps)", "+ 2 * eps)")}
    before = {}
    for kernel, (module, old, new) in edits.items():
        path = tmp_path / f"kernels/movement/{module}.py"
        path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")
        race = next(race for race in races if race.kernel == kernel)
        winner = race.finalists[0]._replace(fingerprint=KERNELS[kernel].variant("tiled").fingerprint)
        before[kernel] = replace(race, finalists=(winner,))
    chosen = Store(tmp_path / "chosen.sqlite")
    chosen.add([*Store(SHIPPED, read_only=True).runs(), *before.values()])
    chosen.database.copy_to(tmp_path / "db/shipped.sqlite")

    said = python(
        tmp_path / "scripts/carry_over.py", ROOT, PYTHONPATH=str(tmp_path / "build/tree"), TRITON_INTERPRET=None
    )
    after = {race.kernel: race for race in Store(tmp_path / "db/shipped.sqlite").races()}
    assert "1 of 2 stale finalists are unchanged" in said and after["norm_rope"] == before["norm_rope"]
    (old,), (new,) = before["kv_cache"].finalists, after["kv_cache"].finalists
    assert old[:3] == new[:3] and old.fingerprint != new.fingerprint and before["kv_cache"].id != after["kv_cache"].id
