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

from tilefit.db.location import Where
from tilefit.db.lookup import Catalog
from tilefit.db.records import words
from tilefit.kernels.core import warm_cache
from tilefit.kernels.core.device import INTERPRETING, Device

from ..run.devices import target_device
from ..workers.pickling import Parcels
from ..workloads import Job
from .pool import Pool
from .warmer import Recipe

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
    target = target_device(device, Catalog(db, strict=True))
    if INTERPRETING and (device or out):
        raise ValueError("nothing compiles while TRITON_INTERPRET is set; unset it")
    if target.interprets:
        advice = "to compile for a GPU elsewhere, name it with --device, as in h100 or sm_90"
        if out is not None:
            raise ValueError(f"there is no GPU here; {advice}")
        return Warmed(device=target.name, shapes=len(shapes), notes=(f"without a GPU nothing compiles; {advice}",))
    for job in shapes:
        job.kernel.require_support(job.problem, target)

    folder = None if out is None else Path(out).expanduser().absolute()
    if folder is not None:
        warm_cache.create(folder)
    with contextlib.closing(Parcels(pool.call("built_in"))) as parcels:
        sweep = _Sweep(pool, parcels, target, db, folder, track)
        sweep.run(shapes)
    if not pool.call("build_driver_utilities", folder):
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
        notes=tuple(dict.fromkeys(sweep.notes)),
    )


@dataclass
class _Sweep:
    pool: Pool
    parcels: Parcels
    device: Device
    db: Where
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
        requests = (
            (self.parcels.subject(job.kernel, job.problem), batches, self.device, self.db, self._broken)
            for job, batches in stretches
        )
        tickets = self.track(self.pool.map("survey", requests), len(stretches), "Planning")
        needs = []
        for ticket, (job, _) in zip(tickets, stretches, strict=True):
            if ticket.fault:
                raise RuntimeError(f"{job.op}: {ticket.fault.reason.removeprefix('RuntimeError: ')}")
            needs.append(ticket.value)
        return needs

    def _build(self, recipes: dict[str, Recipe]) -> None:
        requests = ((recipe, self.device, self.out) for recipe in recipes.values())
        tickets = self.track(self.pool.map("build", requests), len(recipes), "Compiling")
        for ticket, (name, recipe) in zip(tickets, recipes.items(), strict=True):
            if ticket.fault:
                self._broken[name] = ticket.fault.reason
                self.notes.append(f"passing over {recipe.subject.kernel} {words(recipe.config)}: {ticket.fault.reason}")
            else:
                self.built.add(name)
