"""The user's database as a serving process reads it: with a timeout, and in the background if it is large."""

import os
import queue
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from .errors import DatabaseError
from .location import Location
from .records import Race
from .snapshot import KernelKey, RaceRow, Reader, Snapshot, decoded, reading

TIMEOUT_S = 1.5
"""For all slow answers together. With the rest of a first lookup, a launch then loses at most 2 s."""

_SLOW_ANSWER_S = 0.1
_MAX_READ_AT_ONCE = 10_000
_LOAD_DELAY_S = 0.5  # The first lookup then has the GIL to itself.


class ServingSnapshot(Snapshot):
    """A database that is unusable or too slow costs one call of `on_error`, and counts as empty.

    Up to `_MAX_READ_AT_ONCE` races are read before the first answer. Of more, only the problems are; a thread fetches
    the races, and until it has them a lookup asks for the few that it needs.
    """

    def __init__(self, location: Location, on_error: Callable[[str], None]) -> None:
        super().__init__()
        self._location = location
        self._seconds_left = TIMEOUT_S
        self._on_error: Callable[[str], None] | None = on_error
        self._is_loading = False
        self._loader_pid: int | None = None
        if first := self._wait_for(self._read_first):
            snapshot, self._is_loading = first
            self.problems, self._rows = snapshot.problems, snapshot._rows
        self._ensure_loader()

    def races(self, key: KernelKey, problem: str) -> Iterable[Race]:
        if self._is_loading and problem not in self._rows[key]:
            self._keep(key, self._ask(key, lambda reader: reader.rows_of(key, [problem])))
        return super().races(key, problem)

    def mentioning(self, key: KernelKey, release: str, text: str) -> Iterable[Race]:
        if self._is_loading:
            return decoded(key, self._ask(key, lambda reader: reader.rows_mentioning(key, release, text)))
        return super().mentioning(key, release, text)

    def _read_first(self, reader: Reader) -> tuple[Snapshot, bool]:
        snapshot = Snapshot()
        snapshot.problems = reader.problems()
        is_large = sum(map(len, snapshot.problems.values())) > _MAX_READ_AT_ONCE
        if not is_large:
            snapshot.load(reader)
        return snapshot, is_large

    def _ensure_loader(self) -> None:
        """A forked child has lost its parent's thread, and needs its own."""
        if self._is_loading and self._loader_pid != os.getpid():
            self._loader_pid = os.getpid()
            _start(self._load_rest)

    def _load_rest(self) -> None:
        time.sleep(_LOAD_DELAY_S)
        outcome = self._attempt(self.load)
        if isinstance(outcome, Exception):
            self._give_up(str(outcome))
        self._is_loading = False

    def _ask(self, key: KernelKey, query: Callable[[Reader], tuple[RaceRow, ...]]) -> tuple[RaceRow, ...]:
        self._ensure_loader()
        return (key in self.problems and self._wait_for(query)) or ()

    def _wait_for(self, work: Callable[[Reader], Any]) -> Any:
        """No timeout bounds a frozen server or a hung mount, so the work runs in a thread that can be left behind."""
        outcomes: queue.SimpleQueue[Any] = queue.SimpleQueue()
        began = time.monotonic()
        _start(lambda: outcomes.put(self._attempt(work)))
        try:
            outcome = outcomes.get(timeout=max(self._seconds_left, _SLOW_ANSWER_S))
        except queue.Empty:
            outcome = TimeoutError(f"the database {self._location} is locked or did not answer within {TIMEOUT_S} s")
        # Thousands of prompt answers would add up to the timeout, though the database is healthy.
        if (waited := time.monotonic() - began) > _SLOW_ANSWER_S:
            self._seconds_left -= waited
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
        on_error, self._on_error = self._on_error, None
        if on_error:
            on_error(trouble)


def _start(work: Callable[[], object]) -> None:
    threading.Thread(target=work, name="tilefit-read", daemon=True).start()
