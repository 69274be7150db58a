"""Importing the modules that register users' kernels."""

import functools
import importlib
import importlib.metadata
import importlib.util
import os
import sys
import traceback
import warnings
from collections.abc import Iterable
from pathlib import Path

ENTRY_POINTS = "tilefit.kernels"


def load_user_kernels(modules: Iterable[str | Path] | None = None) -> None:
    """Imports the installed entry points, and then each of `modules`: a module's name or the path of a .py file."""
    _load_entry_points()
    for module in map(str, modules or ()):
        is_path = module.endswith(".py") or os.sep in module
        if is_path and not Path(module).is_file():
            raise FileNotFoundError(f"cannot import {module}: there is no such file")
        try:
            if is_path:
                _import_file(Path(module).resolve())
            else:
                _search_last(os.getcwd())
                importlib.import_module(module)
        except (Exception, SystemExit) as error:
            raise ValueError(f"cannot import {module}: {describe(error)}") from error


def describe(error: BaseException) -> str:
    """An error in a user's code on one line, with the last place in that code that it passed."""
    frames = traceback.extract_tb(error.__traceback__)
    libraries = str(Path(__file__).parents[1]), sys.prefix, sys.base_prefix, "<frozen"
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    summary = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}{': ' if summary else ''}{summary}{place}"


def _search_last(folder: str) -> None:
    """Makes a folder's modules importable, without letting them hide installed ones."""
    if folder not in sys.path:
        sys.path.append(folder)


@functools.cache
def _load_entry_points() -> None:
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        try:
            entry.load()
        except Exception as error:
            warnings.warn(f"tilefit: passing over the entry point {entry.value}: {describe(error)}", stacklevel=3)


def _import_file(path: Path) -> None:
    _search_last(str(path.parent))
    name = path.stem.replace(".", "_")
    while found := sys.modules.get(name) or importlib.util.find_spec(name):
        origin = getattr(found, "__file__", None) or getattr(found, "origin", None)
        if origin and Path(origin).resolve() == path:
            importlib.import_module(name)
            return
        name += "_"  # Another module has the file's name.
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a .py file")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
