"""Operators keep answering whatever state the database is in."""

import contextlib
import dataclasses
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import postgres
import pytest
import torch
from forks import in_forked_child
from results import RUN, filled, race
from served import double

from tilefit.db import serving_snapshot
from tilefit.db.demand import Item
from tilefit.db.distill import distill
from tilefit.db.errors import DatabaseError
from tilefit.db.location import Location
from tilefit.db.queue import Queue
from tilefit.db.records import Finalist
from tilefit.db.store import Store
from tilefit.kernels import reload
from tilefit.kernels.core import operator
from tilefit.kernels.core.device import identify
from tilefit.kernels.core.registry import KERNELS
from tilefit.kernels.traffic import background, reporter, start_if_asked
from tilefit.kernels.traffic.refresher import Refresher


@pytest.fixture
def winner(device):
    kernel = KERNELS["double"]
    config = kernel.space(kernel.problem(m=1, k=8), identify(device))[-1]
    finalists = (Finalist(config, 1.0, 0.0, kernel.variants[0].fingerprint),)
    return race(kernel="double", problem={"m": 1, "k": 8}, device=identify(device).id, finalists=finalists)


@pytest.fixture
def launch(device, monkeypatch):
    """Calls the operator, checks its answer, and says where its config came from."""
    sources = []
    monkeypatch.setattr(operator, "observers", [lambda launched: sources.append(launched[0].source)])

    def run(m=1):
        x = torch.randn(m, 8, device=device)
        assert torch.equal(double(x), x + x)
        return sources[-1]

    return run


@contextlib.contextmanager
def locked(path):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")
        connection.execute("BEGIN EXCLUSIVE")
        yield


@contextlib.contextmanager
def truncated(path):
    whole = Path(path).read_bytes()
    Path(path).write_bytes(whole[: len(whole) // 3])
    yield
    Path(path).write_bytes(whole)


OUTAGES = [
    pytest.param(locked, "is locked", id="locked"),
    pytest.param(truncated, "malformed", id="truncated"),
    pytest.param(lambda url: postgres.server().stopped(), "connection", id="stopped", marks=pytest.mark.server),
    pytest.param(lambda url: postgres.server().frozen(), "did not answer", id="frozen", marks=pytest.mark.server),
]


@pytest.mark.parametrize(("outage", "cause"), OUTAGES)
def test_an_outage_costs_one_wait_and_one_warning(request, database, monkeypatch, winner, launch, outage, cause):
    where = postgres.server().new_database() if request.node.get_closest_marker("server") else str(database)
    monkeypatch.setenv("TILEFIT_DB", where)
    filled(where, winner)
    connect, callers = Location.connect, []

    def counted(location, write):
        callers.append(threading.current_thread())
        return connect(location, write=write)

    monkeypatch.setattr(Location, "connect", counted)
    with outage(where), pytest.warns(UserWarning, match="tilefit") as caught:
        assert [launch(m) for m in (1, 2, 1)] == ["heuristic"] * 3
        assert len(callers) == 1 and callers[0] is not threading.current_thread()
    (message,) = (str(each.message) for each in caught if "tilefit:" in str(each.message))
    assert cause in message or "did not answer" in message
    assert postgres.PASSWORD not in message

    callers[0].join()
    monkeypatch.setattr(serving_snapshot, "TIMEOUT_S", 60)  # A busy machine must not pass for another outage.
    reload()
    assert launch() == "user"
    with outage(where):
        assert launch(2) == "nearest"
    assert len(callers) == 2


AS_ANOTHER_USER = """
import json, os, sys
from forks import in_forked_child
from results import RUN, race
from tilefit.db.fallback import FallbackStore
from tilefit.db.lookup import Catalog
from tilefit.db.store import Store

Store(sys.argv[1]).add([RUN, race()])  # Loads all that is needed, since the other user may not read the checkout.
if os.geteuid() == 0:  # Root may write anywhere, and would prove nothing.
    from tilefit.db import database
    import shutil
    database.MIGRATIONS = shutil.copytree(database.MIGRATIONS, sys.argv[1] + "-migrations")
    os.setuid(65534)
found = [len(Catalog(path, strict=True).devices()) for path in sys.argv[2:]]
store = FallbackStore(sys.argv[2])
store.add([RUN, race()])
print(json.dumps([found, store.advice]))
"""


def test_a_read_only_folder_can_be_served_from_but_not_tuned_into(winner, python):
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        top, folder = Path(name), Path(name, "image")
        top.chmod(0o777)
        live = filled(top / "live.sqlite", winner).location.path
        distill([live], folder / "exported.sqlite")
        paths = [shutil.copy(live, folder / "copied.sqlite"), folder / "exported.sqlite"]
        for path in paths:
            path.chmod(0o444)
        folder.chmod(0o555)
        output = python("-c", AS_ANOTHER_USER, top / "first.sqlite", *paths, XDG_DATA_HOME=str(top / "data"))
        found, advice = json.loads(output)
        assert found == [1, 1]
        assert f"tilefit db merge {top}/data" in advice
        assert sorted(folder.iterdir()) == paths


@pytest.mark.server
def test_a_tuner_that_cannot_write_says_how_to_merge(database):
    server = postgres.server()
    url = server.new_database()
    command = [sys.executable, "-m", "tilefit.cli", "tune", "double", "m=1", "k=8", "--import", "served", "--db", url]
    with server.stopped():
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and postgres.PASSWORD not in done.stdout + done.stderr
    advice = next(line for line in done.stderr.splitlines() if "tilefit db merge" in line)
    environment = os.environ | {"PGPASSWORD": postgres.PASSWORD}
    subprocess.run([sys.executable, "-m", "tilefit.cli", *advice.split()[1:]], env=environment, check=True)
    assert [each.problem for each in Store(url).races()] == [{"m": 1, "k": 8}]


def test_misses_wait_in_bounded_memory_for_the_database(database, device, launch, monkeypatch):
    monkeypatch.setattr(reporter, "MAX_PENDING", 2)
    task = reporter.Reporter(interval=3600)
    operator.observers.append(task)
    with pytest.warns(UserWarning, match="does not exist"):
        for m in (1, 2, 3, 2):
            launch(m)
    with pytest.raises(DatabaseError, match="not been made"):
        task.step()
    assert not database.exists()

    queue, here = Queue(Store()), identify(device).id
    task.step()
    launch(2)
    task.stop()
    postgres.eventually(lambda: not task._pending)
    expected = [(Item(here, "double", '{"k":8,"m":2}'), 3), (Item(here, "double", '{"k":8,"m":1}'), 1)]
    assert [(entry.item, entry.calls) for entry in queue.entries(here)] == expected


def test_a_forked_child_reports_its_own_last_counts(device):
    kernel, queue, task = KERNELS["double"], Queue(Store()), reporter.Reporter(interval=3600)
    miss = [operator.Launched(kernel, kernel.problem(m=1, k=8), "heuristic", device, "double")]
    here = identify(device).id
    task(miss)
    in_forked_child(lambda: [task(miss) for _ in range(5)])
    assert [entry.calls for entry in queue.entries(here)] == [5]
    task.stop()


def test_a_refresh_notices_an_export_that_replaces_one_of_as_many_races(database, tmp_path, winner, launch):
    refresher, other = Refresher(3600), dataclasses.replace(winner, id="other", problem={"m": 2, "k": 8})
    for number, (races, source) in enumerate([([winner], "user"), ([other], "nearest"), ([], "heuristic")]):
        distill([filled(tmp_path / f"{number}.sqlite", *races).location], tmp_path / f"export{number}.sqlite")
        (tmp_path / f"export{number}.sqlite").replace(database)
        refresher.step()
        assert launch() == source


def test_a_refresh_prepares_before_it_switches_and_a_failed_one_changes_nothing(database, winner, launch, monkeypatch):
    store, refresher = Store(), Refresher(3600)
    assert launch() == "heuristic"
    store.add([RUN, winner])
    refresher.step()
    monkeypatch.delattr(operator.Operator, "_prepare")
    assert launch() == "user"
    refresher.step()
    with truncated(database), pytest.raises(DatabaseError):
        refresher.step()
    assert launch() == "user"


@pytest.mark.parametrize(
    ("text", "intervals"), [("1", [1]), ("0.5s", [0.5]), ("1h30m", [5400]), ("0", []), ("Off", [])]
)
def test_the_refresh_interval_is_typed_like_any_duration(monkeypatch, text, intervals):
    monkeypatch.setenv("TILEFIT_REFRESH", text)
    monkeypatch.setattr(background, "observers", [])
    start_if_asked()
    assert [task._interval for task in background.observers] == intervals


@pytest.mark.parametrize("name", ["TILEFIT_REPORT", "TILEFIT_REFRESH"])
def test_a_mistyped_setting_is_named(monkeypatch, name):
    monkeypatch.setenv(name, "often")
    before = list(operator.observers)
    with pytest.warns(UserWarning, match=f"{name} must be"):
        start_if_asked()
    assert operator.observers == before
