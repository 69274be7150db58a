"""Transactions, and bringing a database to today's schema."""

import contextlib
import os
import sqlite3
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from . import revision
from .location import Location

MIGRATIONS = Path(__file__).with_name("migrations")

_MIGRATION_LOCK = int.from_bytes(b"tilefit")
_WAL_ATTEMPTS = 200


class Upgrade(NamedTuple):
    before: str | None
    after: str
    backup: Path | None = None


class Database:
    """Every transaction has its own connection, so an outage ends when the server is back, and threads may share it."""

    def __init__(self, location: Location, *, read_only: bool = False) -> None:
        self.location = location
        self._read_only = read_only
        url = "postgresql+psycopg://" if location.path is None else "sqlite://"
        with location.reporting("open"), location.needing_driver():
            self._reader = sa.create_engine(url, creator=lambda: location.connect(write=False), poolclass=sa.NullPool)
            self._writer = sa.create_engine(url, creator=lambda: location.connect(write=True), poolclass=sa.NullPool)

    @contextlib.contextmanager
    def transaction(self, *, write: bool) -> Iterator[sa.Connection]:
        """Commits all or nothing. A reader sees one moment's state throughout."""
        if write and self._read_only:
            raise self.location.error("write to", "it was opened read-only")
        engine = self._writer if write else self._reader
        with self.location.reporting("write to" if write else "read"), engine.begin() as connection:
            if self.location.path is not None:
                # Left to itself the driver begins only before DML, and a failed migration would keep its tables.
                connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
            elif not write:
                connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            yield connection

    def insert(self, table: sa.Table) -> Any:
        """An INSERT that takes an ON CONFLICT clause."""
        return postgresql.insert(table) if self.location.path is None else sqlite.insert(table)

    def has_tables(self) -> bool:
        if self.location.is_missing:
            return False
        with self.transaction(write=False) as connection:
            return revision.has_tables(connection.connection.driver_connection, self.location)

    def upgrade(self) -> Upgrade:
        """Creates or migrates the database. An SQLite file with an older schema is backed up first."""
        path, head = self.location.path, revision.REVISIONS[-1]
        with self.location.reporting("create"):
            if path is not None and not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                sqlite3.connect(path).close()
        with self.transaction(write=False) as connection:
            before = self._revision(connection)
        if before == head:
            return Upgrade(before, head)

        from alembic import command, config

        if before is None and path is not None:
            self._use_wal()
        backup = None
        with self.transaction(write=True) as connection:
            if path is None:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
                # Taking a table's lock also makes this session notice what another has created meanwhile.
                connection.exec_driver_sql("SELECT FROM pg_catalog.pg_class LIMIT 0")
            before = self._revision(connection)
            if before not in (None, head) and path is not None:
                backup = path.with_name(f"{path.name}.{before}.backup")
                self.copy_to(backup)
            settings = config.Config(attributes={"connection": connection})
            settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
            command.upgrade(settings, head)
        return Upgrade(before, head, backup)

    def copy_to(self, target: Path) -> None:
        """Writes an SQLite database, log included, as one compact file that is readable in a read-only folder."""
        if _has_log(target):
            raise ValueError(f"{target} is a working database, whose results would be lost; write to another file")
        with (
            self.location.reporting("copy"),
            replacing(target) as partial,
            contextlib.closing(self.location.connect(write=False)) as connection,
        ):
            connection.execute("PRAGMA page_size = 16384")  # Races take a kilobyte each, and waste less of a big page.
            connection.execute("VACUUM INTO ?", (str(partial),))

    def _revision(self, connection: sa.Connection) -> str | None:
        return revision.revision_of(connection.connection.driver_connection, self.location)

    def _use_wal(self) -> None:
        """With a write-ahead log, launches never wait for a tuner."""
        with self.location.reporting("create"), contextlib.closing(self.location.connect(write=True)) as connection:
            for attempts_left in reversed(range(_WAL_ATTEMPTS)):
                try:
                    connection.execute("PRAGMA journal_mode = WAL").fetchall()
                    return
                except sqlite3.OperationalError as error:
                    # This statement alone does not wait for others who are creating the same file.
                    if error.sqlite_errorname != "SQLITE_BUSY" or not attempts_left:
                        raise
                    time.sleep(0.05)


def _has_log(path: Path) -> bool:
    """By the header's write version, which is 2 in the databases that we create and 1 in their copies."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(19)[18:] == b"\2"


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `target` only if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".tilefit-") as folder:
        partial = Path(folder, target.name)
        yield partial
        os.replace(partial, target)
