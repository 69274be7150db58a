"""The file that recordings go to: JSON Lines, a header and then counts that add up.

Ranks append under a lock, so a killed one loses only what it had not yet written. Whichever rank doubles the file's
size then compacts it, which keeps a long recording about as large as its distinct problems.
"""

import contextlib
import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tilefit.db.records import Fields

FORMAT = "tilefit-traffic"
VERSION = 1

_HEADER = json.dumps({"format": FORMAT, "version": VERSION}).encode() + b"\n"
_LEAST_TO_COMPACT = 1 << 20
_LINES_PER_PAUSE = 32


class Entry(NamedTuple):
    op: str
    problem: Fields
    calls: int
    missed: int
    """The calls for whose exact problem the database had no race."""


def summed(entries: Iterable[Entry]) -> list[Entry]:
    """One entry for each problem, in order of first appearance."""
    totals: dict[object, Entry] = {}
    for entry in entries:
        key = entry.op, *entry.problem.items()
        old = totals.get(key)
        totals[key] = Entry(old.op, old.problem, old.calls + entry.calls, old.missed + entry.missed) if old else entry
    return list(totals.values())


def parsed(lines: Iterable[str | bytes]) -> Iterator[Entry]:
    """The entries among a recording's lines. The header, and a line that a killed rank left unfinished, give none."""
    for line in lines:
        try:
            row = json.loads(line)
            if all(isinstance(value, int | float | str) for value in row["problem"].values()):
                yield Entry(str(row["op"]), row["problem"], int(row["count"]), int(row["missed"]))
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
            continue


def append(path: Path, entries: Iterable[Entry]) -> bool:
    """Returns whether the caller should now `compact` the file."""
    with _locked(path) as file:
        before = file.seek(0, os.SEEK_END)
        if before == 0:
            lead = _HEADER
        elif os.pread(file.fileno(), len(_HEADER), 0) != _HEADER:
            raise ValueError(f"{path} exists and is not a version {VERSION} recording; choose another path")
        else:
            lead = b"" if os.pread(file.fileno(), 1, before - 1) == b"\n" else b"\n"
        after = before + file.write(lead + _lines(entries))
        file.flush()
    return after >= _LEAST_TO_COMPACT and after.bit_length() > before.bit_length()


def _lines(entries: Iterable[Entry]) -> bytes:
    rows = ({"op": op, "problem": problem, "count": calls, "missed": missed} for op, problem, calls, missed in entries)
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def compact(path: Path) -> None:
    """Sums the file's lines. That takes seconds, so it holds the lock only to add what was appended meanwhile."""
    scratch = path.with_name(f".{path.name}.compacting")
    # The folder may be read-only or full. The file is right as it is, only longer.
    with contextlib.suppress(OSError), path.open("rb") as old:
        compacted = _HEADER + _lines(summed(parsed(_finished_lines(old))))
        with _locked(path) as current:
            if os.path.sameopenfile(old.fileno(), current.fileno()):  # Or another rank has compacted it first.
                try:
                    scratch.write_bytes(compacted + old.read())
                    shutil.copymode(path, scratch)
                    scratch.replace(path)
                finally:
                    scratch.unlink(missing_ok=True)


def _finished_lines(file: BinaryIO) -> Iterator[bytes]:
    """Leaves the file at the start of a line that another rank is still writing."""
    for number, line in enumerate(file):
        if not line.endswith(b"\n"):
            file.seek(-len(line), os.SEEK_CUR)
            return
        if number % _LINES_PER_PAUSE == 0:
            time.sleep(0)  # Or a launching thread would wait 5 ms each time that it needs the GIL back.
        yield line


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with open(path, "a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                # Another rank may have replaced the file while this one waited.
                if path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    yield file
                    return
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # Closing would not release it if the process forked meanwhile.
