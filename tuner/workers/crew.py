"""One measuring worker and a pool of compiling ones. This module imports nothing heavy, so it can start them early."""

import os
import time
from collections import deque
from typing import Self

from .spawner import Spawner
from .worker import T as Result
from .worker import Task, Ticket, Worker, exchange

_MEASURER = "tilefit.tuner.measure.measurer:Measurer"
_COMPILER = "tilefit.tuner.workers.compiler:Compiler"
_MAX_COMPILERS = 32


class Crew:
    def __init__(self, *, interpret_without_gpu: bool = True) -> None:
        self.started = time.monotonic()
        self.starved_seconds = 0.0
        """How long the measuring worker had nothing to do but wait for the compilers."""
        self._spawner = Spawner(interpret_without_gpu=interpret_without_gpu)
        self.measurer = Worker(self._spawner, _MEASURER)
        self.host = self.measurer.ask("describe")
        self.measurer.ask("warm_up")
        count = min(max(len(os.sched_getaffinity(0)) - 1, 1), _MAX_COMPILERS)
        self.compilers = [Worker(self._spawner, _COMPILER) for _ in range(count)]
        self._to_compile: deque[Ticket] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._spawner.close()

    def queue_compile(self, ticket: Ticket) -> Ticket:
        self._to_compile.append(ticket)
        self._hand_out()
        return ticket

    def exchange(self, *, wait: bool = True) -> None:
        starved = not self.measurer.busy and any(each.busy for each in self.compilers)
        began = time.monotonic()
        exchange([self.measurer, *self.compilers], wait=wait)
        if starved:
            self.starved_seconds += time.monotonic() - began
        self._hand_out()

    def finish(self, task: Task[Result]) -> Result:
        """Runs one task to its end."""
        while True:
            try:
                next(task)
            except StopIteration as end:
                return end.value
            self.exchange()

    def abandon(self) -> None:
        """Drops all open requests."""
        self._to_compile.clear()
        self.measurer.abandon()
        for compiler in self.compilers:
            if compiler.busy:
                compiler.abandon()

    def _hand_out(self) -> None:
        for compiler in self.compilers:
            if self._to_compile and not compiler.busy:
                compiler.submit(self._to_compile.popleft())
