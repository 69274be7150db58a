"""Moves results between databases and files."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from . import jsonl, models, rows
from .files import replacing
from .location import Location, Where, locate
from .store import Store
from .tables import TableRow, checked

_BATCH = 2000
_SQLITE_MAGIC = b"SQLite format 3\0"


def merge(sources: Sequence[Where], into: Where) -> dict[str, int]:
    """Adds all that databases or exports hold, in one transaction. Returns how many rows each table gained."""
    others = [location for location in map(locate, sources) if not is_same(location, locate(into))]
    streams = [read(location) for location in others]
    target = Store(into)
    with target.database.transaction(write=True) as connection:
        gained = {table.name: 0 for table in models.RESULTS}
        for location, stream in zip(others, streams, strict=True):
            for table, run in itertools.groupby(stream, key=lambda each: each[0]):
                while batch := [row for _, row in itertools.islice(run, _BATCH)]:
                    insert = (
                        target.database.insert(table).on_conflict_do_nothing().execution_options(preserve_rowcount=True)
                    )
                    try:
                        gained[table.name] += connection.execute(insert, batch).rowcount
                    except sa.exc.IntegrityError:
                        raise ValueError(
                            f"{location} has {table.name} of a device, run or search that it does not hold before them"
                        ) from None
    return gained


def read(source: Location) -> Iterator[TableRow]:
    """The checked rows of a database or an export. A source that cannot be opened fails here, not when iterated."""
    if source.path is not None:
        if source.is_missing:
            raise FileNotFoundError(f"there is no file {source}")
        if not sqlite_header(source.path):
            return jsonl.read(source.path)
    return _rows_in(Store(source, read_only=True))


def export_lines(source: Store, target: Path) -> int:
    """Writes every result as sorted JSON Lines, and returns how many rows that is."""
    with replacing(target) as partial:
        return jsonl.write(partial, _rows_in(source))


def is_same(first: Location, second: Location) -> bool:
    if first.path and second.path:
        return os.path.realpath(first.path) == os.path.realpath(second.path)
    return first.name == second.name


def sqlite_header(path: Path) -> bytes:
    """Empty for any other kind of file."""
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        header = file.read(100)
    return header if header.startswith(_SQLITE_MAGIC) else b""


def _rows_in(store: Store) -> Iterator[TableRow]:
    if not store.has_tables:
        return
    with store.database.transaction(write=False) as connection:
        for table in models.RESULTS:
            query = sa.select(table).order_by(*_order(table, store.location))
            for row in connection.execute(query.execution_options(yield_per=_BATCH)).mappings():
                try:
                    yield table, checked(table, dict(row))
                except rows.MALFORMED as error:
                    key = ", ".join(f"{column.name} {row[column.name]!r:.40}" for column in table.primary_key)
                    raise store.location.error(
                        "read", f"its {table.name} row with {key} is malformed: {error}"
                    ) from None


def _order(table: sa.Table, location: Location) -> Iterable[sa.ColumnElement[Any]]:
    """By subject, so that a diff keeps a problem's rows together, and by bytes, so that every database agrees."""
    subject = [table.c[name] for name in ("kernel", "problem", "created") if name in table.c]
    for column in [*subject, *table.primary_key]:
        yield column.collate("C") if location.path is None and isinstance(column.type, sa.Text) else column
