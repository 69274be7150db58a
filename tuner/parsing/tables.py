"""Tables that a person typed or a spreadsheet saved."""

import csv
import io
import itertools
import logging
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .values import CUT_NUMBER, shown

_DELIMITERS = (",", ";", "\t", "|", " ")
_MAX_LINES_ABOVE_HEADER = 100
_BLANK = re.compile(r"[-–—]*|n/a", re.IGNORECASE)
_RULE = re.compile(r"[-–—=:+\s]*")
# A spreadsheet's #N/A or #REF! is no comment.
_COMMENT = re.compile(r"#(?!N/A$|[A-Z/0]+[!?]$)|//|```")
_TOTAL = re.compile(r"(grand |sub)?totals?:?", re.IGNORECASE)
# A legacy code page's no-break space arrives as U+FFFD.
_NUMBERS = {
    point: re.compile(
        rf"[+-]?[1-9]\d{{0,2}}([{group}'’\s\ufffd]\d{{3}})+([{point}]\d*)?"
        rf"|[+-]?(\d+([{point}]\d*)?|[{point}]\d+)([eE][+-]?\d+)?"
    )
    for point, group in (".,", ",.")
}

_logger = logging.getLogger(__name__)

Row = dict[str, str | None]
"""The cell of each named column, or None where the line ends before it."""


class Table(NamedTuple):
    columns: list[str]
    """The known ones. There are none if the text has no header."""
    rows: dict[int, Row]
    """By line number."""
    point: str
    """The decimal mark that goes with the delimiter: spreadsheets that write a comma separate with semicolons."""


def read_table(text: str, column_of: Callable[[str], str], is_known: Callable[[str], bool]) -> Table:
    """Each row under the header above it, without comments and totals. `column_of` gives a title's column."""
    lines = io.StringIO(text, newline=None).readlines()
    delimiter, main_line, main = _main_header(lines[:_MAX_LINES_ABOVE_HEADER], column_of, is_known)
    table = Table([], {}, "," if delimiter == ";" else ".")
    if not any(map(is_known, main)):
        return table

    def is_header(filled: list[str]) -> bool:
        """Whether it repeats the main header, or most of its cells are known titles."""
        titles = list(map(column_of, filled))
        if _COMMENT.match(filled[0]):  # Where the main header has a #, so may the others.
            is_style = bool(_COMMENT.match(lines[main_line - 1].lstrip()))
            return is_style and sum(map(is_known, titles)) >= max(2, sum(map(is_known, main)) - 1)
        if any(map(str.isdigit, filled)):
            return False
        return titles == list(filter(None, main)) or sum(map(is_known, titles)) > max(1, len(titles) / 2)

    header: list[str] = []
    untitled: set[int] = set()
    for line, last, cells in _split(lines, delimiter):
        if last > line and not _is_one_row(lines[line - 1 : last], delimiter, len(main)):
            raise ValueError(f"line {line} opens a quote and does not close it")
        if _RULE.fullmatch("".join(cells)):
            continue
        filled = list(filter(None, cells))
        if line == main_line or is_header(filled):
            header = list(map(column_of, cells))
            known = list(filter(is_known, header))
            if repeated := [column for column in known if known.count(column) > 1]:
                raise ValueError(f"line {line} has two columns for {repeated[0]}")
            table.columns.extend(column for column in known if column not in table.columns)
        elif _COMMENT.match(filled[0]):
            is_label = header and not any(map(is_known, header[cells.index(filled[0]) :][:1]))
            if is_label and re.match(r"#[^#\s]", filled[0]) and holds_numbers(filled[1:]):
                raise ValueError(
                    f"line {line} starts with {shown(filled[0])}, which may be a label or a comment; "
                    "remove the # to keep the row, or put a space after it to leave the row out"
                )
        elif _TOTAL.fullmatch(filled[0]):
            continue
        elif header:
            table.rows[line] = _row(line, cells, header, delimiter)
            # Before the first title they are row numbers, as pandas writes them.
            untitled |= {at + 1 for at, cell in enumerate(cells) if cell and not header[at] and any(header[:at])}
        elif holds_numbers(filled):
            raise ValueError(f"line {line} looks like a row, but is above the header on line {main_line}")
    if untitled:
        _logger.warning(f"ignoring column {', '.join(map(str, sorted(untitled)))}, which has no title")
    return table


def number_in(cell: str, point: str) -> int | float | None:
    """A cell's value, if it is a number with this decimal mark. The other mark separates thousands."""
    if not _NUMBERS[point].fullmatch(cell):
        return None
    number = float(re.sub(rf"[^\deE+\-{point}]", "", cell).replace(point, "."))
    return int(number) if number.is_integer() else number


def holds_numbers(cells: list[str]) -> bool:
    """Whether they are data rather than prose, even if they were typed with another delimiter."""
    pieces = [piece.strip() for cell in cells for piece in re.split(r"[,;\t|]", cell)]
    return sum(number_in(piece, ".") is not None for piece in pieces) >= (2 if len(pieces) <= 3 else 3)


def _row(line: int, cells: list[str], header: list[str], delimiter: str) -> Row:
    if any(cells[len(header) :]):
        raise ValueError(f"line {line} has more cells than its header")
    for pair in itertools.pairwise(cells if delimiter in ", " else ()):
        if CUT_NUMBER.fullmatch(",".join(pair)):
            marks = "commas" if delimiter == "," else "spaces"
            raise ValueError(f"line {line}: {marks} separate cells, so write {delimiter.join(pair)} without one")
    return {column: cell for column, cell in itertools.zip_longest(header, cells) if column}


def _split(lines: list[str], delimiter: str) -> Iterator[tuple[int, int, list[str]]]:
    """Each row's first and last line, and its stripped cells. A quote that is left open takes in an added line."""
    reader = csv.reader([*lines, ""], delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for written in reader:
            cells = (cell.strip().strip("\ufeff\u200b").strip() for cell in written)
            yield line, reader.line_num, ["" if _BLANK.fullmatch(cell) else cell for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line} is not a table's row, or opens a quote and does not close it: {error}") from None


def _is_one_row(lines: list[str], delimiter: str, columns: int) -> bool:
    """Whether a quoted cell holds these line breaks on purpose. A stray quote swallows the rows after it."""
    try:
        cells = next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return False
    broken = (cell for cell in cells if "\n" in cell)
    return not any(
        cell.count(delimiter) >= max(1, columns - 1) or holds_numbers(cell.partition("\n")[2].split(delimiter))
        for cell in broken
    )


def _main_header(
    lines: list[str], column_of: Callable[[str], str], is_known: Callable[[str], bool]
) -> tuple[str, int, list[str]]:
    """The delimiter, line and columns of the first row with the most known columns."""
    rows = ((each, line, list(map(column_of, cells))) for each in _DELIMITERS for line, _, cells in _split(lines, each))
    # A title in prose must not pass for a header whose delimiter is the space.
    candidates = (row for row in rows if row[0] != " " or all(map(is_known, filter(None, row[2]))))
    return max(candidates, key=lambda row: len(set(filter(is_known, row[2]))))
