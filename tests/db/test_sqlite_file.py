"""SQLite files in shared and read-only folders, and on full disks."""

import contextlib
import os
import resource
import sqlite3
import tempfile
from pathlib import Path

import pytest
from results import H100, filled, race, with_trials

from tilefit.cli import main
from tilefit.db.demand import Item, report
from tilefit.db.errors import DatabaseError
from tilefit.db.lookup import Catalog
from tilefit.db.records import Trial
from tilefit.db.store import Store

OWNER, GUEST = 61001, 61002


@contextlib.contextmanager
def acting_as(user):
    os.setegid(user)
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(0)


@contextlib.contextmanager
def full_disk():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (64, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def store():
    """OWNER's, in a folder that others can reach."""
    if os.geteuid() != 0:
        pytest.skip("only root can act as other users")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        store = filled(Path(folder, "shared.sqlite"), race(1))
        for path in (folder, store.location.path):
            os.chown(path, OWNER, OWNER)
        yield store


@pytest.mark.parametrize("mode", [0o1777, 0o755])
def test_another_user_leaves_nothing_that_locks_the_owner_out(store, mode):
    path = store.location.path
    path.parent.chmod(mode)
    with acting_as(GUEST):
        assert Catalog(path, strict=True).devices() == [H100]
        with pytest.raises(DatabaseError, match="read-only for this user"):
            report(store.location, {Item(H100, "product", "{}"): 1})
    assert list(path.parent.iterdir()) == [path]
    with acting_as(OWNER):
        store.add([race(2)])
        assert len(store.races()) == 2


def test_a_log_that_another_user_left_is_named(store):
    Path(f"{store.location}-shm").touch(0o644)
    os.chown(f"{store.location}-shm", GUEST, GUEST)
    Path(f"{store.location}-shm").write_bytes(b"\0")
    with acting_as(OWNER), pytest.raises(DatabaseError, match="sqlite-shm is read-only for this user"):
        store.add([race(2)])


def test_a_reader_in_a_read_only_folder_sees_one_state_while_the_owner_writes(store):
    store.location.path.parent.chmod(0o755)
    with acting_as(GUEST):
        reader = store.location.connect(write=False)
    with contextlib.closing(reader):
        # More than the log holds before SQLite would move it into the file.
        store.add(with_trials(race(2), [Trial(0, {}, "crash", None, "x" * 5_000_000)]))
        assert reader.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert reader.execute("SELECT count(*) FROM races").fetchall() == [(1,)]
    with acting_as(GUEST):
        assert len(store.races()) == 2
    store.add([race(3)])
    assert list(store.location.path.parent.iterdir()) == [store.location.path]


@pytest.mark.parametrize("is_in_log", [False, True])
def test_a_database_on_a_full_disk_is_read_whole(database, is_in_log):
    store = filled(database, race(1))
    with contextlib.closing(sqlite3.connect(f"file:{database}?mode=ro", uri=True)) as last_to_close:
        if is_in_log:
            last_to_close.execute("PRAGMA schema_version")
        store.add([race(2)])
    with full_disk():
        assert len(Store(database, read_only=True).races()) == 2
        assert Catalog().devices() == [H100]
        with pytest.raises(DatabaseError, match="disk may be full"):
            store.add([race(3)])
    store.add([race(3)])
    assert len(store.races()) == 3


@pytest.mark.parametrize("line", ["report --out a.csv", "db export a.jsonl", "db export a.sqlite"])
def test_a_full_disk_leaves_the_old_file_whole(database, tmp_path, monkeypatch, capsys, line):
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    filled(database, race())
    with pytest.raises(SystemExit, match="0"):
        main(line.split())
    (target,) = Path().iterdir()
    before = target.read_bytes()
    with full_disk(), pytest.raises(SystemExit, match="1"):
        main(line.split())
    assert (list(Path().iterdir()), target.read_bytes()) == ([target], before)
    assert capsys.readouterr().err.startswith("error: ")
