"""All of a database's races, read at once and kept as text until a launch asks for one.

The database joins each kernel's rows into one string. Fetching them one by one is several times slower, and SQLite's
driver gives up the GIL at every row, which costs 5 ms a row beside a busy thread.
"""

import collections
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from tilefit.db import rows
from tilefit.db.location import Location
from tilefit.db.records import DeviceId, Race
from tilefit.db.revision import has_tables

Snapshot = dict[tuple[str, DeviceId], str]
"""By kernel and device, a line for each race. A line starts with the problem and a tab."""

_COLUMNS = ("problem", "id", "run_id", "triton", "created", "evidence")
_LINE = " || '\t' || ".join(_COLUMNS)


def read_snapshot(location: Location) -> Snapshot | None:
    """None if the database has not been made yet."""
    join = "string_agg" if location.path is None else "group_concat"
    query = f"SELECT kernel, device_id, {join}({_LINE}, '\n') FROM races GROUP BY kernel, device_id"
    snapshot = {}
    with _reading(location) as connection:
        if connection is None:
            return None
        for kernel, device_key, lines in connection.execute(query):
            with contextlib.suppress(*rows.MALFORMED):
                snapshot[kernel, rows.device_from(device_key)] = lines or ""
    return snapshot


def snapshot_of(races: Iterable[Race]) -> Snapshot:
    lines = collections.defaultdict(list)
    for race in races:
        row = rows.race_row(race)
        lines[race.kernel, race.device].append("\t".join(row[column] for column in _COLUMNS))
    return {key: "\n".join(each) for key, each in lines.items()}


def count_races(location: Location) -> int:
    """Races are only ever added, so this tells cheaply whether a snapshot is out of date."""
    with _reading(location) as connection:
        return connection.execute("SELECT count(*) FROM races").fetchone()[0] if connection else 0


def race_on(line: str, kernel: str, device: DeviceId) -> Race | None:
    """None if the line is malformed."""
    try:
        row = dict(zip(_COLUMNS, line.split("\t"), strict=True))
        return rows.race_from(row | {"kernel": kernel, "device_id": rows.device_key(device)})
    except rows.MALFORMED:
        return None


@contextlib.contextmanager
def _reading(location: Location) -> Iterator[Any]:
    """A connection, or None if the database has not been made yet."""
    with location.reporting("read"):
        if location.is_missing:
            yield None
        else:
            with contextlib.closing(location.connect(write=False)) as connection:
                yield connection if has_tables(connection, location) else None
