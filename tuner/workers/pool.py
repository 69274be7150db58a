"""All the workers of one command. This module imports nothing heavy, so they start while PyTorch is imported."""

import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from multiprocessing import connection
from typing import Any, Concatenate, Self

from .spawner import Spawner
from .worker import Arguments, Future, Value, Worker

_MEASURER = "tilefit.tuner.measure.measurer:Measurer"
_COMPILER = "tilefit.tuner.workers.compiler:Compiler"
_WARMER = "tilefit.tuner.warming.warmer:Warmer"
_MAX_SHARED = 32
_POLL_SECONDS = 0.1


class Pool:
    """A context manager. Workers are named by their `Handler`, as `module:Class`.

    Each `dedicated` worker is called directly, and keeps state between calls. The remaining cores get `shared`
    workers, any of which may answer a call from `submit`. A `spawner` that was started earlier becomes the pool's.
    """

    def __init__(
        self,
        *,
        dedicated: Sequence[str] = (),
        shared: str | None = None,
        interpret_without_gpu: bool = True,
        gpu: str | None = None,
        spawner: Spawner | None = None,
    ) -> None:
        self.started = time.monotonic()
        self._spawner = spawner or Spawner(interpret_without_gpu=interpret_without_gpu, gpu=gpu)
        self.dedicated = [Worker(self._spawner, handler) for handler in dedicated]
        count = min(max(len(os.sched_getaffinity(0)) - len(dedicated), 1), _MAX_SHARED)
        self.shared = [Worker(self._spawner, shared) for _ in range(count)] if shared else []
        self._queued: deque[Future[Any]] = deque()
        for worker in self.dedicated:
            worker.start()

    @classmethod
    def for_tuning(cls, *, measurer: str | None = None, **options: Any) -> Self:
        return cls(dedicated=[measurer or _MEASURER], shared=_COMPILER, **options)

    @classmethod
    def for_warmup(cls) -> Self:
        return cls(shared=_WARMER, interpret_without_gpu=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._spawner.close()

    def submit(
        self, method: Callable[Concatenate[Any, Arguments], Value], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Value]:
        future = Future(method, *args, **kwargs)
        self._queued.append(future)
        self._hand_out()
        return future

    def poll(self, *, block: bool = True) -> None:
        """Completes the futures that it can, after waiting briefly for a reply from any worker."""
        busy = {each.child.connection: each for each in (*self.dedicated, *self.shared) if each.busy and each.child}
        ready = connection.wait(list(busy), _POLL_SECONDS if block else 0) if busy else []
        for pipe, worker in busy.items():
            if pipe in ready:
                worker.receive()
            else:
                worker.enforce_limit()
        self._hand_out()

    def wait(self, future: Future[Value]) -> Future[Value]:
        while not future.done:
            self.poll()
        return future

    def abandon(self) -> None:
        """Drops all open calls, and the state of the dedicated workers."""
        self._queued.clear()
        for worker in (*self.dedicated, *(each for each in self.shared if each.busy)):
            worker.abandon()

    def _hand_out(self) -> None:
        for worker in self.shared:
            if self._queued and not worker.busy:
                worker.submit(self._queued.popleft())
