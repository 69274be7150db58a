"""A warm-up worker: it finds the binaries that launches need, and compiles them."""

import contextlib
import functools
import os
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from triton.backends.nvidia.driver import CudaUtils, libcuda_dirs

from tilefit.db.location import Location
from tilefit.db.lookup import Catalog
from tilefit.db.records import words
from tilefit.kernels.core import warm_cache
from tilefit.kernels.core.binaries import Binary
from tilefit.kernels.core.choice import ranked
from tilefit.kernels.core.device import Device
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.registry import KERNELS
from tilefit.kernels.core.spec import Config, Kernel, Problem

from ..candidates.planned import PlannedConfig
from ..workers.compiler import Compiler
from ..workers.handler import reason_of
from ..workers.pickling import ProblemRef

_COMPILE_SECONDS = 600


class Recipe(NamedTuple):
    """One of the launches that need a binary."""

    ref: ProblemRef
    config: Config
    launch: int


class Warmer(Compiler):
    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        os.environ.pop(warm_cache.VARIABLE, None)  # What an older cache holds must reach the new one too.

    def built_in(self) -> frozenset[str]:
        return frozenset(KERNELS)

    def survey(
        self, ref: ProblemRef, batches: range, device: Device, db: Location, broken: dict[str, str]
    ) -> dict[str, Recipe]:
        """The binaries that a problem launches at these batch sizes, by name. `broken` ones did not compile."""
        kernel, shape = ref.open()
        found: dict[Binary, Recipe] = {}
        for problem in _resized(kernel, shape, batches):
            config, binaries = _launched(kernel, problem, device, _catalog(db), broken)
            for launch, binary in enumerate(binaries):
                found.setdefault(binary, Recipe(ref._replace(values=tuple(problem)), config, launch))
        return {_name(binary): recipe for binary, recipe in found.items()}

    def build(self, recipe: Recipe, device: Device, out: Path | None) -> None:
        with _collecting(out):
            self.compile(recipe.ref, PlannedConfig(recipe.config), device, recipe.launch, _COMPILE_SECONDS)

    def build_driver_utilities(self, out: Path | None) -> bool:
        """Whether Triton's C modules can be built here, which takes the driver's library."""
        try:
            libcuda_dirs()
        except (AssertionError, OSError):
            return False
        with _collecting(out):
            CudaUtils()
        return True


def _collecting(out: Path | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if out is None else warm_cache.collecting(out)


@functools.cache
def _catalog(db: Location) -> Catalog:
    return Catalog(db, strict=True)


def _resized(kernel: Kernel, shape: Problem, batches: range) -> Iterator[Problem]:
    for batch in batches:
        problem = shape._replace(**{kernel.batch: batch}) if kernel.batch else shape
        try:
            kernel.check_problem(problem)
        except ValueError:
            continue
        yield problem


def _launched(
    kernel: Kernel, problem: Problem, device: Device, catalog: Catalog, broken: dict[str, str]
) -> tuple[Config, list[Binary]]:
    """As a launch does, takes the first config in the lookup order that works."""
    layout = kernel.make_args(problem, Draw("meta"))
    reason = None
    for choice in ranked(kernel, problem, device, catalog):
        if choice.locked:
            continue
        try:
            binaries = PlannedConfig(choice.config).binaries(kernel, problem, layout, device)
        except Exception as error:
            reason = reason_of(error)
            continue
        reason = next((broken[name] for name in map(_name, binaries) if name in broken), None) if broken else None
        if reason is None:
            return choice.config, binaries
    raise RuntimeError(f"no config works for {words(problem._asdict())}: {reason}")


def _name(binary: Binary) -> str:
    """The same in every worker."""
    return f"{binary.function.cache_key} {binary.specialization} {binary.options}"
