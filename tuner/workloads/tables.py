"""Tables that a person typed or a spreadsheet saved."""

import re
from collections.abc import Callable, Iterator

from .text import possible_headers, rows_of

_DELIMITERS = (",", ";", "\t", "|", " ")
_GROUPED_NUMBER = re.compile(r"[1-9]\d{0,2}([,.'’\s\ufffd])\d{3}(\1\d{3})*(?P<fraction>[.,]0{1,2})?")
_DECIMAL_COMMA = re.compile(r"\d+,\d+([eE][+-]?\d+)?")
_NOT_DATA = re.compile(r"#|//|```|(grand |sub)?totals?:?$", re.IGNORECASE)
_BLANK = re.compile(r"[-–—=:+]*|n/a", re.IGNORECASE)

Row = dict[str, str]


def read_table(text: str, column_of: Callable[[str], str], known: set[str]) -> Iterator[tuple[int, Row]]:
    """Each data row's line number and filled cells. The header is the first row with the most `known` columns."""
    delimiter, header_line, header = _find_header(text, column_of, known)
    for line, written in rows_of(text, delimiter):
        cells = _blanked(written)
        filled = [cell for cell in cells if cell]
        if line <= header_line or not filled or _NOT_DATA.match(filled[0]):
            continue
        if [column_of(cell) for cell in filled] == [column for column in header if column]:
            continue
        if any(cells[len(header) :]):
            raise ValueError(f"line {line} has more cells than the header on line {header_line}")
        named = ((column, cell) for column, cell in zip(header, cells, strict=False) if column and cell)
        yield line, {key: _plain(line, key, cell, delimiter) if key in known else cell for key, cell in named}


def _blanked(cells: list[str]) -> list[str]:
    return ["" if _BLANK.fullmatch(cell) else cell for cell in cells]


def _find_header(text: str, column_of: Callable[[str], str], known: set[str]) -> tuple[str, int, list[str]]:
    candidates = [
        (delimiter, line, [column_of(cell) for cell in _blanked(cells)])
        for delimiter, line, cells in possible_headers(text, _DELIMITERS)
    ]
    # A title in prose must not pass for a header whose delimiter is the space.
    candidates = [each for each in candidates if each[0] != " " or known.issuperset(filter(None, each[2]))]
    delimiter, line, header = max(candidates, key=lambda each: len(known.intersection(each[2])), default=("", 0, []))
    if not known.intersection(header):
        raise ValueError("it has no header row, such as op,m,n,k,count")
    for column in known.intersection(header):
        if header.count(column) > 1:
            raise ValueError(f"line {line} has two columns for {column}")
    return delimiter, line, header


def _plain(line: int, column: str, cell: str, delimiter: str) -> str:
    """A number without thousands separators and with a decimal point. Other cells are left alone."""
    if match := _GROUPED_NUMBER.fullmatch(cell):
        mark = match[1]
        may_be_decimal = (mark == "." or (mark == "," and delimiter == ";")) and not (match[2] or match["fraction"])
        # Only a count can have a fraction, so a size of 7.168 is in thousands.
        if may_be_decimal and (column == "count" or cell.endswith("000")):
            raise ValueError(
                f"line {line}: {column} is {cell}, whose {mark!r} may mark thousands or decimals; write plain digits"
            )
        return re.sub(r"\D", "", cell.removesuffix(match["fraction"] or ""))
    if _DECIMAL_COMMA.fullmatch(cell) and (column == "count" or re.search(r",0{1,2}$", cell)):
        return cell.replace(",", ".")
    if column != "problem" and re.fullmatch(r"\d+(\s*,\s*\d+)+", cell):
        raise ValueError(f"line {line}: {column} is {cell}, but a cell holds one number; give each its own row")
    return cell
