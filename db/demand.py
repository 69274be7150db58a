"""How a serving process asks for problems to be tuned. Like the lookup, it does without SQLAlchemy."""

import contextlib
from collections.abc import Mapping
from typing import NamedTuple

from .location import Location
from .records import DeviceId
from .revision import has_tables
from .rows import device_key

_ADD_CALLS = """
    INSERT INTO queue (device_id, kernel, problem, calls, state, attempts) {rows}
    ON CONFLICT (device_id, kernel, problem) DO UPDATE SET calls = queue.calls + excluded.calls
"""
_ONE_ROW = "VALUES (?, ?, ?, ?, 'open', 0)"
# All in one statement, since the server does not time out a client that stalls within a batch of them.
_ALL_ROWS = "SELECT *, 'open', 0 FROM unnest(%s::text[], %s::text[], %s::text[], %s::float8[])"
_NOT_MADE = "it has not been made yet; start `tilefit serve` or run `tilefit db upgrade`"


class Item(NamedTuple):
    device: DeviceId
    kernel: str
    problem: str
    """Canonical JSON. In the queue it may have come from anyone."""


def report(location: Location, calls: Mapping[Item, float]) -> None:
    """Puts problems in the queue, or adds to their counts. It never creates the database."""
    # Whoever waits for rows of the queue takes them in this order, so that no two wait for each other.
    values = [(device_key(item.device), item.kernel, item.problem, float(calls[item])) for item in sorted(calls)]
    with location.reporting("report to"):
        if location.is_missing:
            raise location.error("report to", _NOT_MADE)
        with contextlib.closing(location.connect(write=True)) as connection:
            location.begin(connection, write=True, brief=True)
            if not has_tables(connection, location):
                raise location.error("report to", _NOT_MADE)
            if location.path is not None:
                connection.executemany(_ADD_CALLS.format(rows=_ONE_ROW), values)
            elif values:
                connection.execute(_ADD_CALLS.format(rows=_ALL_ROWS), list(map(list, zip(*values, strict=True))))
            connection.commit()
