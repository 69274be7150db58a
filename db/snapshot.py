"""A database's races in memory, kept as rows until a launch asks for one.

Rows are plain tuples of strings, which the garbage collector does not track. The database gathers many into each JSON
array that it sends, because SQLite's driver gives up the GIL at every row, which costs 5 ms beside a busy thread.
"""

import collections
import contextlib
import functools
import hashlib
import itertools
import json
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from . import rows
from .forking import delaying_forks
from .location import Location
from .records import DeviceId, Race
from .revision import has_tables

KernelKey = tuple[str, DeviceId]
"""A kernel's name and a device."""

RaceRow = tuple[str, ...]
"""The values of `_COLUMNS`."""

_COLUMNS = ("problem", "triton", "evidence", "id", "run_id", "created")
_PROBLEMS_PER_QUERY = 500
_MAX_DECODED = 2048


class Snapshot:
    def __init__(self, races: Iterable[Race] = ()) -> None:
        self._rows: dict[KernelKey, dict[str, tuple[RaceRow, ...]]] = collections.defaultdict(dict)
        found = collections.defaultdict(list)
        for race in races:
            found[race.kernel, race.device].append(operator.itemgetter(*_COLUMNS)(rows.race_row(race)))
        for key, each in found.items():
            self._keep(key, each)
        self.problems = {key: tuple(kept) for key, kept in self._rows.items()}
        """The canonical JSON of those that have a race."""

    def races(self, key: KernelKey, problem: str) -> Iterable[Race]:
        return decoded(key, self._rows[key].get(problem, ()))

    def mentioning(self, key: KernelKey, release: str, text: str) -> Iterable[Race]:
        """Races that may be of this Triton release and have this text in their evidence."""
        for found in list(self._rows[key].values()):
            if any(triton.startswith(release) and text in evidence for _, triton, evidence, *_ in found):
                yield from decoded(key, found)

    def excerpt(self, kernel: str) -> "Snapshot":
        part = Snapshot()
        part.problems = {key: problems for key, problems in self.problems.items() if key[0] == kernel}
        part._rows.update({key: self._rows[key] for key in part.problems})
        return part

    def load(self, reader: "Reader") -> None:
        """Fetches the races of all its problems."""
        for key, problems in self.problems.items():
            wanted = [problem for problem in dict.fromkeys(problems) if problem not in self._rows[key]]
            for start in range(0, len(wanted), _PROBLEMS_PER_QUERY):
                self._keep(key, reader.rows_of(key, wanted[start : start + _PROBLEMS_PER_QUERY]))

    def _keep(self, key: KernelKey, found: Iterable[RaceRow]) -> None:
        """`found` has all the rows of its problems. Another thread sees all of a problem's or none."""
        by_problem = itertools.groupby(sorted(found), operator.itemgetter(0))
        self._rows[key].update({problem: tuple(each) for problem, each in by_problem})


class Reader:
    """The queries of a lookup, over one connection."""

    def __init__(self, connection: Any, location: Location) -> None:
        self._connection = connection
        self._is_server = location.path is None
        self._gather, self._array, self._mark = (
            ("json_agg", "json_build_array", "%s") if self._is_server else ("json_group_array", "json_array", "?")
        )

    def digest(self) -> str:
        """Races never change, so their ids tell one set from another. A server sends only their hash."""
        ids = "md5(string_agg(id, ''))" if self._is_server else "group_concat(id)"
        ((found,),) = self._fetch(f"SELECT {ids} FROM (SELECT id FROM races ORDER BY id) AS ordered")
        return hashlib.sha256(repr(found).encode()).hexdigest()

    def problems(self) -> dict[KernelKey, tuple[str, ...]]:
        gathered = _as_text(f"{self._gather}({_as_text('problem')})")
        found = {}
        for kernel, device, problems in self._fetch(f"SELECT kernel, device_id, {gathered} FROM races GROUP BY 1, 2"):
            with contextlib.suppress(*rows.MALFORMED):
                found[kernel, rows.device_from(device)] = tuple(json.loads(problems))
        return found

    def rows_of(self, key: KernelKey, problems: Sequence[str]) -> tuple[RaceRow, ...]:
        return self._rows(key, f"problem IN ({', '.join('?' * len(problems))})", problems)

    def rows_mentioning(self, key: KernelKey, release: str, text: str) -> tuple[RaceRow, ...]:
        return self._rows(key, "triton LIKE ? AND evidence LIKE ? LIMIT 16", [f"{release}.%", f"%{text}%"])

    def _rows(self, key: KernelKey, condition: str, values: Sequence[str]) -> tuple[RaceRow, ...]:
        gathered = _as_text(f"{self._gather}({self._array}({', '.join(map(_as_text, _COLUMNS))}))")
        query = f"SELECT {gathered} FROM (SELECT * FROM races WHERE kernel = ? AND device_id = ? AND {condition}) AS r"
        ((found,),) = self._fetch(query, key[0], rows.device_key(key[1]), *values)
        return tuple(map(tuple, json.loads(found or "[]")))

    def _fetch(self, query: str, *values: str) -> list[Any]:
        return self._connection.execute(query.replace("?", self._mark), values).fetchall()


def _as_text(expression: str) -> str:
    """SQLite lets any column hold a blob, and one blob would fail a whole JSON array."""
    return f"CAST({expression} AS TEXT)"


@contextlib.contextmanager
def reading(location: Location) -> Iterator[Reader | None]:
    """None if the database has not been made yet."""
    with delaying_forks(), location.reporting("read"):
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


def digest_of_races(location: Location) -> str | None:
    """Tells cheaply whether a snapshot is out of date. None if the database has not been made yet."""
    with reading(location) as reader:
        return reader.digest() if reader else None


@functools.lru_cache(_MAX_DECODED)
def decoded(key: KernelKey, found: tuple[RaceRow, ...]) -> tuple[Race, ...]:
    """Passes over malformed rows. It is memoized because every new batch size asks for the same few neighbours."""
    races = []
    for values in found:
        row = dict(zip(_COLUMNS, values, strict=True), kernel=key[0], device_id=rows.device_key(key[1]))
        with contextlib.suppress(*rows.MALFORMED):
            races.append(rows.race_from(row))
    return tuple(races)
