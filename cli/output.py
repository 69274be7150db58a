"""The options that commands share, and how they print: results on stdout, everything else on stderr."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

Database = Annotated[
    str | None,
    typer.Option(
        "--db",
        metavar="PATH|URL",
        help="An SQLite file or an SQLAlchemy URL. By default TILEFIT_DB, or a file in your data folder.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]
Imports = Annotated[
    list[str] | None,
    typer.Option("--import", metavar="MODULE", help="A module or .py file that registers kernels of your own."),
]

_UNWRAPPED_WIDTH = 10_000


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2, default=str))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]], *, numeric: Iterable[str] = ()) -> None:
    """Cells are plain text, None is a dash, and the `numeric` columns are aligned right. Piped rows never wrap."""
    right = set(numeric)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(Text(header), justify="right" if header in right else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text("-" if cell is None else str(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else _UNWRAPPED_WIDTH).print(table)


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
