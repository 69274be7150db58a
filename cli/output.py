"""How commands print: results on stdout, everything else on stderr. No text may steer the terminal."""

import itertools
import json
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from tilefit.db.records import printable

LONGEST_WORD = 60
"""A longer one may be broken across the lines of a cell."""

_PIPED_WIDTH = 120
_GAP = "  "


class _Column(NamedTuple):
    header: str
    cells: list[str]
    is_numeric: bool

    @property
    def least(self) -> int:
        """The width in which no name or number is broken."""
        return min(max(map(len, " ".join([self.header, *self.cells]).split()), default=1), LONGEST_WORD)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, default=str))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]], *, numeric: Iterable[str] = ()) -> None:
    """Cells are plain text, None is a dash, and the `numeric` columns are aligned right.

    Cells wrap between words. Columns that still do not fit go to further tables, which repeat those that name a row.
    """
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    right = set(numeric)
    columns = [_Column(header, column, header in right) for header, *column in zip(headers, *cells, strict=True)]
    names = list(itertools.takewhile(lambda column: not column.is_numeric, columns))
    tables = [list(names)]
    for column in columns[len(names) :]:
        if len(tables[-1]) > len(names) and _total(each.least for each in (*tables[-1], column)) > _line_width():
            tables.append(list(names))
        tables[-1].append(column)
    print("\n\n".join("\n".join(_lines(table)) for table in tables))


def _lines(columns: Sequence[_Column]) -> Iterator[str]:
    widths = _widths(columns)

    def wrapped(row: Sequence[str]) -> Iterator[str]:
        cells = (textwrap.wrap(cell, width, break_on_hyphens=False) for cell, width in zip(row, widths, strict=True))
        for line in itertools.zip_longest(*cells, fillvalue=""):
            texts = zip(line, widths, columns, strict=True)
            yield _GAP.join(f"{text:{'>' if each.is_numeric else '<'}{width}}" for text, width, each in texts).rstrip()

    yield from wrapped([column.header for column in columns])
    yield "─" * _total(widths)
    for row in zip(*(column.cells for column in columns), strict=True):
        yield from wrapped(row)


def _widths(columns: Sequence[_Column]) -> list[int]:
    """Headers wrap first, since that costs one line. Then the widest columns give way."""
    widths = [max(column.least, len(column.header), *map(len, column.cells)) for column in columns]
    if _total(widths) > _line_width():
        widths = [max([column.least, *map(len, column.cells)]) for column in columns]
    least = [column.least for column in columns]
    while _total(widths) > _line_width() and widths != least:
        widths[max(range(len(widths)), key=lambda at: (widths[at] > least[at], widths[at]))] -= 1
    return widths


def _total(widths: Iterable[int]) -> int:
    return sum(width + len(_GAP) for width in widths) - len(_GAP)


def print_text(text: str, indent: str = "") -> None:
    """In lines that fit."""
    wrapper = textwrap.TextWrapper(_line_width(), indent, f"{indent}  ", break_long_words=False, break_on_hyphens=False)
    print(wrapper.fill(printable(text)))


def _line_width() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else _PIPED_WIDTH


def note(message: str) -> None:
    print(printable(message, keep="\n\t"), file=sys.stderr, flush=True)


def microseconds(us: float | None) -> str | None:
    return None if us is None else f"{us:,.{2 if us < 100 else 0}f}"


def speed_up(other_us: float | None, us: float | None) -> str | None:
    return f"{other_us / us:.2f}×" if other_us and us else None
