"""A worker for each core. This module imports nothing heavy, so they can start while the caller imports PyTorch."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Self

from ..workers.spawner import Spawner
from ..workers.worker import Ticket, Worker, exchange

_SERVICE = "tilefit.tuner.warming.warmer:Warmer"
_MAX_WORKERS = 32


class Pool:
    def __init__(self) -> None:
        self._spawner = Spawner(interpret_without_gpu=False)
        count = min(len(os.sched_getaffinity(0)), _MAX_WORKERS)
        self._workers = [Worker(self._spawner, _SERVICE) for _ in range(count)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._spawner.close()

    def map(self, method: str, arguments: Iterable[tuple[Any, ...]]) -> Iterator[Ticket]:
        """Calls a method of `Warmer` with each tuple of arguments, and yields the outcomes in order."""
        tickets = [Ticket((method, each)) for each in arguments]
        waiting = deque(tickets)
        for ticket in tickets:
            while not ticket.done:
                for worker in self._workers:
                    if waiting and not worker.busy:
                        worker.submit(waiting.popleft())
                exchange(self._workers)
            yield ticket

    def call(self, method: str, *arguments: Any) -> Any:
        (ticket,) = self.map(method, [arguments])
        if ticket.fault:
            raise RuntimeError(f"a worker failed: {ticket.fault.reason}")
        return ticket.value
