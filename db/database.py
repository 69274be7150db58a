"""Transactions, and bringing a database to the current schema."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from . import revision, sqlite_file
from .files import replacing
from .location import Location

MIGRATIONS = Path(__file__).with_name("migrations")

_MIGRATION_LOCK = int.from_bytes(b"tilefit")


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
        with location.reporting("open"):
            self._reader = sa.create_engine(url, creator=lambda: location.connect(write=False), poolclass=sa.NullPool)
            self._writer = sa.create_engine(url, creator=lambda: location.connect(write=True), poolclass=sa.NullPool)

    @contextlib.contextmanager
    def transaction(self, *, write: bool, brief: bool = False) -> Iterator[sa.Connection]:
        """Commits all or nothing. A reader sees one moment's state throughout."""
        if write and self._read_only:
            raise self.location.error("write to", "it was opened read-only")
        engine = self._writer if write else self._reader
        with self.location.reporting("write to" if write else "read"), engine.begin() as connection:
            self.location.begin(connection.connection.driver_connection, write=write, brief=brief)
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
            with self.location.reporting("create"):
                sqlite_file.use_wal(path)
        backup = None
        with self.transaction(write=True) as connection:
            if path is None:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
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
        with (
            Location(str(target), target).reporting("write"),
            replacing(target) as partial,
            contextlib.closing(self.location.connect(write=False)) as connection,
            contextlib.closing(sqlite3.connect(partial)) as copy,
        ):
            connection.backup(copy)
            # Races take a kilobyte each, and waste less of a big page.
            copy.executescript("PRAGMA journal_mode = DELETE; PRAGMA page_size = 16384; VACUUM")

    def _revision(self, connection: sa.Connection) -> str | None:
        return revision.revision_of(connection.connection.driver_connection, self.location)
