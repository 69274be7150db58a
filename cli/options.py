"""The options that several commands share, apart from those that choose problems."""

from typing import Annotated

import typer

from tilefit.db.location import locate

from .output import note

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
TargetDevice = Annotated[
    str | None,
    typer.Option(
        "--device", metavar="NAME", help="Another GPU: one in the database, as in h100, or as in sm_90 or sm_90:114."
    ),
]
Timeout = Annotated[
    str | None,
    typer.Option("--timeout", metavar="TIME", help="How long one candidate may run. By default 10s on a GPU."),
]
Trials = Annotated[int, typer.Option(metavar="N", help="How many configs the search tries for each problem.")]
Sampler = Annotated[
    str, typer.Option(metavar="NAME", callback=lambda name: name.lower(), help="tilefit, tpe, random or exhaustive.")
]
Seed = Annotated[int, typer.Option(metavar="N", help="Seeds the search.")]


def warn_if_missing(db: str | None) -> None:
    """For commands that only read, to which a mistyped database would look empty."""
    if db and (location := locate(db)).is_missing:
        note(f"warning: there is no database at {location}")
