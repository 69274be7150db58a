"""`tilefit run`."""

import os
import shutil
import signal
import site
from pathlib import Path
from typing import Annotated

import typer

from tilefit.db.location import locate
from tilefit.tuner.autotune.startup import LOOKUP, TUNE, VARIABLE

from ..options import Database

_STARTUP_FILE = "tilefit.pth"


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND", help="The program, as in python app.py.")],
    tune: Annotated[
        bool, typer.Option("--tune", help="Tune each key that the database lacks, at its first call.")
    ] = False,
    db: Database = None,
) -> None:
    """Run a program, unedited, with stored winners for its kernels under triton.autotune."""
    if shutil.which(command[0]) is None:
        hint = f"; try `python {command[0]}`" if command[0].endswith(".py") else ""
        raise ValueError(f"{command[0]} is not a program that can be run{hint}")
    if not any(
        Path(folder, _STARTUP_FILE).exists() for folder in (*site.getsitepackages(), site.getusersitepackages())
    ):
        raise RuntimeError(
            f"Python has no {_STARTUP_FILE} to start tilefit from; install tilefit again, without --target"
        )
    location = locate(db)
    if db or not location.is_default:
        # The program may change its folder. A URL goes as typed, since its printed form hides the password.
        os.environ["TILEFIT_DB"] = str(location.path or db or os.environ["TILEFIT_DB"])
    os.environ[VARIABLE] = TUNE if tune else LOOKUP
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvp(command[0], command)  # It takes this process's place, so output, signals and exit code are its own.
