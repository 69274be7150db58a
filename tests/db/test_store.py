import json
import math
import subprocess
import sys
from datetime import timedelta

import pytest
import sqlalchemy as sa
from results import FACTS, H100, RUN, TRIALS, benchmark, contents, filled, problem, race, with_trials

from tilefit.db import models, records
from tilefit.db.distill import distill
from tilefit.db.errors import DatabaseError
from tilefit.db.lookup import Catalog
from tilefit.db.records import SearchLog, Trial, now
from tilefit.db.store import Store


def test_records_come_back_as_they_went_in(where):
    won, timed = race(), benchmark(config={"variant": "portable"})
    store = filled(where, won)
    store.add([SearchLog(run_id=RUN.id, kernel="other", problem=problem(8), trials=TRIALS[1:]), timed])

    reader = Store(where, read_only=True)
    assert (reader.devices(), reader.runs(), reader.races(), reader.benchmarks()) == ([H100], [RUN], [won], [timed])
    assert [search.trials for search in reader.searches(race_id=won.id)] == [TRIALS]
    assert [(search.problem, search.trials) for search in reader.searches(kernel="other")] == [(problem(8), TRIALS[1:])]
    assert reader.races(kernel="other") == reader.benchmarks(run_id="other") == []


def test_writing_again_changes_nothing(where):
    won = race()
    filled(where, won)
    before = contents(where)
    filled(where, won)
    assert contents(where) == before


@pytest.mark.parametrize("hours", [0.1, 14, 90_000])
def test_a_race_dated_in_the_future_yields_to_a_new_winner(where, tmp_path, monkeypatch, hours):
    filled(where, race(), race(created=now() + timedelta(hours=hours)))
    filled(where, race(id="new", created=now()))
    for later in (now(), now() + timedelta(days=7)):
        monkeypatch.setattr(records, "now", lambda later=later: later)
        assert next(Catalog(where, strict=True).matches(FACTS, problem(), H100)).race.id == "new"
    assert [each.id for each in distill([where], tmp_path / "winners.sqlite")] == ["new"]


def test_a_reason_may_hold_any_bytes(where):
    store = filled(where)
    store.add(with_trials(race(), [Trial(0, {}, "crash", None, "a\0b\udcff")] * 2))
    assert [trial.reason for trial in store.searches()[0].trials] == ["ab?", "ab?"]


def test_a_refused_write_keeps_nothing(where):
    store = filled(where)
    with pytest.raises(ValueError, match="finite"):
        store.add(with_trials(race(), [Trial(0, {}, "ok", math.nan)]))
    with pytest.raises(DatabaseError, match=r"(?i)foreign key"):
        store.add([race(), benchmark(run_id="unknown")])
    assert store.races() == []


def test_malformed_rows_are_passed_over(where):
    good, bad = race(1), race(2)
    store = filled(where, good, bad)
    with store.database.transaction(write=True) as connection:
        connection.execute(sa.update(models.races).where(models.races.c.id == bad.id).values(evidence="[]"))
    with pytest.warns(UserWarning, match="1 malformed"):
        assert store.races() == [good]


def test_reading_creates_nothing(database, monkeypatch, tmp_path):
    with pytest.raises(FileNotFoundError, match="no database"):
        Store(read_only=True)
    monkeypatch.delenv("TILEFIT_DB")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    store = Store(read_only=True)
    assert store.races() == []
    with pytest.raises(DatabaseError, match="read-only"):
        store.add([RUN])
    assert list(tmp_path.iterdir()) == []


CROWD = """
import json, os, sys, time, traceback
import alembic.command
from results import FACTS, H100, filled, problem, race, with_trials
from tilefit.db.lookup import Catalog

where, each = sys.argv[1], 8

def winners():
    catalog = Catalog(where, strict=True)
    found = (next(catalog.matches(FACTS, problem(m), H100), None) for m in range(1, 8 * each + 1))
    return {match.race.id for match in found if match and match.source == "user"}

def write(number):
    store = filled(where)
    for m in range(number * each + 1, (number + 1) * each + 1):
        store.add(with_trials(race(m)))

def read(number):
    seen, deadline = set(), time.monotonic() + 200
    while len(seen) < 8 * each:
        now = winners()
        assert seen <= now and time.monotonic() < deadline
        seen = now
        time.sleep(0.05)

children = []
for number in range(8):
    for work in (write, read):
        if child := os.fork():
            children.append(child)
            continue
        try:
            work(number)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
print(json.dumps([os.waitpid(child, 0)[1] for child in children]))
"""


def test_eight_writers_and_eight_readers_at_once(where):
    """The database does not exist yet, so they also race to create it."""
    done = subprocess.run([sys.executable, "-c", CROWD, where], capture_output=True, text=True)
    assert done.stderr == ""
    assert json.loads(done.stdout) == [0] * 16
    store = Store(where, read_only=True)
    assert sorted(each.problem["m"] for each in store.races()) == list(range(1, 65))
    assert [search.trials for search in store.searches()] == [TRIALS] * 64
