"""A database's races in memory, kept as text until a launch asks for one.

The database joins many rows into each string that it sends. Fetching them one by one is several times slower, and
SQLite's driver gives up the GIL at every row, which costs 5 ms a row beside a busy thread.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from . import rows
from .location import Location
from .records import DeviceId, Race
from .revision import has_tables

Shelf = tuple[str, DeviceId]
"""A kernel's name and a device."""

_COLUMNS = ("problem", "id", "run_id", "triton", "created", "evidence")
_LINE = " || '\t' || ".join(_COLUMNS)
_PROBLEMS_PER_QUERY = 500
_MAX_DECODED = 2048


class Snapshot:
    def __init__(self, races: Iterable[Race] = ()) -> None:
        self.problems: dict[Shelf, str] = {}
        """The canonical JSON of those that have a race, one on a line."""
        self._lines: dict[Shelf, dict[str, str]] = {}
        for race in races:
            row = rows.race_row(race)
            self._keep((race.kernel, race.device), "\t".join(row[column] for column in _COLUMNS))
        self.problems = {shelf: "\n".join(lines) for shelf, lines in self._lines.items()}

    def races(self, shelf: Shelf, problem: str) -> Iterable[Race]:
        return decode(shelf, self._lines.get(shelf, {}).get(problem, ""))

    def mentioning(self, shelf: Shelf, release: str, text: str) -> Iterable[Race]:
        """Races that may be of this Triton release and have this text in their evidence."""
        for lines in list(self._lines.get(shelf, {}).values()):
            if text in lines and f"\t{release}" in lines:
                yield from decode(shelf, lines)

    def excerpt(self, kernel: str) -> "Snapshot":
        part = Snapshot()
        part.problems = {shelf: text for shelf, text in self.problems.items() if shelf[0] == kernel}
        part._lines = {shelf: lines for shelf, lines in self._lines.items() if shelf[0] == kernel}
        return part

    def load(self, reader: "Reader") -> None:
        """Fetches the races of all its problems."""
        for shelf, text in self.problems.items():
            problems = list(dict.fromkeys(text.split("\n")))
            for start in range(0, len(problems), _PROBLEMS_PER_QUERY):
                self._keep(shelf, reader.lines_of(shelf, problems[start : start + _PROBLEMS_PER_QUERY]))

    def _keep(self, shelf: Shelf, lines: str) -> None:
        kept = self._lines.setdefault(shelf, {})
        for line in lines.split("\n"):
            problem = line[: line.find("\t")]
            kept[problem] = f"{kept[problem]}\n{line}" if problem in kept else line


class Reader:
    """The queries of a lookup, over one connection."""

    def __init__(self, connection: Any, location: Location) -> None:
        self._connection = connection
        self._join, self._mark = ("string_agg", "%s") if location.path is None else ("group_concat", "?")

    def count(self) -> int:
        return self._rows("SELECT count(*) FROM races")[0][0]

    def problems(self) -> dict[Shelf, str]:
        query = f"SELECT kernel, device_id, {self._join}(problem, '\n') FROM races GROUP BY kernel, device_id"
        found = {}
        for kernel, device_key, problems in self._rows(query):
            with contextlib.suppress(*rows.MALFORMED):
                found[kernel, rows.device_from(device_key)] = problems
        return found

    def lines_of(self, shelf: Shelf, problems: Sequence[str]) -> str:
        return self._lines(shelf, f"problem IN ({', '.join('?' * len(problems))})", problems)

    def lines_mentioning(self, shelf: Shelf, release: str, text: str) -> str:
        return self._lines(shelf, "triton LIKE ? AND evidence LIKE ? LIMIT 16", [f"{release}.%", f"%{text}%"])

    def _lines(self, shelf: Shelf, condition: str, values: Sequence[str]) -> str:
        lines = f"SELECT {_LINE} AS line FROM races WHERE kernel = ? AND device_id = ? AND {condition}"
        query = f"SELECT {self._join}(line, '\n') FROM ({lines}) AS found"
        return self._rows(query, shelf[0], rows.device_key(shelf[1]), *values)[0][0] or ""

    def _rows(self, query: str, *values: str) -> list[Any]:
        return self._connection.execute(query.replace("?", self._mark), values).fetchall()


@contextlib.contextmanager
def reading(location: Location) -> Iterator[Reader | None]:
    """None if the database has not been made yet."""
    with location.reporting("read"):
        if location.is_missing:
            yield None
        else:
            with contextlib.closing(location.connect(write=False)) as connection:
                yield Reader(connection, location) if has_tables(connection, location) else None


def read_snapshot(location: Location) -> Snapshot:
    snapshot = Snapshot()
    with reading(location) as reader:
        if reader:
            snapshot.problems = reader.problems()
            snapshot.load(reader)
    return snapshot


def count_races(location: Location) -> int:
    """Races are only ever added, so this tells cheaply whether a snapshot is out of date."""
    with reading(location) as reader:
        return reader.count() if reader else 0


@functools.lru_cache(_MAX_DECODED)
def decode(shelf: Shelf, lines: str) -> tuple[Race, ...]:
    """Passes over malformed lines. It is memoized because every new batch size asks for the same few neighbours."""
    races = []
    for line in lines.split("\n"):
        with contextlib.suppress(*rows.MALFORMED):
            row = dict(zip(_COLUMNS, line.split("\t"), strict=True))
            races.append(rows.race_from(row | {"kernel": shelf[0], "device_id": rows.device_key(shelf[1])}))
    return tuple(races)
