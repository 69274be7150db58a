"""Recorded timings: a table with `problem.*` and `knob.*` columns and `us`, which is empty for a failed config."""

import itertools
import math
import re
import statistics
from pathlib import Path
from typing import Any

from ..workloads.text import MIB, possible_headers, read_text, rows_of

Frozen = tuple[tuple[str, Any], ...]
"""A problem or a config, as a key."""
Timings = dict[Frozen, float | None]
"""The time of each of a problem's valid configs."""

_COLUMN = re.compile(r"(problem|knob)\s*\.\s*(.+)", re.IGNORECASE)
_DELIMITERS = ",;\t|"
_MAX_BYTES = 64 * MIB
_FAILED = {"", "-", "nan", "na", "n/a", "#n/a", "null", "none", "inf"}
_NOTE = re.compile(r"#|([-=:\s]+|(grand |sub)?total:?|average)$", re.IGNORECASE)
_NUMBER_AND_UNIT = re.compile(r"\d+\s+[^\W\d]+")
_NUMBERS = {
    point: re.compile(rf"[+-]?([1-9]\d{{0,2}}([{group}'’\s]\d{{3}})+|\d+|(?=.\d))([{point}]\d*)?(e[+-]?\d+)?", re.I)
    for point, group in (".,", ",.")
}


def read_recording(path: Path) -> dict[Frozen, Timings]:
    """The problems in file order. A config that is recorded several times gets its median, unless it ever failed."""
    try:
        return _parse(read_text(path, _MAX_BYTES))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _parse(text: str) -> dict[Frozen, Timings]:
    delimiter, header_line, header = _find_header(text)
    rows = [
        (line, cells)
        for line, cells in rows_of(text, delimiter)
        if line > header_line and _holds_data(cells) and list(map(_column, cells)) != header
    ]
    if not rows:
        raise ValueError("it has no rows under its header")
    timed = header.index(("us", ""))
    for line, cells in rows:
        if any(cells[len(header) :]) or any(header[len(cells) :]):
            raise ValueError(f"line {line} has {len(cells)} cells, but the header has {len(header)}")
    point = _decimal_point([cells[timed] for _, cells in rows], delimiter)

    samples: dict[Frozen, dict[Frozen, list[float | None]]] = {}
    for line, cells in rows:
        filled = [
            (*column, _value(cell, point)) for column, cell in zip(header, cells, strict=False) if column and cell
        ]
        problem, config = (
            tuple((key, value) for of, key, value in filled if of == kind) for kind in ("problem", "knob")
        )
        if united := next(filter(_NUMBER_AND_UNIT.fullmatch, itertools.compress(cells, header)), None):
            raise ValueError(f"line {line}: write {united!r} as a plain number")
        if not config:
            raise ValueError(f"line {line} has no knob values")
        if not problem and any(column and column[0] == "problem" for column in header):
            raise ValueError(f"line {line} has no problem values")
        samples.setdefault(problem, {}).setdefault(config, []).append(_time(line, cells[timed], point))
    return {
        problem: {config: statistics.median(filter(None, us)) if all(us) else None for config, us in configs.items()}
        for problem, configs in samples.items()
    }


def _holds_data(cells: list[str]) -> bool:
    """A note is a comment, a rule, a total, or words that are alone on their line."""
    filled = list(filter(None, cells))
    return bool(filled) and not _NOTE.match(filled[0]) and (len(filled) > 1 or filled[0][0].isdigit())


def _column(title: str) -> tuple[str, str] | None:
    """The kind and key of a column that we read."""
    if match := _COLUMN.fullmatch(title):
        return match[1].lower(), match[2]
    return ("us", "") if title.lower() in ("us", "µs", "μs") else None


def _find_header(text: str) -> tuple[str, int, list[tuple[str, str] | None]]:
    headers = ((each, line, list(map(_column, cells))) for each, line, cells in possible_headers(text, _DELIMITERS))
    delimiter, line, header = max(headers, key=lambda found: sum(map(bool, found[2])), default=("", 0, []))
    columns = list(filter(None, header))
    kinds = {kind for kind, _ in columns}
    if missing := [name for kind, name in (("knob", "`knob.*`"), ("us", "`us`")) if kind not in kinds]:
        raise ValueError(
            f"it has no {' or '.join(missing)} column; a recording's header is like problem.m,knob.BLOCK,us"
        )
    for column in columns:
        if columns.count(column) > 1:
            raise ValueError(f"line {line} has two columns for {'.'.join(filter(None, column))}")
    return delimiter, line, header


def _decimal_point(times: list[str], delimiter: str) -> str:
    """The mark under which most times are numbers. Spreadsheets that write a decimal comma separate with semicolons."""
    return max(
        ",." if delimiter == ";" else ".,", key=lambda point: sum(_number(us, point) is not None for us in times)
    )


def _number(cell: str, point: str) -> int | float | None:
    if not _NUMBERS[point].fullmatch(cell):
        return None
    number = float(re.sub(rf"[^\deE+\-{point}]", "", cell).replace(point, "."))
    return int(number) if number.is_integer() else number


def _value(cell: str, point: str) -> Any:
    number = _number(cell, point)
    return {"true": True, "false": False}.get(cell.lower(), cell) if number is None else number


def _time(line: int, cell: str, point: str) -> float | None:
    if cell.lower() in _FAILED:
        return None
    us = _number(cell, point)
    if us is None or not 0 < us < math.inf:
        raise ValueError(f"line {line}: us must be a positive number, or empty for a failed config; got {cell[:40]!r}")
    return float(us)
