"""What got faster or slower between two sets of timings."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from tilefit.db import jsonl, transfer
from tilefit.db.location import Where, locate, uses_shipped
from tilefit.db.records import DeviceId, Run

from .results import Results
from .subjects import KernelInfo
from .timings import Timing

_RECENT = {"latest": -1, "previous": -2}
_SHORTEST_ID = 4
_LISTED_RUNS = 5


class Change(NamedTuple):
    before: Timing
    after: Timing

    @property
    def share(self) -> float:
        """The added time, as a share of the time before."""
        return self.after.us / self.before.us - 1

    @property
    def verdict(self) -> Literal["slower", "faster", "same"]:
        if abs(self.after.us - self.before.us) <= self.before.noise + self.after.noise:
            return "same"
        return "slower" if self.share > 0 else "faster"

    def regresses(self, threshold: float) -> bool:
        return self.verdict == "slower" and self.share > threshold


class Comparison(NamedTuple):
    changes: list[Change]
    """The greatest slow-down first."""
    only_before: int
    only_after: int
    by_other_method: int
    """Problems that both sides have, but timed in ways that cannot be compared."""


def timings_named(name: str, db: Where, kernels: Mapping[str, KernelInfo], op: str | None) -> list[Timing]:
    """Of a database, an export, or a run of `db`."""
    if not name.strip():
        raise ValueError("the name of a run or a database is empty")
    location = locate(name)
    if location.is_missing:
        if os.sep in name or "." in name:
            raise FileNotFoundError(f"there is no database at {location}")
        results = Results(db, shipped=uses_shipped(), kernels=kernels, op=op)
        run = _run_named(name.strip().lower(), results)
        return [timing for timing in results.timings if timing.run_id == run.id]
    with tempfile.TemporaryDirectory() as folder:
        if location.path and location.path.suffix.lower() in jsonl.SUFFIXES:
            location = locate(Path(folder, "export.sqlite"))
            transfer.merge([name], location)
        return Results(location, shipped=False, kernels=kernels, op=op).timings


def compare(before: list[Timing], after: list[Timing]) -> Comparison:
    """Each device against itself, by B's latest timings and A's latest of the same method.

    Two sides that have no GPU in common may have one each.
    """
    devices = [{timing.device for timing in side} for side in (before, after)]
    gpus = [{device for device in side if device.arch} for side in devices]
    stand_in = {gpus[1].pop(): gpus[0].pop()} if len(gpus[0]) == len(gpus[1]) == 1 else {}
    old, new = _latest(before, {}), _latest(after, stand_in)
    shared = [key for key in old if key in new]
    if not shared:
        raise ValueError(f"there is nothing to compare: {_why_apart(devices[0], devices[1], bool(stand_in))}")
    by_method = {
        method: _latest((each for each in before if each.method == method), {})
        for method in {each.method for each in after}
    }
    changes = [Change(match, new[key]) for key in shared if (match := by_method[new[key].method].get(key))]
    changes.sort(key=lambda change: -change.share)
    return Comparison(changes, len(old) - len(shared), len(new) - len(shared), len(shared) - len(changes))


def _latest(timings: Iterable[Timing], stand_in: Mapping[DeviceId, DeviceId]) -> dict[object, Timing]:
    return {
        (stand_in.get(each.device, each.device), each.subject.op, each.subject.key, each.ordinal): each
        for each in timings
    }


def _why_apart(before: set[DeviceId], after: set[DeviceId], is_paired: bool) -> str:
    if not before or not after:
        return f"{'B' if before else 'A'} has no timings"
    if is_paired or before & after:
        return "A and B have no problem in common"
    names = [", ".join(sorted(device.name for device in side)) for side in (before, after)]
    return (
        f"A ran on {names[0]} and B on {names[1]}; different devices are compared only if each side has one GPU, "
        "and the interpreter never with a GPU"
    )


def _run_named(name: str, results: Results) -> Run:
    timed = {record.run_id for record in results.all_races} | {record.run_id for record in results.all_benchmarks}
    own = [run for run in results.runs.values() if run.id in timed and results.sources[run.id] == "user"]
    if name in _RECENT:
        found = own[_RECENT[name] :][:1] if len(own) >= -_RECENT[name] else []
    elif name in results.runs:
        found = [results.runs[name]]
    else:
        found = [run for run in results.runs.values() if len(name) >= _SHORTEST_ID and run.id.startswith(name)]
    if len(found) == 1:
        return found[0]
    if found:
        raise ValueError(f"{len(found)} runs start with {name!r}; give more of the id")
    listed = "".join(
        f"\n  {run.id[:8]}  {run.created:%Y-%m-%d %H:%M} UTC  {run.kind}  {run.device.name}"
        for run in own[-_LISTED_RUNS:]
    )
    advice = f"whose latest runs are:{listed}" if own else "which has no runs"
    raise ValueError(f"{name!r} is neither a file nor a run of {results.location}, {advice}")
