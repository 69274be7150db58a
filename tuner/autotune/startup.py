"""Switching it on. `tilefit.pth` imports this as Python starts, so it waits for the program to import Triton."""

import contextlib
import gc
import importlib.abc
import os
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tilefit.db.settings import BOOLEANS

VARIABLE = "TILEFIT_AUTOTUNE"
LOOKUP, TUNE = "lookup", "tune"


def patch_triton(*, tune: bool = False) -> None:
    """From now on, kernels under `triton.autotune` get stored winners, in this process and those that it starts.

    With `tune`, a key that the database lacks is tuned at its first call.
    """
    os.environ[VARIABLE] = TUNE if tune else LOOKUP
    start()


def mode() -> str | None:
    text = os.environ.get(VARIABLE, "").strip().lower()
    if text in (LOOKUP, TUNE):
        return text
    if text and text not in BOOLEANS:
        warnings.warn(f"tilefit: {VARIABLE} must be {LOOKUP}, {TUNE} or 0, got {text!r}; it counts as 0", stacklevel=1)
    return LOOKUP if BOOLEANS.get(text) else None


def start() -> None:
    if not mode():
        return
    if "triton" in sys.modules:
        _patch()
    elif _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """For imports that the program waits for. They would set off several collections of its whole heap."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _patch() -> None:
    from . import patch

    patch.apply()


class _PatchingFinder(importlib.abc.MetaPathFinder):
    """Lets the other finders find Triton, and patches it once it has loaded."""

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "triton":
            return None
        others = (each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                _patch()

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


_FINDER = _PatchingFinder()
