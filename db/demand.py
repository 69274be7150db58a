"""How a serving process asks for problems to be tuned. Like the lookup, it does without SQLAlchemy."""

import contextlib
from collections.abc import Mapping
from typing import NamedTuple

from .location import Location
from .records import DeviceId
from .revision import has_tables
from .rows import device_key

_ADD_CALLS = """
    INSERT INTO queue (device_id, kernel, problem, calls, state, attempts) VALUES (?, ?, ?, ?, 'open', 0)
    ON CONFLICT (device_id, kernel, problem) DO UPDATE SET calls = queue.calls + excluded.calls
"""
_NOT_MADE = "it has not been made yet; start `tilefit serve` or run `tilefit db upgrade`"


class Item(NamedTuple):
    device: DeviceId
    kernel: str
    problem: str
    """Canonical JSON. In the queue it may have come from anyone."""


def report(location: Location, calls: Mapping[Item, float]) -> None:
    """Puts problems in the queue, or adds to their counts. It never creates the database."""
    # Sorted, like every change to the queue, so that two transactions never wait for each other's rows.
    values = [(device_key(item.device), item.kernel, item.problem, calls[item]) for item in sorted(calls)]
    with location.reporting("report to"):
        if location.is_missing:
            raise location.error("report to", _NOT_MADE)
        with contextlib.closing(location.connect(write=True)) as connection:
            if not has_tables(connection, location):
                raise location.error("report to", _NOT_MADE)
            if location.path is None:
                connection.cursor().executemany(_ADD_CALLS.replace("?", "%s"), values)
            else:
                connection.execute("BEGIN IMMEDIATE")
                connection.executemany(_ADD_CALLS, values)
            connection.commit()
