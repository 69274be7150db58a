import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from results import FACTS, H100, RUN, TRIALS, benchmark, contents, filled, problem, race

from tilefit.db import database as databases
from tilefit.db import models, revision
from tilefit.db.errors import DatabaseError
from tilefit.db.location import locate
from tilefit.db.lookup import Catalog
from tilefit.db.queue import Queue
from tilefit.db.store import Store

NEXT_REVISION = """
import os, signal
import sqlalchemy as sa
from alembic import op

revision, down_revision = "next", {head!r}

def upgrade():
    op.create_table("added", sa.Column("id", sa.Integer))
    op.execute("UPDATE races SET triton = 'migrated'")
    {last_step}
"""


@pytest.fixture
def next_release(tmp_path, monkeypatch):
    """Installs one more migration, which ends with the given statement."""

    def install(last_step):
        folder = shutil.copytree(databases.MIGRATIONS, tmp_path / "migrations")
        (folder / "versions/next.py").write_text(NEXT_REVISION.format(head=revision.REVISIONS[-1], last_step=last_step))
        monkeypatch.setattr(databases, "MIGRATIONS", folder)
        monkeypatch.setattr(revision, "REVISIONS", (*revision.REVISIONS, "next"))
        return folder

    return install


def table_names(where):
    with databases.Database(locate(where)).transaction(write=False) as connection:
        return sa.inspect(connection).get_table_names()


def test_migrations_give_the_models(where):
    with Store(where).database.transaction(write=False) as connection:
        assert compare_metadata(MigrationContext.configure(connection), models.metadata) == []
    scripts = ScriptDirectory(str(databases.MIGRATIONS)).walk_revisions()
    assert tuple(script.revision for script in scripts)[::-1] == revision.REVISIONS


@pytest.mark.parametrize("released", revision.REVISIONS)
def test_a_saved_database_of_each_schema_opens_whole(released, database):
    shutil.copy(Path(__file__).parent / f"saved/{released}.sqlite", database)
    store = Store(database)
    devices, runs, races, searches, benchmarks = contents(database)
    assert (devices, runs, races, benchmarks) == ([H100], [RUN], [race(id="race")], [benchmark(id="benchmark")])
    assert [search.trials for search in searches] == [TRIALS]
    assert [entry.calls for entry in Queue(store).entries(H100)] == [7]
    assert next(Catalog(strict=True).matches(FACTS, problem(), H100)).race == races[0]


def test_a_newer_schema_is_refused(where):
    with filled(where, race()).database.transaction(write=True) as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    for read_only in (False, True):
        with pytest.raises(DatabaseError, match=r"'9999'.*upgrade tilefit"):
            Store(where, read_only=read_only)


def test_another_programs_file_is_left_alone(database):
    sqlite3.connect(database).execute("CREATE TABLE notes (text)").connection.close()
    before = database.read_bytes()
    with pytest.raises(DatabaseError, match="not a tilefit database"):
        Store(database)
    assert database.read_bytes() == before


def test_an_older_schema_migrates_after_a_backup(where, next_release, monkeypatch):
    filled(where, race())
    before = contents(where)
    next_release("pass")
    with pytest.raises(DatabaseError, match="tilefit db upgrade"):
        Catalog(where, strict=True)

    done = databases.Database(locate(where)).upgrade()
    assert done.after == "next"
    assert [each.triton for each in Store(where).races()] == ["migrated"]
    if locate(where).path:
        monkeypatch.setattr(revision, "REVISIONS", revision.REVISIONS[:-1])
        assert contents(done.backup) == before


@pytest.mark.parametrize("last_step", ["op.execute('SELECT nonsense')", "os.kill(os.getpid(), signal.SIGKILL)"])
def test_a_failed_or_killed_migration_changes_nothing(where, next_release, monkeypatch, last_step):
    filled(where, race())
    before = contents(where), table_names(where)
    code = (
        "import sys; from tilefit.db import database, revision, store; revision.REVISIONS += ('next',); "
        "database.MIGRATIONS = sys.argv[1]; store.Store(sys.argv[2])"
    )
    done = subprocess.run([sys.executable, "-c", code, next_release(last_step), where], capture_output=True, text=True)
    assert done.returncode == -9 or "nonsense" in done.stderr
    monkeypatch.setattr(revision, "REVISIONS", revision.REVISIONS[:-1])
    assert (contents(where), table_names(where)) == before
