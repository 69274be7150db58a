"""Gathers the commands, and turns their errors into one message and an exit code."""

import atexit
import contextlib
import gc
import importlib
import importlib.metadata
import os
import pkgutil
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from . import commands

_FAILED, _BAD_INPUT = 1, 2
_ALLOCATIONS_PER_COLLECTION = 200_000
_HELP_ORDER = ("ops", "tune", "bench", "explain", "shapes", "warmup", "replay", "report", "compare", "serve")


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
    found = [
        command
        for module in pkgutil.iter_modules(commands.__path__, f"{commands.__name__}.")
        for command in importlib.import_module(module.name).COMMANDS
    ]
    ranks = {name: rank for rank, name in enumerate(_HELP_ORDER)}
    for command in sorted(found, key=lambda each: ranks.get(getattr(each, "__name__", ""), len(ranks))):
        if isinstance(command, typer.Typer):
            app.add_typer(command)
        else:
            app.command()(command)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs a command and exits: with 2 for bad usage or input, with 1 for work that failed."""
    warnings.formatwarning = lambda message, *_, **__: f"warning: {str(message).removeprefix('tilefit: ')}\n"
    try:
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


def _fail(error: Exception, code: int) -> NoReturn:
    message = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
    print(f"error: {message}", file=sys.stderr)
    sys.exit(code)
