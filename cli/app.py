"""Gathers the commands, and turns their errors into one message and an exit code."""

import atexit
import contextlib
import gc
import importlib.metadata
import itertools
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from tilefit.db.records import printable

from .commands import db
from .commands.bench import bench
from .commands.compare import compare
from .commands.engine_configs import engine_configs
from .commands.estimate import estimate
from .commands.explain import explain
from .commands.ops import ops
from .commands.replay import replay
from .commands.report import report
from .commands.run import run as run_command
from .commands.serve import serve
from .commands.shapes import shapes
from .commands.tune import tune
from .commands.warmup import warmup
from .output import note

_FAILED, _BAD_INPUT = 1, 2
_ALLOCATIONS_PER_COLLECTION = 200_000
_PASSWORD = re.compile(r"postgres\S*[:/]\S*:\S*@|\bpassword=", re.IGNORECASE)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tilefit {importlib.metadata.version('tilefit')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Tune and benchmark the Triton kernels of quantized LLM inference."""


def build_app() -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode="markdown",
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    # In the order of `--help`.
    app.command(context_settings={"allow_interspersed_args": False})(run_command)
    for each in (ops, tune, bench, estimate, explain, shapes, warmup, replay, report, compare, serve, engine_configs):
        app.command()(each)
    app.add_typer(db.app)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command and exits: with 2 for bad usage or input, with 1 for work that failed."""
    warnings.formatwarning = _format_warning
    try:
        _refuse_stray_password(sys.argv[1:] if arguments is None else arguments)
        build_app()(arguments, prog_name="tilefit")
    except (ValueError, FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        _fail(error, _BAD_INPUT)
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_FAILED)
    except (RuntimeError, OSError) as error:
        _fail(error, _FAILED)


def run() -> NoReturn:
    """`main` as a process of its own, without the time that collecting and undoing PyTorch's imports would take."""
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    code = 0
    try:
        main()
    except SystemExit as end:
        if not isinstance(end.code, int | None):
            raise
        code = end.code or 0
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(BrokenPipeError):
            stream.flush()
    os._exit(code)


def _refuse_stray_password(arguments: Sequence[str]) -> None:
    """Anywhere but in a database's place, it would be quoted in an error or become a file's name."""
    if "run" in arguments[:1]:
        arguments = list(itertools.takewhile("--".__ne__, arguments))  # The rest is another program's.
    takes_urls = "compare" in arguments[:1] or {"merge", "import"} & set(arguments[1:2])
    for previous, word in itertools.pairwise(["", *arguments]):
        is_in_place = previous == "--db" or word.startswith("--db=") or (takes_urls and not word.startswith("-"))
        if _PASSWORD.search(word) and not is_in_place:
            raise ValueError("an argument holds a password; a database's URL goes after --db")


def _format_warning(message: Warning | str, *_: object, **__: object) -> str:
    return printable(f"warning: {str(message).removeprefix('tilefit: ')}\n", keep="\n\t")


def _fail(error: Exception, code: int) -> NoReturn:
    message = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
    note(f"error: {message}")
    sys.exit(code)
