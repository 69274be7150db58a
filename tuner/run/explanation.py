"""Why a launch gets the config that it gets."""

import shlex
from collections.abc import Sequence
from typing import Any

from tilefit.db.lookup import Catalog
from tilefit.db.preference import source_changed
from tilefit.db.records import Race, minor_version, words
from tilefit.kernels.core.choice import Choice, deterministic, ranked
from tilefit.kernels.core.device import Device

from ..results import label
from ..workloads import Job


def explanation(job: Job, device: Device, catalog: Catalog, imports: Sequence[str]) -> dict[str, Any]:
    """The commands that it advises repeat `imports`, the modules that hold the user's kernels."""
    choices = list(ranked(job.kernel, job.problem, device, catalog))
    chosen = next(choice for choice in choices if not choice.locked)
    return {
        "op": job.op,
        "problem": job.problem._asdict(),
        "device": device.name,
        "config": chosen.config,
        "source": chosen.source,
        "stale": chosen.stale,
        "race": chosen.race and _evidence(chosen.race),
        "notes": _notes(job, device, chosen, choices[0], imports),
    }


def _evidence(race: Race) -> dict[str, Any]:
    return {
        "id": race.id,
        "problem": dict(race.problem),
        "device": race.device.name,
        "triton": race.triton,
        "created": race.created.isoformat(),
        "heuristic_us": race.heuristic_us,
        "finalists": [{"config": dict(each.config), "us": each.us, "spread": each.spread} for each in race.finalists],
    }


def _notes(job: Job, device: Device, chosen: Choice, first: Choice, imports: Sequence[str]) -> list[str]:
    if deterministic() and job.kernel.batch_invariant:
        return ["TILEFIT_DETERMINISTIC is set, so races are ignored for a config that is the same at every batch size."]
    flags = "".join(f" --import {shlex.quote(module)}" for module in imports)
    command = f"tilefit tune {job.op} {label(job)}{flags}"
    release = minor_version(job.kernel.facts.triton)
    notes = []
    if first.locked:
        notes.append(
            f"{words(first.config)} comes first, but its variant has not passed a race under Triton {release}. "
            f"To unlock it: {command} --force"
        )
    if chosen.race and chosen.stale:
        changed = source_changed(chosen.race, job.kernel.facts)
        raced_under = minor_version(chosen.race.triton)
        cause = "the kernel has changed" if changed else f"Triton is now {release}, not {raced_under}"
        remedy = f" To recheck it: tilefit tune --stale{flags}" if chosen.race.device == device.id else ""
        notes.append(f"The race is stale: {cause}.{remedy}")
    if chosen.source in ("nearest", "heuristic"):
        notes.append(f"To tune this very problem: {command}")
    return notes
