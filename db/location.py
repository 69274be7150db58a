"""Where a database is, and how to connect to it without SQLAlchemy, whose import would hold up a first launch."""

import contextlib
import os
import re
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode

import platformdirs

from .errors import DatabaseError, SetupError
from .settings import switch

SHIPPED = Path(__file__).with_name("shipped.sqlite")

_LOCK_WAIT_S = 20
_SERVER_DEFAULTS = {"connect_timeout": 5, "keepalives_idle": 10, "keepalives_interval": 5, "keepalives_count": 3}
_URL = re.compile(r"(?P<dialect>\w+)(\+\w+)?://(?P<rest>.*)", re.DOTALL)
_CREDENTIALS = re.compile(r"(?P<user>[^:/]*):(?P<password>.*)@(?P<address>[^@]*)", re.DOTALL)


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
            return self._connect_postgres(write)
        if self.path.is_dir():
            raise self.error("open", "it is a folder; name a file in it", SetupError)
        return _connect_sqlite(self.path, write)

    def error(self, action: str, cause: object, kind: type[DatabaseError] = DatabaseError) -> DatabaseError:
        reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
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

    @contextlib.contextmanager
    def needing_driver(self) -> Iterator[None]:
        try:
            yield
        except ImportError:
            raise self.error("open", "its driver is missing; run `pip install 'psycopg[binary]'`", SetupError) from None

    def _connect_postgres(self, write: bool) -> Any:
        with self.needing_driver():
            import psycopg
        given = psycopg.conninfo.conninfo_to_dict(self.name)
        settings: dict[str, Any] = {**_SERVER_DEFAULTS, **given, **dict(self.secrets)}
        connection = psycopg.connect(**settings)
        connection.execute(f"SET lock_timeout = '{_LOCK_WAIT_S}s'")
        connection.commit()
        connection.read_only = not write
        return connection


Where = str | os.PathLike[str] | Location | None
"""A path or a URL. None stands for `TILEFIT_DB`, or else the file in the user's data folder."""


def locate(where: Where = None) -> Location:
    if isinstance(where, Location):
        return where
    text = os.fspath(where or os.environ.get("TILEFIT_DB", "")).strip()
    if not text:
        return _file(platformdirs.user_data_path("tilefit") / "tilefit.sqlite", is_default=True)
    url = _URL.fullmatch(text)
    if url is None:
        if re.search(r"://|^postgres(ql)?(\+\w+)?:|\bpassword=", text):
            raise ValueError("the database URL is malformed; it should look like postgresql://USER@HOST/NAME")
        return _file(text)
    dialect = url["dialect"].lower()
    if dialect in ("postgresql", "postgres"):
        return _server(url["rest"])
    if dialect != "sqlite":
        raise ValueError(f"the database must be a path, or an sqlite:/// or postgresql:// URL, but got {dialect}://")
    if not url["rest"].startswith("/") or url["rest"] == "/":
        raise ValueError("an SQLite URL names a file: sqlite:///relative/path or sqlite:////absolute/path")
    return _file(url["rest"][1:].partition("?")[0])


def uses_shipped() -> bool:
    return switch("TILEFIT_SHIPPED", default=True)


def _file(name: str | Path, is_default: bool = False) -> Location:
    if name == ":memory:":
        raise ValueError("a database in memory would keep nothing; name a file")
    path = Path(os.path.expanduser(name)).absolute()
    return Location(str(path), path, is_default=is_default)


def _server(rest: str) -> Location:
    secrets = {}
    if credentials := _CREDENTIALS.fullmatch(rest):
        if not re.search(r"[?&](ssl)?password=", credentials["password"]):
            secrets["password"] = unquote(credentials["password"])
            rest = f"{quote(unquote(credentials['user']))}@{credentials['address']}"
    address, _, query = rest.partition("?")
    options = dict(parse_qsl(query))
    secrets |= {key: options.pop(key) for key in list(options) if "password" in key.lower()}
    name = f"postgresql://{address}{'?' if options else ''}{urlencode(options, safe='/', quote_via=quote)}"
    return Location(name, secrets=tuple((key, value) for key, value in secrets.items() if value))


def _connect_sqlite(path: Path, write: bool) -> sqlite3.Connection:
    try:
        return _open_sqlite(path, "mode=rw" if write else "mode=ro")
    except sqlite3.OperationalError as error:
        # Even a reader of a WAL file must create an index beside it. With no log there, the file alone is complete.
        is_read_only = error.sqlite_errorname.startswith(("SQLITE_READONLY", "SQLITE_CANTOPEN"))
        logs = (Path(f"{path.resolve()}-{suffix}") for suffix in ("wal", "journal"))
        if write or not is_read_only or any(log.exists() and log.stat().st_size for log in logs):
            raise
        return _open_sqlite(path, "immutable=1&mode=ro")


def _open_sqlite(path: Path, options: str) -> sqlite3.Connection:
    connection = sqlite3.connect(f"{path.as_uri()}?{options}", uri=True, timeout=_LOCK_WAIT_S, isolation_level=None)
    try:
        connection.text_factory = lambda text: text.decode(errors="replace")
        connection.execute("PRAGMA foreign_keys = ON")
        connection.execute("PRAGMA trusted_schema = OFF")
        connection.execute("PRAGMA schema_version")  # The first read, which fails if the file is unusable.
    except BaseException:
        connection.close()
        raise
    return connection
