"""The problems whose races predate this Triton release or the installed kernels."""

import warnings
from dataclasses import replace

import triton

from tilefit.db.autotuned import HOW_TO_TUNE, autotuned_kernels
from tilefit.db.location import Location
from tilefit.db.preference import preferred
from tilefit.db.records import Race
from tilefit.db.store import readable_stores
from tilefit.kernels.core.device import Device
from tilefit.kernels.core.registry import KERNELS, Target, find

from ..workloads import Job
from ..workloads.jobs import belongs, crossed
from .session import race_key


def _stale_races(location: Location, device: Device) -> list[Race]:
    """The user's and the shipped ones, for this device and the kernels that are loaded or autotuned."""
    races = {
        source: [race for race in store.races() if race.device == device.id]
        for source, store in readable_stores(location).items()
    }
    own, shipped = races.get("user", []), races.get("shipped", [])
    facts = autotuned_kernels(own, triton.__version__, {}) | {name: kernel.facts for name, kernel in KERNELS.items()}
    return [match.race for match in preferred(own, shipped, facts) if match.stale]


def select_stale(location: Location, device: Device, op: str | None, selected: list[Job] | None) -> list[Job]:
    """The stale ones among `selected`, or else all of `op`, or else all."""
    races = _stale_races(location, device)
    stale = [job for race in races if race.kernel in KERNELS and (job := _job_of(race))]
    if selected is not None:
        keys = set(map(race_key, stale))
        return [job for job in selected if race_key(job) in keys]
    if op is None:
        if others := sorted({race.kernel for race in races} - KERNELS.keys()):
            named = others[0] + (f" and {len(others) - 1} more have" if others[1:] else " has")
            warnings.warn(f"tilefit: {named} stale races that this cannot recheck; {HOW_TO_TUNE}", stacklevel=1)
        return stale
    target = find(op)
    return [replace(job, op=target.op) for job in stale if belongs(job.kernel, job.problem, target)]


def _job_of(race: Race) -> Job | None:
    kernel = KERNELS[race.kernel]
    try:
        (job,) = crossed(Target(kernel.name, kernel, {}), race.problem)
    except ValueError:
        return None  # The installed kernel has no such problem, so no launch can ask for it.
    ops = (op for op, fixed in kernel.operators.items() if belongs(kernel, job.problem, Target(op, kernel, fixed)))
    return Job(next(ops, kernel.name), kernel, job.problem)
