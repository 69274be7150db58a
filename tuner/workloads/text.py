"""Reads the text of a user's file, and its rows if it is a table."""

import csv
import io
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

MIB = 1 << 20

_MAX_LINES_ABOVE_HEADER = 100


def read_text(path: Path, limit: int) -> str:
    with open(path, "rb") as file:
        data = file.read(limit + 1)
    require_small(len(data), limit)
    # Only titles and notes go beyond ASCII, so a legacy code page costs nothing that is read.
    return data.decode(json.detect_encoding(data), errors="replace")


def require_small(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"it is larger than the limit of {limit // MIB} MiB")


def rows_of(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's line number and stripped cells."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, [cell.strip().strip("\ufeff\u200b").strip() for cell in cells]
    except csv.Error as error:
        raise ValueError(f"it is not a valid table: {error}") from None


def possible_headers(text: str, delimiters: Iterable[str]) -> Iterator[tuple[str, int, list[str]]]:
    """The top rows under each delimiter: the delimiter, the line number and the cells."""
    top = "".join(itertools.islice(io.StringIO(text, newline=None), _MAX_LINES_ABOVE_HEADER))
    return ((delimiter, line, cells) for delimiter in delimiters for line, cells in rows_of(top, delimiter))
