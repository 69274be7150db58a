"""The user's database as a serving process reads it, which must not be held up."""

import queue
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from .errors import DatabaseError
from .location import Location
from .records import Race
from .snapshot import Reader, Shelf, Snapshot, decode, reading

PATIENCE_S = 1.5
"""For all waits together. It leaves room for the rest of a first lookup within the 2 s that a launch may lose."""

_MAX_READ_AT_ONCE = 10_000
_HEAD_START_S = 0.5  # The first lookup then has the GIL to itself.


class ImpatientSnapshot(Snapshot):
    """A database that is unusable or too slow costs one complaint, and counts as empty.

    Up to `_MAX_READ_AT_ONCE` races are read before the first answer. Of more, only the problems are; a thread fetches
    the races, and until it has them a lookup asks for the few that it needs.
    """

    def __init__(self, location: Location, complain: Callable[[str], None]) -> None:
        super().__init__()
        self._location = location
        self._patience = PATIENCE_S
        self._complain: Callable[[str], None] | None = complain
        self._is_loading = False
        if first := self._wait_for(self._read_first):
            snapshot, self._is_loading = first
            self.problems, self._lines = snapshot.problems, snapshot._lines
        if self._is_loading:
            _start(self._load_rest)

    def races(self, shelf: Shelf, problem: str) -> Iterable[Race]:
        if self._is_loading:
            return self._ask(shelf, lambda reader: reader.lines_of(shelf, [problem]))
        return super().races(shelf, problem)

    def mentioning(self, shelf: Shelf, release: str, text: str) -> Iterable[Race]:
        if self._is_loading:
            return self._ask(shelf, lambda reader: reader.lines_mentioning(shelf, release, text))
        return super().mentioning(shelf, release, text)

    def _read_first(self, reader: Reader) -> tuple[Snapshot, bool]:
        snapshot = Snapshot()
        snapshot.problems = reader.problems()
        is_large = sum(text.count("\n") + 1 for text in snapshot.problems.values()) > _MAX_READ_AT_ONCE
        if not is_large:
            snapshot.load(reader)
        return snapshot, is_large

    def _load_rest(self) -> None:
        time.sleep(_HEAD_START_S)
        outcome = self._attempt(self.load)
        if isinstance(outcome, Exception):
            self._give_up(str(outcome))
        self._is_loading = False

    def _ask(self, shelf: Shelf, query: Callable[[Reader], str]) -> Iterable[Race]:
        return decode(shelf, (shelf in self.problems and self._wait_for(query)) or "")

    def _wait_for(self, work: Callable[[Reader], Any]) -> Any:
        """No timeout bounds a frozen server or a hung mount, so the work runs in a thread that can be left behind."""
        outcomes: queue.SimpleQueue[Any] = queue.SimpleQueue()
        began = time.monotonic()
        _start(lambda: outcomes.put(self._attempt(work)))
        try:
            outcome = outcomes.get(timeout=max(self._patience, 0))
        except queue.Empty:
            outcome = TimeoutError(f"the database {self._location} is locked or did not answer within {PATIENCE_S} s")
        self._patience -= time.monotonic() - began
        return self._give_up(str(outcome)) if isinstance(outcome, Exception) else outcome

    def _attempt(self, work: Callable[[Reader], Any]) -> Any:
        """The work's result, or the error."""
        try:
            with reading(self._location) as reader:
                if reader or self._location.is_default:
                    return reader and work(reader)
                state = "does not exist" if self._location.is_missing else "is empty"
                return DatabaseError(f"the database {self._location} {state}")
        except Exception as error:
            return error

    def _give_up(self, trouble: str) -> None:
        self._is_loading = False
        complain, self._complain = self._complain, None
        if complain:
            complain(trouble)


def _start(work: Callable[[], object]) -> None:
    threading.Thread(target=work, name="tilefit-read", daemon=True).start()
