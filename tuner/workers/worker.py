"""The tuner's side of a worker: a queue of requests that outlives the processes that answer them."""

import contextlib
import signal
import time
from collections import deque
from collections.abc import Callable, Generator
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from .handler import Activity, Fault, Reply
from .spawner import Child, Spawner

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")
Task = Generator[None, None, Value]
"""Work that yields whenever it waits for a future, so that one thread keeps many problems going."""

_UNANNOUNCED = Activity(None, 300)
_MAX_SENT = 64  # Few enough to fit a socket's buffer, so that sending to a hung worker never blocks.


class Future(Generic[Value]):
    """A call of a `Handler`'s method. Once it is `done`, it has either its value or a fault."""

    value: Value

    def __init__(
        self, method: Callable[Concatenate[Any, Arguments], Value], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> None:
        self.request = method.__name__, args, kwargs
        self.done = False
        self.fault: Fault | None = None

    def complete(self, value: Any = None, fault: Fault | None = None) -> None:
        self.done, self.value, self.fault = True, value, fault

    def awaited(self) -> Task[None]:
        while not self.done:
            yield


class Worker:
    """Replies come in order, so the oldest open request is the one that crashed or hung. The rest are sent again."""

    def __init__(self, spawner: Spawner, handler: str) -> None:
        self.child: Child | None = None
        self._spawner = spawner
        self._handler = handler
        self._sent: deque[Future[Any]] = deque()
        self._unsent: deque[Future[Any]] = deque()
        self._begin(_UNANNOUNCED)

    @property
    def busy(self) -> bool:
        return bool(self._sent or self._unsent)

    def start(self) -> Child:
        """Starts the process ahead of the first call, which would otherwise do so."""
        self.child = self.child or self._spawner.start(self._handler)
        return self.child

    def call(
        self, method: Callable[Concatenate[Any, Arguments], Value], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Value]:
        future = Future(method, *args, **kwargs)
        self.submit(future)
        return future

    def submit(self, future: Future[Any]) -> None:
        self._unsent.append(future)
        self._send()

    def abandon(self) -> None:
        """Forgets the open requests, and the process with whatever it holds."""
        if self.child is not None:
            self._stop()
        self._unsent.clear()

    def receive(self) -> None:
        while self.child is not None and self._sent and self.child.connection.poll():
            try:
                message: Activity | Reply = self.child.connection.recv()
            except (EOFError, OSError):
                future = self._sent.popleft()
                future.complete(fault=Fault("crash", _describe_exit(self._stop()), self._activity.culprit))
                break
            if isinstance(message, Activity):
                self._begin(message)
                continue
            self._sent.popleft().complete(message.value, message.fault)
            self._begin(_UNANNOUNCED)
            if message.is_last:
                self._stop()
        self._send()

    def enforce_limit(self) -> None:
        if self._sent and time.monotonic() > self._limit:
            reason = f"it had not finished after {self._activity.seconds:.3g} s"
            self._sent.popleft().complete(fault=Fault("timeout", reason, self._activity.culprit))
            self._stop()
            self._send()

    def _begin(self, activity: Activity) -> None:
        self._activity = activity
        self._limit = time.monotonic() + activity.seconds

    def _send(self) -> None:
        while self._unsent and len(self._sent) < _MAX_SENT:
            if not self._sent:
                self._begin(_UNANNOUNCED)
                if self.child is not None and self.child.connection.poll():
                    self._stop()  # It died while idle, which is no request's fault.
            child = self.start()
            self._sent.append(self._unsent.popleft())
            with contextlib.suppress(OSError):  # `receive` finds out why.
                child.connection.send(self._sent[-1].request)

    def _stop(self) -> int:
        assert self.child is not None
        child, self.child = self.child, None
        self._unsent.extendleft(reversed(self._sent))
        self._sent.clear()
        return self._spawner.stop(child)


def _describe_exit(code: int) -> str:
    return f"the process died: {signal.strsignal(-code)}" if code < 0 else f"the process exited with code {code}"
