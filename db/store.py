"""Writes and reads results."""

import collections
import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from typing import Any, Literal, TypeVar

import sqlalchemy as sa

from . import location as locations
from . import models, rows
from .database import Database
from .location import Where, locate, uses_shipped
from .records import CLOCK_SKEW, Benchmark, DeviceId, Race, Run, SearchLog, canonical, now
from .tables import Record, checked, rows_of

_Record = TypeVar("_Record")

_LATEST_AHEAD = sa.select(sa.func.max(models.races.c.created)).where(
    *(models.races.c[name] == sa.bindparam(name) for name in ("kernel", "device_id", "problem")),
    models.races.c.created.between(sa.bindparam("now"), sa.bindparam("limit")),
)


class Store:
    """A database of results.

    Opening it creates or migrates the database, unless `read_only` or not `create`. Then an empty database, or a
    default one that does not exist yet, has no rows, and any other missing file raises FileNotFoundError.
    """

    def __init__(self, location: Where = None, *, read_only: bool = False, create: bool = True) -> None:
        self.location = locate(location)
        self.database = Database(self.location, read_only=read_only)
        migrates = create and not read_only
        if migrates:
            self.database.upgrade()
        elif self.location.is_missing and not self.location.is_default:
            raise FileNotFoundError(f"there is no database at {self.location}")
        self.has_tables = migrates or self.database.has_tables()

    def add(self, records: Iterable[Record]) -> None:
        """Keeps all the records or none. Adding one again changes nothing."""
        with self.database.transaction(write=True) as connection:
            self.add_within(connection, records)

    def add_within(self, connection: sa.Connection, records: Iterable[Record]) -> None:
        pending: dict[sa.Table, list[rows.Row]] = collections.defaultdict(list)
        for record in records:
            for table, row in rows_of(_dated_last(connection, record) if isinstance(record, Race) else record):
                pending[table].append(checked(table, row))
        for table in models.RESULTS:
            if pending[table]:
                connection.execute(self.database.insert(table).on_conflict_do_nothing(), pending[table])

    def devices(self) -> list[DeviceId]:
        return sorted(self._read(sa.select(models.devices), lambda row: rows.device_from(row["id"])))

    def runs(self) -> list[Run]:
        """Oldest first."""
        return self._read(sa.select(models.runs).order_by(models.runs.c.created, models.runs.c.id), rows.run_from)

    def races(self, *, kernel: str | None = None) -> list[Race]:
        """Oldest first."""
        query = _narrowed(sa.select(models.races), models.races, kernel=kernel)
        return sorted(self._read(query, rows.race_from), key=lambda race: (race.created, race.id))

    def benchmarks(self, *, run_id: str | None = None) -> list[Benchmark]:
        table = models.benchmarks
        query = _narrowed(sa.select(table), table, run_id=run_id)
        order = table.c.run_id, table.c.op, table.c.problem, table.c.role, table.c.name, table.c.id
        return self._read(query.order_by(*order), rows.benchmark_from)

    def searches(self, *, kernel: str | None = None, race_id: str | None = None) -> list[SearchLog]:
        """Trials, by the search that they belong to and in the order that they were given."""
        wanted = {"kernel": kernel, "id": race_id}
        # Searches are read first: one that is committed between the two reads is left out whole.
        found = self._read(_narrowed(sa.select(models.searches), models.searches, **wanted), rows.search_from)
        query = _narrowed(sa.select(models.trials).join(models.searches), models.searches, **wanted)
        trials = collections.defaultdict(list)
        ordered = query.order_by(*models.trials.primary_key)
        for search_id, trial in self._read(ordered, lambda row: (row["search_id"], rows.trial_from(row))):
            trials[search_id].append(trial)
        return [dataclasses.replace(search, trials=tuple(trials[search.id])) for search in found]

    def _read(self, query: sa.Select[Any], decode: Callable[[rows.Row], _Record]) -> list[_Record]:
        if not self.has_tables:
            return []
        records = []
        malformed = 0
        with self.database.transaction(write=False) as connection:
            result = connection.execute(query)
            names = list(result.keys())
            for values in result:
                try:
                    records.append(decode(dict(zip(names, values, strict=True))))
                except rows.MALFORMED:
                    malformed += 1
        if malformed:
            warnings.warn(f"tilefit: passing over {malformed} malformed rows of {self.location}", stacklevel=3)
        return records


def readable_stores(db: Where = None, shipped: bool | None = None) -> dict[Literal["user", "shipped"], Store]:
    """Those of the user's database and the shipped one that exist. By default `shipped` follows TILEFIT_SHIPPED."""
    wanted: dict[Literal["user", "shipped"], Where] = {"user": db}
    if uses_shipped() if shipped is None else shipped:
        wanted["shipped"] = locations.SHIPPED
    return {source: Store(where, read_only=True) for source, where in wanted.items() if not locate(where).is_missing}


def _dated_last(connection: sa.Connection, race: Race) -> Race:
    """The newest race decides, so a new one is dated after those of its problem from a host whose clock is ahead."""
    moment = now()
    subject = {"kernel": race.kernel, "device_id": rows.device_key(race.device), "problem": canonical(race.problem)}
    span = {"now": rows.timestamp(max(moment, race.created)), "limit": rows.timestamp(moment + CLOCK_SKEW)}
    ahead = connection.scalar(_LATEST_AHEAD, subject | span)
    with contextlib.suppress(*rows.MALFORMED):
        if ahead:
            return dataclasses.replace(race, created=datetime.fromisoformat(ahead) + timedelta(microseconds=1))
    return race


def _narrowed(query: sa.Select[Any], table: sa.Table, **wanted: str | None) -> sa.Select[Any]:
    return query.where(*(table.c[column] == value for column, value in wanted.items() if value is not None))
