"""A program's workers, one pool for each GPU that it tunes on. They end with the program."""

import atexit
import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tilefit.db.forking import fork_safe_lock

from ..workers.pool import Pool
from ..workers.spawner import Spawner

if TYPE_CHECKING:
    from ..run.machine import Machine

_MEASURER = "tilefit.tuner.autotune.measurer:ProgramMeasurer"
_IDLE_SECONDS = 2

_workers: dict[int | None, "Workers"] = {}
_early: list[Spawner] = []
"""The fork server that was started before any key needed one."""
_starting = fork_safe_lock()


class Workers:
    def __init__(self, gpu: int | None) -> None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        name = None if gpu is None else visible.split(",")[gpu].strip() if visible else str(gpu)
        self._pool = Pool.for_tuning(measurer=_MEASURER, spawner=_spawner_for(name))
        if gpu is not None:
            for compiler in self._pool.shared:
                compiler.start()  # They are forked one after another, which the first compiles need not wait for.
        self._lock = threading.Lock()
        self._timer = threading.Timer(_IDLE_SECONDS, self._stop_measurer)

    @functools.cached_property
    def machine(self) -> "Machine":
        from ..run.machine import Machine

        return Machine(self._pool, None)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """By one thread at a time."""
        with self._lock:
            self._timer.cancel()
            try:
                yield
            finally:
                if "machine" in vars(self):
                    self.machine.kernels.close()
                self._timer = threading.Timer(_IDLE_SECONDS, self._stop_measurer)
                self._timer.daemon = True
                self._timer.start()

    def close(self) -> None:
        self._timer.cancel()
        self._pool.close()

    def _stop_measurer(self) -> None:
        """Its CUDA context takes memory that the program may need. The next key starts another."""
        with self._lock, contextlib.suppress(RuntimeError):  # The pool has just been closed.
            self._pool.dedicated[0].abandon()


def start_server() -> None:
    """Its imports take seconds, which can pass while the program does its own. It holds nothing on a GPU."""
    with _starting, contextlib.suppress(Exception):  # The first key tries again, and says what went wrong.
        if not _early and not _workers:
            _early.append(Spawner(interpret_without_gpu=False))


def _spawner_for(gpu: str | None) -> Spawner:
    if _early:
        if (spawner := _early.pop()).catch_up(gpu):
            return spawner
        spawner.close()
    return Spawner(interpret_without_gpu=False, gpu=gpu)


def workers_of(gpu: int | None) -> Workers:
    with _starting:
        if gpu not in _workers:
            _workers[gpu] = Workers(gpu)
        return _workers[gpu]


@atexit.register
def close_workers() -> None:
    while _early:
        _early.pop().close()
    while _workers:
        _workers.popitem()[1].close()


os.register_at_fork(after_in_child=_workers.clear)
os.register_at_fork(after_in_child=_early.clear)
