"""A program's workers, one pool for each GPU that it tunes on. They end with the program."""

import atexit
import functools
import os
from typing import TYPE_CHECKING

from tilefit.db.forking import fork_safe_lock

from ..workers.pool import Pool

if TYPE_CHECKING:
    from ..run.machine import Machine

_workers: dict[int | None, "Workers"] = {}
_starting = fork_safe_lock()


class Workers:
    def __init__(self, gpu: int | None) -> None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        name = None if gpu is None else visible.split(",")[gpu].strip() if visible else str(gpu)
        self._pool = Pool.for_tuning(interpret_without_gpu=False, gpu=name)

    @functools.cached_property
    def machine(self) -> "Machine":
        from ..run.machine import Machine

        return Machine(self._pool, None)

    def rest(self) -> None:
        """Ends the measuring worker, so that the program has all of its GPU's memory again."""
        self._pool.abandon()
        if "machine" in vars(self):
            self.machine.builds.forget_unfinished()
            self.machine.kernels.close()

    def close(self) -> None:
        self._pool.close()


def workers_of(gpu: int | None) -> Workers:
    with _starting:
        if gpu not in _workers:
            _workers[gpu] = Workers(gpu)
        return _workers[gpu]


@atexit.register
def close_workers() -> None:
    while _workers:
        _workers.popitem()[1].close()


os.register_at_fork(after_in_child=_workers.clear)
