"""A worker's side: it answers requests in order, and announces each activity that might crash or hang."""

import itertools
import math
import pkgutil
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from tilefit.db.records import Status

_MAX_REASON = 400


class Activity(NamedTuple):
    """What a worker is doing: who is to blame if it ends badly, and how long it may take."""

    culprit: int | str | None
    seconds: float


class Fault(NamedTuple):
    status: Status
    reason: str
    culprit: int | str | None = None


class Reply(NamedTuple):
    value: Any
    fault: Fault | None = None
    is_last: bool = False


class WrongResult(Exception):
    """A launch did not match the reference."""


class Handler:
    """The methods that a worker offers."""

    lifetime = math.inf
    """How many requests one process answers."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.culprit: int | str | None = None

    def announce(self, culprit: int | str | None, seconds: float) -> None:
        self.culprit = culprit
        self._connection.send(Activity(culprit, seconds))

    def survived(self) -> bool:
        """Whether the process is fit for more work after an exception."""
        return True


def reason_of(error: BaseException) -> str:
    """One line. Triton wraps an error in the source of each function that it passes through."""
    while error.__cause__ is not None:
        error = error.__cause__
    message = " ".join(str(getattr(error, "error_message", None) or error).split())
    return f"{type(error).__name__}: {message}"[:_MAX_REASON]


def answer_requests(handler_name: str, connection: Connection) -> None:
    handler: Handler = pkgutil.resolve_name(handler_name)(connection)
    for answered in itertools.count(1):
        method, args, kwargs = connection.recv()
        handler.culprit = None
        try:
            reply = Reply(getattr(handler, method)(*args, **kwargs))
        except WrongResult as error:
            reply = Reply(None, Fault("wrong", str(error), handler.culprit))
        except Exception as error:
            survived = handler.survived()
            fault = Fault("launch_error" if survived else "crash", reason_of(error), handler.culprit)
            reply = Reply(None, fault, is_last=not survived)
        if answered >= handler.lifetime:
            reply = reply._replace(is_last=True)
        connection.send(reply)
        if reply.is_last:
            return
