"""Workload files: tells recordings from lists of problems, and finds the entries in a table, JSON or YAML."""

import io
import re
from collections.abc import Iterator
from pathlib import Path

from tilefit.kernels.core.registry import Target
from tilefit.kernels.traffic import log

from ..parsing.documents import load_json, load_yaml
from ..parsing.tables import number_in, read_table
from ..parsing.text import MIB, read_text, require_small
from ..parsing.values import located, powers_of_two
from .entries import Entry, column_of, known_columns, listed_jobs, unwrapped
from .jobs import Job
from .traffic import recorded_jobs

_MAX_RECORDING_BYTES = 64 * MIB
_MAX_LIST_BYTES = 8 * MIB
_RECORDING = re.compile(rf'\s*\{{.{{0,100}}"{log.FORMAT}"')
_JSON_LINES = re.compile(r"\s*\{[^\r\n]*\}[ \t]*[\r\n]\s*\{")


def read_workload(path: Path, default: Target | None = None) -> list[Job]:
    """The jobs in a file. Entries that name no operator are for `default`."""
    if not path.exists():
        raise FileNotFoundError(f"the workload {path} does not exist")
    with located(path):
        text = read_text(path, _MAX_RECORDING_BYTES)
        if _RECORDING.match(text):
            jobs = recorded_jobs(text)
        else:
            require_small(len(text), _MAX_LIST_BYTES)
            jobs = listed_jobs(_entries(text, path.suffix.lower()), default)
        if not jobs:
            raise ValueError("it holds no problems")
    return jobs


def _entries(text: str, suffix: str) -> Iterator[Entry]:
    if text.startswith("PK\x03\x04") or suffix in (".xls", ".xlsx", ".ods", ".numbers"):
        raise ValueError("it is a workbook or an archive; save the sheet as CSV")
    if not text.strip():
        return
    if suffix in (".yaml", ".yml"):
        documents, lines = load_yaml(text)
        for document in documents:
            for op, each in unwrapped(document):
                places = {column_of(key): f"line {line}" for key, line in lines.get(id(each), {"": 1}).items()}
                yield Entry(places[""], op, each, places)
    elif _JSON_LINES.match(text):
        for number, line in enumerate(io.StringIO(text, newline=None), 1):
            with located(place := f"line {number}"):
                document = load_json(line.rstrip()) if line.strip() else []
            yield from (Entry(place, op, each) for op, each in unwrapped(document))
    elif suffix in (".json", ".jsonl") or (suffix != ".csv" and text.lstrip()[0] in "[{"):
        yield from (Entry(f"entry {number}", *each) for number, each in enumerate(unwrapped(load_json(text)), 1))
    else:
        yield from _table_entries(text)


def _table_entries(text: str) -> Iterator[Entry]:
    known = known_columns()
    table = read_table(text, column_of, known.__contains__)
    if not table.columns:
        raise ValueError("it has no header row, such as op,m,n,k,count")
    for line, row in table.rows.items():
        with located(place := f"line {line}"):
            cells = {key: _plain(key, cell, table.point) if key in known else cell for key, cell in row.items() if cell}
        yield Entry(place, None, cells)


def _plain(column: str, cell: str, point: str) -> str | float:
    """A cell's number, whatever marks it is written with. Other cells are left alone."""
    if cell.isdigit() or column == "problem":
        return cell
    values = {number for mark in ".," if (number := number_in(cell, mark)) is not None}
    if column != "count":  # Only a count can have a fraction, so a size of 7.168 is in thousands.
        values = {number for number in values if isinstance(number, int) and "e" not in cell.lower()}
    if len(values) > 1 and (mark := "." if "." in cell else ",") in (".", point):
        raise ValueError(f"{column} is {cell}, whose {mark!r} may mark thousands or decimals; write plain digits")
    if re.fullmatch(r"\d+(\s*,\s*\d+)+", cell) and (not values or (column == "m" and powers_of_two(cell))):
        raise ValueError(f"{column} is {cell}, but a cell holds one number; give each its own row")
    return max(values) if values else cell
