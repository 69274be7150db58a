"""The text form of a database: a header, a line for each row, and a last line by which a cut-off file is noticed."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from . import models, rows
from .records import canonical
from .tables import TableRow, checked

FORMAT = "tilefit-export"
VERSION = 1
SUFFIXES = (".jsonl", ".ndjson")

_END = {"end": FORMAT}
_MAX_LINE = 1 << 22
_TABLES = {table.name: table for table in models.RESULTS}
_NESTED = {table: [each.name for each in table.c if each.info.get("json")] for table in models.RESULTS}


def write(path: Path, table_rows: Iterable[TableRow]) -> int:
    count = 0
    with path.open("w", encoding="utf-8") as file:
        print(json.dumps({"format": FORMAT, "version": VERSION}), file=file)
        for table, row in table_rows:
            nested = {name: json.loads(row[name]) for name in _NESTED[table] if row[name] is not None}
            values = {column.name: nested.get(column.name, row[column.name]) for column in table.c}
            print(json.dumps({"table": table.name, **values}), file=file)
            count += 1
        print(json.dumps(_END), file=file)
    return count


def read(path: Path) -> Iterator[TableRow]:
    lines = _objects(path)
    _check_header(path, next(lines, (1, None))[1])
    return _rows(path, lines)


def _check_header(path: Path, header: Any) -> None:
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise ValueError(f"{path} is neither an SQLite database nor a file that `tilefit db export` wrote")
    if header.get("version") != VERSION:
        found = f"{header.get('version')!r:.20}"
        raise ValueError(f"{path} has format version {found}, and this tilefit reads {VERSION}; upgrade tilefit")


def _objects(path: Path) -> Iterator[tuple[int, Any]]:
    """Each line's number and value. That of a line which is not JSON is the error."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE), ""), 1):
            if line.strip():
                try:
                    yield number, json.loads(line)
                except (ValueError, RecursionError):
                    yield number, ValueError("it is not JSON, or is cut off")


def _rows(path: Path, lines: Iterator[tuple[int, Any]]) -> Iterator[TableRow]:
    last = None
    for number, value in lines:
        try:
            if isinstance(value, dict) and "format" in value:
                _check_header(path, value)  # Exports may be concatenated.
                if last != _END:
                    raise ValueError("the export above this line is cut off")
            elif value != _END:
                yield _row(value)
        except rows.MALFORMED as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{path}, line {number}: {reason}") from None
        last = value
    if last != _END:
        raise ValueError(f"{path} is cut off: its last line should be {json.dumps(_END)}")


def _row(value: Any) -> TableRow:
    if isinstance(value, ValueError):
        raise value
    if not isinstance(value, dict) or value.get("table") not in _TABLES:
        raise ValueError(f"expected an object whose `table` is one of {', '.join(_TABLES)}")
    table = _TABLES[value["table"]]
    row = {column.name: value.get(column.name) if column.nullable else value[column.name] for column in table.c}
    row |= {name: canonical(row[name]) for name in _NESTED[table] if row[name] is not None}
    return table, checked(table, row)
