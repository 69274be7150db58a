"""Why a launch gets the config that it gets."""

import shlex
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from tilefit.db.autotuned import HOW_TO_TUNE
from tilefit.db.lookup import Catalog
from tilefit.db.preference import source_changed
from tilefit.db.records import KernelFacts, Race, minor_version, words
from tilefit.kernels.core.arguments import map_tensors
from tilefit.kernels.core.choice import Choice, deterministic, ranked
from tilefit.kernels.core.device import Device
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.plan import Unsupported, span
from tilefit.kernels.core.program import plan_config

from ..autotune.stored import StoredKey
from ..results import label
from ..workloads import Job


def launched(job: Job, device: Device, catalog: Catalog) -> Choice:
    """What a launch takes for aligned, contiguous tensors."""
    unlocked = (choice for choice in ranked(job.kernel, job.problem, device, catalog) if not choice.locked)
    return _first_that_plans(job, device, unlocked, offset=0)[0]


def explanation(job: Job, device: Device, catalog: Catalog, flags: Sequence[str]) -> dict[str, Any]:
    """The command that it advises repeats `flags`, which name the user's kernels and database."""
    choices = list(ranked(job.kernel, job.problem, device, catalog))
    unlocked = [choice for choice in choices if not choice.locked]
    chosen, refusal = _first_that_plans(job, device, unlocked, offset=0)
    notes = _notes(job, device, chosen, choices[0], flags)
    if refusal:
        notes.insert(0, f"{words(unlocked[0].config)} comes first, but cannot run this problem: {refusal}.")
    fallback, reason = _first_that_plans(job, device, unlocked[unlocked.index(chosen) :], offset=1)
    return {
        "op": job.op,
        "problem": job.problem._asdict(),
        "device": device.name,
        "config": chosen.config,
        "source": chosen.source,
        "stale": chosen.stale,
        "race": chosen.race and _evidence(chosen.race),
        "other_layouts": reason and {"config": fallback.config, "reason": reason},
        "notes": notes,
    }


def autotuned_explanation(key: StoredKey, device: Device, catalog: Catalog) -> dict[str, Any]:
    """For a kernel under `triton.autotune`. Only its program knows what pruning leaves."""
    match = next(catalog.matches(key.facts, key.problem, device.id), None)
    notes = ["Launches under `tilefit run` get it, unless the kernel's pruning removes it."] if match else []
    if match and match.stale:
        notes.append(_staleness(match.race, key.facts))
    if not match or match.stale or match.source == "nearest":
        notes.append(f"To tune this very key, {HOW_TO_TUNE}.")
    return {
        "op": key.facts.name,
        "problem": dict(key.problem),
        "device": device.name,
        "config": match and dict(match.race.finalists[0].config),
        "source": match.source if match else "triton",
        "stale": bool(match and match.stale),
        "race": match and _evidence(match.race),
        "other_layouts": None,
        "notes": notes,
    }


def _first_that_plans(job: Job, device: Device, choices: Iterable[Choice], offset: int) -> tuple[Choice, str | None]:
    """What a launch takes if its tensors start `offset` elements past alignment, and why not the first choice."""

    def shifted(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.new_empty(offset + span(tensor)).as_strided(tensor.shape, tensor.stride(), offset)

    reason, refused = None, []
    for choice in choices:
        if choice.config["variant"] == job.kernel.variants[-1].name:  # It takes every layout.
            return choice, reason
        try:
            args = map_tensors(shifted, job.kernel.make_args(job.problem, Draw("meta")))
            plan_config(job.kernel, job.problem, args, choice.config, device)
        except Unsupported as error:
            reason = reason or str(error)
            refused.append(choice)
            continue
        except Exception:  # Only layouts are in question here, and a launch reports any other failure itself.
            pass
        return choice, reason
    return refused[0], None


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


def _notes(job: Job, device: Device, chosen: Choice, first: Choice, flags: Sequence[str]) -> list[str]:
    if deterministic() and job.kernel.batch_invariant:
        return ["TILEFIT_DETERMINISTIC is set, so races are ignored for a config that is the same at every batch size."]
    release = minor_version(job.kernel.facts.triton)
    notes = []
    if first.locked:
        notes.append(
            f"{words(first.config)} comes first, but its variant has not passed a race under Triton {release}."
        )
    if chosen.race and chosen.stale:
        notes.append(_staleness(chosen.race, job.kernel.facts))

    # Each of these commands also does the work of those below it.
    problem = " ".join([job.op, label(job), *map(shlex.quote, flags)])
    if first.locked:
        notes.append(f"To unlock it: tilefit tune {problem} --force")
    elif chosen.source in ("nearest", "heuristic"):
        notes.append(f"To tune this very problem: tilefit tune {problem}")
    elif chosen.stale:
        notes.append(f"To recheck it: tilefit tune --stale {problem}")
    return notes


def _staleness(race: Race, kernel: KernelFacts) -> str:
    upgrade = f"Triton is now {minor_version(kernel.triton)}, not {minor_version(race.triton)}"
    return f"The race is stale: {'the kernel has changed' if source_changed(race, kernel) else upgrade}."
