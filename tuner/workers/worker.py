"""The tuner's side of a worker: a queue of requests that outlives the processes that answer them."""

import contextlib
import signal
import time
from collections import deque
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from multiprocessing import connection as connections
from typing import Any, TypeVar

from .child import Fault, Reply, Step
from .spawner import Child, Spawner

T = TypeVar("T")
Task = Generator[None, None, T]
"""Work that yields whenever it waits for a ticket, so that one thread keeps many problems going."""

_UNANNOUNCED = Step(None, 300)
_MAX_SENT = 64  # Few enough to fit a socket's buffer, so that sending to a hung worker never blocks.
_POLL_SECONDS = 0.1


@dataclass(eq=False)
class Ticket:
    """A request and, once it is `done`, its value or its fault."""

    request: tuple[str, tuple[Any, ...]]
    done: bool = False
    value: Any = None
    fault: Fault | None = None

    def settle(self, value: Any = None, fault: Fault | None = None) -> "Ticket":
        self.done, self.value, self.fault = True, value, fault
        return self

    def settled(self) -> Task["Ticket"]:
        while not self.done:
            yield
        return self


class Worker:
    """Replies come in order, so the oldest open request is the one that crashed or hung. The rest are sent again."""

    def __init__(self, spawner: Spawner, service: str) -> None:
        self.child: Child | None = None
        self._spawner = spawner
        self._service = service
        self._sent: deque[Ticket] = deque()
        self._unsent: deque[Ticket] = deque()
        self._begin(_UNANNOUNCED)

    @property
    def busy(self) -> bool:
        return bool(self._sent or self._unsent)

    def ask(self, method: str, *arguments: Any) -> Ticket:
        return self.submit(Ticket((method, arguments)))

    def submit(self, ticket: Ticket) -> Ticket:
        self._unsent.append(ticket)
        self._send()
        return ticket

    def abandon(self) -> None:
        """Forgets the open requests, and the process with whatever it holds."""
        if self.child is not None:
            self._stop()
        self._unsent.clear()

    def receive(self) -> None:
        while self.child is not None and self._sent and self.child.connection.poll():
            try:
                message: Step | Reply = self.child.connection.recv()
            except (EOFError, OSError):
                ticket = self._sent.popleft()
                ticket.settle(fault=Fault("crash", _describe_exit(self._stop()), self._step.culprit))
                break
            if isinstance(message, Step):
                self._begin(message)
                continue
            self._sent.popleft().settle(message.value, message.fault)
            self._begin(_UNANNOUNCED)
            if message.is_last:
                self._stop()
        self._send()

    def enforce_limit(self) -> None:
        if self._sent and time.monotonic() > self._limit:
            reason = f"it had not finished after {self._step.seconds:.3g} s"
            self._sent.popleft().settle(fault=Fault("timeout", reason, self._step.culprit))
            self._stop()
            self._send()

    def _begin(self, step: Step) -> None:
        self._step = step
        self._limit = time.monotonic() + step.seconds

    def _send(self) -> None:
        while self._unsent and len(self._sent) < _MAX_SENT:
            if not self._sent:
                self._begin(_UNANNOUNCED)
                if self.child is not None and self.child.connection.poll():
                    self._stop()  # It died while idle, which is no request's fault.
            if self.child is None:
                self.child = self._spawner.start(self._service)
            self._sent.append(self._unsent.popleft())
            with contextlib.suppress(OSError):  # `receive` finds out why.
                self.child.connection.send(self._sent[-1].request)

    def _stop(self) -> int:
        assert self.child is not None
        child, self.child = self.child, None
        self._unsent.extendleft(reversed(self._sent))
        self._sent.clear()
        return self._spawner.stop(child)


def exchange(workers: Iterable[Worker], *, wait: bool = True) -> None:
    """Waits briefly for news from any busy worker, and settles the tickets that it can."""
    busy = {worker.child.connection: worker for worker in workers if worker.busy and worker.child is not None}
    ready = connections.wait(list(busy), _POLL_SECONDS if wait else 0) if busy else []
    for connection, worker in busy.items():
        if connection in ready:
            worker.receive()
        else:
            worker.enforce_limit()


def _describe_exit(code: int) -> str:
    return f"the process died: {signal.strsignal(-code)}" if code < 0 else f"the process exited with code {code}"
