"""Which rows of which tables make up a record."""

from collections.abc import Sequence

import sqlalchemy as sa

from . import models, rows
from .records import Benchmark, Race, Run, SearchLog

Record = Run | Race | SearchLog | Benchmark
TableRow = tuple[sa.Table, rows.Row]


def rows_of(record: Record) -> Sequence[TableRow]:
    match record:
        case Run():
            return (models.devices, rows.device_row(record.device)), (models.runs, rows.run_row(record))
        case Race():
            return (models.devices, rows.device_row(record.device)), (models.races, rows.race_row(record))
        case SearchLog():
            trials = [(models.trials, rows.trial_row(record.id, *each)) for each in enumerate(record.trials)]
            return [(models.searches, rows.search_row(record)), *trials]
        case Benchmark():
            return [(models.benchmarks, rows.benchmark_row(record))]


def checked(table: sa.Table, row: rows.Row) -> rows.Row:
    """The row in its canonical spelling. Raises one of `rows.MALFORMED` if it could not be read back."""
    match table:
        case models.trials:
            return rows.trial_row(*rows.trial_key(row), rows.trial_from(row))
        case models.races:
            return rows.race_row(rows.race_from(row))
        case models.searches:
            return rows.search_row(rows.search_from(row))
        case models.benchmarks:
            return rows.benchmark_row(rows.benchmark_from(row))
        case models.runs:
            return rows.run_row(rows.run_from(row))
        case _:
            if row != (expected := rows.device_row(rows.device_from(row["id"]))):
                raise ValueError(f"the device's name, architecture and SM count are not those of its id {row['id']!r}")
            return expected
