"""Warm-up: looks up and plans every batch size of every shape, then compiles the distinct binaries.

Nothing is skipped between the listed batch sizes: the config, the split of the work and Triton's specialization on
multiples of 16 can each change at any of them.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilefit.db.location import Location, Where, locate
from tilefit.db.lookup import Catalog
from tilefit.db.records import words
from tilefit.kernels.core import warm_cache
from tilefit.kernels.core.device import INTERPRETING, Device

from ..run.devices import target_device
from ..workers.pickling import PickledKernels
from ..workers.pool import Pool
from ..workers.worker import Future, Value
from ..workloads import Job
from .warmer import Recipe, Warmer

MAX_LAUNCHES = 5_000_000

_BATCHES_PER_REQUEST = 512

Track = Callable[[Iterable[Any], int, str], Iterable[Any]]
"""Passes items through while it shows progress. It is given them, their number and a description."""


@dataclass(frozen=True, kw_only=True)
class Warmed:
    device: str
    shapes: int
    problems: int = 0
    """Every batch size of every shape."""
    binaries: int = 0
    out: str | None = None
    notes: tuple[str, ...] = ()


def warm(
    pool: Pool,
    jobs: Sequence[Job],
    *,
    out: str | os.PathLike[str] | None = None,
    device: str | None = None,
    db: Where = None,
    track: Track = lambda items, total, description: items,
) -> Warmed:
    shapes = list({job.shape: job for job in sorted(jobs, key=lambda job: job.batch)}.values())  # Each at its largest.
    problems = sum(job.batch for job in shapes)
    if problems > MAX_LAUNCHES:
        raise ValueError(
            f"every batch size up to the largest makes {problems:,} problems, above the limit of {MAX_LAUNCHES:,}"
        )
    location = locate(db)
    target = target_device(device, Catalog(location, strict=True))
    mistyped = location.is_missing and not location.is_default
    notes = [f"the database {location} does not exist, so none of your own winners are compiled"] if mistyped else []
    if INTERPRETING and (device or out):
        raise ValueError("nothing compiles while TRITON_INTERPRET is set; unset it")
    if target.interprets:
        advice = "to compile for a GPU elsewhere, name it with --device, as in h100 or sm_90"
        if out is not None:
            raise ValueError(f"there is no GPU here; {advice}")
        notes.append(f"without a GPU nothing compiles; {advice}")
        return Warmed(device=target.name, shapes=len(shapes), notes=tuple(notes))
    for job in shapes:
        job.kernel.require_support(job.problem, target)

    folder = None if out is None else Path(out).expanduser().absolute()
    if folder is not None:
        warm_cache.create(folder)
    with contextlib.closing(PickledKernels(_result(pool, pool.submit(Warmer.built_in)))) as kernels:
        sweep = _Sweep(pool, kernels, target, location, folder, track)
        sweep.run(shapes)
    if not _result(pool, pool.submit(Warmer.build_driver_utilities, folder)):
        sweep.notes.append(
            "libcuda.so.1 is not here, so Triton's launchers were not built; "
            "the first launches will need a C compiler and a writable TRITON_CACHE_DIR"
        )
    return Warmed(
        device=target.name,
        shapes=len(shapes),
        problems=problems,
        binaries=len(sweep.built),
        out=None if folder is None else str(folder),
        notes=tuple(dict.fromkeys(notes + sweep.notes)),
    )


def _result(pool: Pool, future: Future[Value]) -> Value:
    if fault := pool.wait(future).fault:
        raise RuntimeError(f"a worker failed: {fault.reason}")
    return future.value


@dataclass
class _Sweep:
    pool: Pool
    kernels: PickledKernels
    device: Device
    db: Location
    out: Path | None
    track: Track

    def __post_init__(self) -> None:
        self.built: set[str] = set()
        self.notes: list[str] = []
        self._broken: dict[str, str] = {}

    def run(self, shapes: Sequence[Job]) -> None:
        stretches = [
            (job, range(first, min(first + _BATCHES_PER_REQUEST, job.batch + 1)))
            for job in shapes
            for first in range(1, job.batch + 1, _BATCHES_PER_REQUEST)
        ]
        while stretches:
            needs = self._survey(stretches)
            self._build({name: recipe for need in needs for name, recipe in need.items() if name not in self.built})
            # A launch passes over a config that does not compile, and then needs the next one's binaries.
            stretches = [each for each, need in zip(stretches, needs, strict=True) if need.keys() & self._broken]

    def _survey(self, stretches: Sequence[tuple[Job, range]]) -> list[dict[str, Recipe]]:
        futures = []
        for job, batches in stretches:
            ref = self.kernels.refer_to(job.kernel, job.problem)
            futures.append(self.pool.submit(Warmer.survey, ref, batches, self.device, self.db, self._broken))
        finished = self.track(map(self.pool.wait, futures), len(futures), "Planning")
        needs = []
        for future, (job, _) in zip(finished, stretches, strict=True):
            if future.fault:
                raise RuntimeError(f"{job.op}: {future.fault.reason.removeprefix('RuntimeError: ')}")
            needs.append(future.value)
        return needs

    def _build(self, recipes: dict[str, Recipe]) -> None:
        futures = [self.pool.submit(Warmer.build, recipe, self.device, self.out) for recipe in recipes.values()]
        finished = self.track(map(self.pool.wait, futures), len(futures), "Compiling")
        for future, (name, recipe) in zip(finished, recipes.items(), strict=True):
            if future.fault:
                self._broken[name] = future.fault.reason
                self.notes.append(f"passing over {recipe.ref.kernel} {words(recipe.config)}: {future.fault.reason}")
            else:
                self.built.add(name)
