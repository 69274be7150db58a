"""Connections to an SQLite file.

With a write-ahead log, even a reader creates `-wal` and `-shm` files beside the database. That fails in a read-only
folder and on a full disk, and another user's files would lock the owner out. Such readers create nothing: they hold a
lock that keeps the database file as it is, and read the log only if a writer has left one.
"""

import contextlib
import fcntl
import os
import sqlite3
import struct
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, TypeVar

from .settings import LOCK_WAIT_S

_OLDEST_WRITER = 3, 24  # The first with ON CONFLICT.
_SHARED_LOCK_BYTES = 0x40000002, 510  # Where SQLite's readers lock a file, and how much of it.
_CANNOT_CREATE = "SQLITE_IOERR", "SQLITE_FULL", "SQLITE_CANTOPEN", "SQLITE_READONLY"
_WRITER_IS_STARTING = "SQLITE_BUSY", "SQLITE_READONLY_RECOVERY", "SQLITE_READONLY_CANTINIT"

_Result = TypeVar("_Result")


class _Connection(sqlite3.Connection):
    locked: BinaryIO | None = None

    def close(self) -> None:
        super().close()
        if self.locked is not None and not self.locked.closed:
            with self.locked:
                _lock(self.locked, fcntl.F_UNLCK)  # Closing would not release it if the process forked meanwhile.


def connect(path: Path, *, write: bool) -> sqlite3.Connection:
    path = Path(os.path.realpath(path))
    logs = [Path(f"{path}-{suffix}") for suffix in ("wal", "shm")]
    denied = [each for each in (path, path.parent) if not _may_write(each)]
    if write:
        if denied := denied or list(filter(_is_another_users, logs)):
            raise PermissionError(f"{denied[0]} is read-only for this user")
        if sqlite3.sqlite_version_info < _OLDEST_WRITER:
            raise sqlite3.NotSupportedError(f"that needs SQLite 3.24 or later, and Python has {sqlite3.sqlite_version}")
    if not denied:
        try:
            connection = _open(path, "mode=rw" if write else "mode=ro")
        except sqlite3.OperationalError as error:
            if write or not error.sqlite_errorname.startswith(_CANNOT_CREATE):
                raise
        else:
            for log in logs:  # SQLite gives them the database's permissions, but not its group.
                with contextlib.suppress(OSError):
                    os.chown(log, -1, path.stat().st_gid, follow_symlinks=False)
            return connection
    return _retrying(lambda: _open_without_creating(path))


def use_wal(path: Path) -> None:
    """With a write-ahead log, launches never wait for a tuner."""
    with contextlib.closing(connect(path, write=True)) as connection:
        # This statement alone does not wait for others who are creating the same file.
        _retrying(lambda: connection.execute("PRAGMA journal_mode = WAL").fetchall())


def _open_without_creating(path: Path) -> sqlite3.Connection:
    """The connection is in a transaction. Writers move their log into the file only when nobody holds the lock."""
    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(path.open("rb"))
        _lock(file, fcntl.F_RDLCK)
        logs = (Path(f"{path}-{suffix}") for suffix in ("wal", "journal"))
        has_log = any(log.exists() and log.stat().st_size for log in logs)
        connection = _open(path, "mode=ro&readonly_shm=1" if has_log else "mode=ro&immutable=1", "BEGIN")
        connection.locked = file
        on_failure.pop_all()
    return connection


def _open(path: Path, options: str, *first: str) -> _Connection:
    uri = f"{path.as_uri()}?{options}"
    connection = sqlite3.connect(uri, uri=True, timeout=LOCK_WAIT_S, isolation_level=None, factory=_Connection)
    try:
        connection.text_factory = lambda text: text.decode(errors="replace")
        connection.execute("PRAGMA foreign_keys = ON")
        connection.execute("PRAGMA trusted_schema = OFF")
        connection.execute("PRAGMA wal_autocheckpoint = 0")  # Only the checkpoint at closing heeds the readers' lock.
        for statement in first:
            connection.execute(statement)
        connection.execute("PRAGMA schema_version")  # The first read, which fails if the file is unusable.
    except BaseException:
        connection.close()
        raise
    return connection


def _lock(file: BinaryIO, kind: int) -> None:
    """The lock belongs to this open file, since the process's own would end when any other connection closes."""
    try:
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, os.SEEK_SET, *_SHARED_LOCK_BYTES, 0))
    except BlockingIOError as error:
        raise BlockingIOError("database is locked") from error
    except OSError:
        pass  # A file system without locks, on which SQLite cannot write either.


def _retrying(attempt: Callable[[], _Result]) -> _Result:
    deadline = time.monotonic() + LOCK_WAIT_S
    while True:
        try:
            return attempt()
        except (BlockingIOError, sqlite3.OperationalError) as error:
            will_pass = isinstance(error, BlockingIOError) or error.sqlite_errorname.startswith(_WRITER_IS_STARTING)
            if not will_pass or time.monotonic() > deadline:
                raise
        time.sleep(0.01)


def _may_write(path: Path) -> bool:
    return os.access(path, os.W_OK, effective_ids=True) or not path.exists()


def _is_another_users(log: Path) -> bool:
    try:
        return log.stat().st_uid != os.geteuid() and not _may_write(log)
    except FileNotFoundError:
        return False
