"""Writes a database's results to a file, without losing any that the file held."""

import shutil
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa

from . import jsonl, models
from .distill import distill
from .errors import DatabaseError, SetupError
from .files import replacing
from .location import locate
from .records import now
from .store import Store
from .transfer import export_lines, is_same, read, sqlite_header

SQLITE_SUFFIXES = (".sqlite", ".sqlite3", ".db")

_MEASURED = (models.races, models.benchmarks)


class Exported(NamedTuple):
    unit: str
    written: int
    backup: Path | None


def export(source: Store, target: Path) -> Exported:
    """Every row or the winners, by the suffix. An earlier file that holds anything more is first copied aside."""
    if target.suffix.lower() not in jsonl.SUFFIXES + SQLITE_SUFFIXES:
        raise ValueError(f"{target} must end in .jsonl (every result, as text) or .sqlite (the winners)")
    if is_same(source.location, locate(target.absolute())):
        raise ValueError(f"{target} is the database itself; export to another file")
    backup = None
    if target.is_file() and target.stat().st_size and _needs_backup(target, source):
        backup = target.with_name(f"{target.name}.{now():%Y%m%d-%H%M%S-%f}.backup")
        with replacing(backup) as partial:
            shutil.copy(target, partial)
    if target.suffix.lower() in jsonl.SUFFIXES:
        return Exported("rows", export_lines(source, target), backup)
    return Exported("races", len(distill([source.location], target)), backup)


def _needs_backup(target: Path, source: Store) -> bool:
    """Refuses a database that is in use, since whoever uses it would not look for a backup."""
    header = sqlite_header(target)
    # The mark of a write-ahead log, which the databases that we create have and exports lack.
    if header[18:19] == b"\2":
        raise ValueError(f"{target} is a working database, whose results would be lost; write to another file")
    try:
        held = {(table, row.get("id")) for table, row in read(locate(target.absolute()))}
    except SetupError as error:
        raise ValueError(f"{error}; write to another file") from None
    except (DatabaseError, ValueError):
        return True
    lacking = {each for each in held if each[0] in _MEASURED} - _measured_in(source)
    if lacking and header and any(table in (models.searches, models.benchmarks) for table, _ in held):
        raise ValueError(
            f"{target} has been tuned or benchmarked into, and {len(lacking):,} of its results would be lost; "
            "first add them with `tilefit db merge`, or write to another file"
        )
    return bool(lacking)


def _measured_in(store: Store) -> set[tuple[sa.Table, str]]:
    if not store.has_tables:
        return set()
    with store.database.transaction(write=False) as connection:
        return {(table, key) for table in _MEASURED for key in connection.scalars(sa.select(table.c.id))}
