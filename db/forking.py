"""Lets a process fork at any moment.

A child inherits every lock that other threads held, but not the threads that would release them. Many of those locks
are out of our reach: SQLite's, Triton's, and Python's around imports and cached properties. So a fork first waits for
the work that takes them.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

_MAX_WAIT_S = 5


def fork_safe_lock() -> threading.Lock:
    """A lock for a module's lifetime, which is free in a forked child."""
    lock = threading.Lock()
    os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
    return lock


class _ForkGate:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(before=self._close, after_in_parent=self._open, after_in_child=self._reset)

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        """Other threads' forks wait for the block, unless it has taken so long that it may be stuck."""
        block = threading.get_ident(), time.monotonic(), object()
        with self._changed:
            # A waiting fork goes first, unless a running block holds it up: that one may depend on this one.
            self._changed.wait_for(lambda: not self._forking or self._is_busy())
            self._blocks.add(block)
        try:
            yield
        finally:
            with self._changed:
                self._blocks.discard(block)
                self._changed.notify_all()

    def _is_busy(self) -> bool:
        now = time.monotonic()
        return any(thread not in self._forking and now - began < _MAX_WAIT_S for thread, began, _ in self._blocks)

    def _close(self) -> None:
        self._changed.acquire()
        self._forking.add(threading.get_ident())
        self._changed.wait_for(lambda: not self._is_busy(), _MAX_WAIT_S)

    def _open(self) -> None:
        self._forking.discard(threading.get_ident())
        self._changed.notify_all()
        self._changed.release()

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._blocks: set[tuple[int, float, object]] = set()
        self._forking: set[int] = set()


delaying_forks = _ForkGate()
