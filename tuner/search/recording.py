"""Recorded timings: a table with `problem.*` and `knob.*` columns and `us`, which is empty for a failed config."""

import difflib
import logging
import math
import re
import statistics
from pathlib import Path
from typing import Any

from ..parsing.tables import Row, holds_numbers, number_in, read_table
from ..parsing.text import MIB, read_text
from ..parsing.values import located, shown

Frozen = tuple[tuple[str, Any], ...]
"""A problem or a config, as a key."""
Timings = dict[Frozen, float | None]
"""The time of each of a problem's valid configs."""

_COLUMN = re.compile(r"(problem|knob)\s*\.\s*(.+)", re.IGNORECASE)
_MAX_BYTES = 64 * MIB
_FAILED = {"", "nan", "na", "#n/a", "null", "none", "inf"}
# A number with a unit, a spreadsheet's error, or text with a control character.
_NOT_A_VALUE = re.compile(r"\d+\s+[^\W\d]+|#[A-Z/0]+[!?]|[^\x00-\x1f]*[\x00-\x1f].*", re.DOTALL)
_TITLE = re.compile(r"([a-z]+)[\W_]+(\w.*)", re.IGNORECASE)

_logger = logging.getLogger(__name__)


def read_recording(path: Path) -> dict[Frozen, Timings]:
    """The problems in file order. A config that is recorded several times gets its median, unless it ever failed."""
    with located(path):
        return _parse(read_text(path, _MAX_BYTES))


def _parse(text: str) -> dict[Frozen, Timings]:
    table = read_table(text, _column, lambda column: column == "us" or column.startswith(("problem.", "knob.")))
    kinds = {column.partition(".")[0] for column in table.columns}
    if missing := [name for kind, name in (("knob", "`knob.*`"), ("us", "`us`")) if kind not in kinds]:
        raise ValueError(
            f"it has no {' or '.join(missing)} column; a recording's header is like problem.m,knob.BLOCK,us"
        )
    rows = {line: row for line, row in table.rows.items() if not _is_remark(row)}
    if not rows:
        raise ValueError("it has no rows under its header")
    for title in {title for row in rows.values() for title in row}.difference(table.columns):
        _report_misspelt(title)
    point = _decimal_point({line: row.get("us") or "" for line, row in rows.items()}, table.point)

    samples: dict[Frozen, dict[Frozen, list[float | None]]] = {}
    for line, row in rows.items():
        if absent := [key for key in table.columns if row.get(key, None if key == "us" else "") is None]:
            raise ValueError(f"line {line} has no cell for {absent[0]}")
        cells = {column: cell for column in table.columns if (cell := row.get(column))}
        if odd := next(filter(_NOT_A_VALUE.fullmatch, (cells[key] for key in cells if key != "us")), None):
            raise ValueError(f"line {line}: write {shown(odd)} as a plain number or word")
        problem, config = _values(cells, "problem.", point), _values(cells, "knob.", point)
        if not config:
            raise ValueError(f"line {line} has no knob values")
        if not problem and "problem" in kinds:
            raise ValueError(f"line {line} has no problem values")
        samples.setdefault(problem, {}).setdefault(config, []).append(_time(line, cells.get("us", ""), point))
    return {
        problem: {config: statistics.median(filter(None, us)) if all(us) else None for config, us in configs.items()}
        for problem, configs in samples.items()
    }


def _is_remark(row: Row) -> bool:
    """Whether it is an average, or words that are alone on their line."""
    first, *rest = [cell for cell in row.values() if cell] or [""]
    return first.lower() == "average" or not (rest or first[:1].isdigit() or holds_numbers([first]))


def _column(title: str) -> str:
    if match := _COLUMN.fullmatch(title):
        return f"{match[1].lower()}.{match[2]}"
    return "us" if title.lower() in ("us", "µs", "μs") else title


def _report_misspelt(title: str) -> None:
    """Ignoring a knob's column would merge its configs, as if they were repeats."""
    match = _TITLE.match(title)
    if match and (meant := difflib.get_close_matches(match[1].lower(), ("problem", "knob"), cutoff=0.75)):
        message = f"the column {shown(title)} is not read; is it meant to be {meant[0]}.{match[2]}?"
        if "." in title:
            raise ValueError(message)
        _logger.warning(message)


def _decimal_point(times: dict[int, str], usual: str) -> str:
    """The mark under which most times are numbers. Where that is in doubt, no time may hold the other mark."""
    other = "." if usual == "," else ","
    readable = {point: sum(number_in(us, point) is not None for us in times.values()) for point in (usual, other)}
    point = max(readable, key=readable.__getitem__)
    # Among decimal commas, a point may be a typed decimal one, unless some time has both marks.
    has_doubtful_points = point == "," and not any("." in us and "," in us for us in times.values())
    if readable[usual] == readable[other] or has_doubtful_points:
        mark = "." if point == "," else ","
        for line, us in times.items():
            if mark in us and None not in (number_in(us, "."), number_in(us, ",")):
                raise ValueError(
                    f"line {line}: us is {us}, whose {mark!r} may mark thousands or decimals; "
                    f"write decimals with {point!r}, and thousands without a mark"
                )
    return point


def _values(cells: dict[str, str], prefix: str, point: str) -> Frozen:
    return tuple(
        (key.removeprefix(prefix), _value(cell, point)) for key, cell in cells.items() if key.startswith(prefix)
    )


def _value(cell: str, point: str) -> Any:
    number = number_in(cell, point)
    return {"true": True, "false": False}.get(cell.lower(), cell) if number is None else number


def _time(line: int, cell: str, point: str) -> float | None:
    if cell.lower() in _FAILED:
        return None
    us = number_in(cell, point)
    if us is None or not 0 < us < math.inf:
        raise ValueError(f"line {line}: us must be a positive number, or empty for a failed config; got {cell[:40]!r}")
    return float(us)
