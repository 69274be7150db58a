"""Where a database is, and how to connect to it without SQLAlchemy, whose import would hold up a first launch."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import platformdirs

from . import sqlite_file
from .errors import DatabaseError, SetupError
from .settings import LOCK_WAIT_S, switch

SHIPPED = Path(__file__).with_name("shipped.sqlite")

_STUCK_AFTER_S = 10
_SCHEME = re.compile(r"(\w+)(?:\+\w+)?://")
_NEVER_A_PATH = re.compile(r"://|\b(password|pwd)\s*=", re.IGNORECASE)
_PLAINLY_A_PATH = re.compile(r"/(?!/)|\.\.?/|~")
_LIKE_AN_ADDRESS = re.compile(
    r"""
    ^(postgres\w*|psql|pg|sqlite3?|mysql|jdbc|file)(\+\w+)?([:;]|//)  # A scheme with a slip after it.
    | ^(host|server|dbname|database|data\ source|user|service)\s*=    # A connection string.
    | :.*@                                                            # A user and a password.
    | [:@=;][^/.]*(/[^/.]*)?$ | @[^/]*/[^/.]*$                        # A port or a host, and no file's suffix.
    """,
    re.IGNORECASE | re.VERBOSE,
)


@dataclass(frozen=True)
class Location:
    """An SQLite file or a PostgreSQL database. Printing it never shows a password."""

    name: str
    path: Path | None = None
    secrets: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    is_default: bool = field(default=False, compare=False)

    def __str__(self) -> str:
        return self.name

    @property
    def is_missing(self) -> bool:
        return self.path is not None and not self.path.exists()

    def connect(self, *, write: bool) -> Any:
        """A DB-API connection. It never creates the database."""
        if self.path is None:
            from . import postgres

            connection = postgres.connect(self.name, dict(self.secrets), write=write)
            self.begin(connection, write=write)
            return connection
        if self.path.is_dir():
            raise self.error("open", "it is a folder; name a file in it", SetupError)
        return sqlite_file.connect(self.path, write=write)

    def begin(self, connection: Any, *, write: bool, brief: bool = False) -> None:
        """Starts a transaction, if none is open. A server ends a `brief` one whose client stalls, to free its rows."""
        if self.path is None:
            connection.execute(f"SET LOCAL lock_timeout = '{LOCK_WAIT_S}s'")
            if brief:
                connection.execute(f"SET LOCAL idle_in_transaction_session_timeout = '{_STUCK_AFTER_S}s'")
        elif not connection.in_transaction:
            # Left to itself the driver begins only before DML, and a failed migration would keep its tables.
            connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")

    def error(self, action: str, cause: object, kind: type[DatabaseError] = DatabaseError) -> DatabaseError:
        reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
        if getattr(cause, "sqlite_errorname", None) in ("SQLITE_IOERR_SHMSIZE", "SQLITE_IOERR_WRITE"):
            reason += "; the disk may be full"
        for _, secret in self.secrets:
            # As a word, so that a short password does not give itself away by the holes that it leaves.
            reason = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", reason)
        return kind(f"cannot {action} the database {self}: {reason}")

    @contextlib.contextmanager
    def reporting(self, action: str) -> Iterator[None]:
        """Turns the errors of drivers and of the file system into DatabaseError."""
        try:
            yield
        except Exception as error:
            libraries = {base.__module__.partition(".")[0] for base in type(error).__mro__}
            if isinstance(error, OSError) or libraries & {"sqlite3", "psycopg", "sqlalchemy", "alembic"}:
                raise self.error(action, getattr(error, "orig", None) or error) from None
            raise


Where = str | os.PathLike[str] | Location | None
"""A path or a URL. None stands for `TILEFIT_DB`, or else the file in the user's data folder."""


def locate(where: Where = None) -> Location:
    if isinstance(where, Location):
        return where
    text = os.fspath(where or os.environ.get("TILEFIT_DB", "")).strip()
    if not text:
        return _file(str(platformdirs.user_data_path("tilefit") / "tilefit.sqlite"), is_default=True)
    scheme = _SCHEME.match(text)
    if scheme is None:
        return _file(text)
    if scheme[1].lower() in ("postgresql", "postgres"):
        from . import postgres

        name, secrets = postgres.parse(text[scheme.end() :])
        return Location(name, secrets=tuple((key, value) for key, value in secrets.items() if value))
    if scheme[1].lower() == "sqlite":
        return _file(_sqlite_path(text))
    raise ValueError(f"the database must be a path, or an sqlite:/// or postgresql:// URL, but got {scheme[0]}")


def uses_shipped() -> bool:
    return switch("TILEFIT_SHIPPED", default=True)


def _file(name: str, is_default: bool = False) -> Location:
    if name == ":memory:":
        raise ValueError("a database in memory would keep nothing; name a file")
    path = Path(os.path.expanduser(name)).absolute()
    is_odd = _NEVER_A_PATH.search(name) or (not _PLAINLY_A_PATH.match(name) and _LIKE_AN_ADDRESS.search(name))
    if is_odd and not os.path.exists(path):
        raise ValueError(
            "the database's name looks like a mistyped URL or a connection string; write postgresql://USER@HOST/NAME, "
            "or start a file's name with ./"
        )
    return Location(str(path), path, is_default=is_default)


def _sqlite_path(text: str) -> str:
    from sqlalchemy import make_url

    with contextlib.suppress(ValueError):
        url = make_url(text)
        if url.database and not (url.host or url.username or url.port):
            return url.database
    raise ValueError("an SQLite URL names a file: sqlite:///relative/path or sqlite:////absolute/path")
