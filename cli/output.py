"""How commands print: results on stdout, everything else on stderr. No text may steer the terminal."""

import json
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tilefit.db.records import printable

_UNWRAPPED_WIDTH = 10_000
_PIPED_WIDTH = 120
_GAP = 2


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, default=str))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]], *, numeric: Iterable[str] = ()) -> None:
    """Cells are plain text, None is a dash, and the `numeric` columns are aligned right. Piped rows never wrap."""
    right = set(numeric)
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    least_width = 0
    for header, *column in zip(headers, *cells, strict=True):
        # On a narrow terminal, lines break between words and never inside a name or a number.
        longest = max(map(len, " ".join([header, *column]).split()), default=1)
        table.add_column(Text(header), justify="right" if header in right else "left", min_width=longest)
        least_width += longest + _GAP
    for row in cells:
        table.add_row(*map(Text, row))
    width = max(Console().width, least_width) if sys.stdout.isatty() else _UNWRAPPED_WIDTH
    Console(width=width).print(table, crop=False)


def print_text(text: str) -> None:
    """Prose, in lines that fit."""
    print(textwrap.fill(printable(text), _PIPED_WIDTH, break_long_words=False, break_on_hyphens=False))


def note(message: str) -> None:
    print(printable(message, keep="\n\t"), file=sys.stderr, flush=True)


def microseconds(us: float | None) -> str | None:
    return None if us is None else f"{us:,.{2 if us < 100 else 0}f}"


def speed_up(other_us: float | None, us: float | None) -> str | None:
    return f"{other_us / us:.2f}×" if other_us and us else None
