"""Which problems a device has yet to tune."""

import collections
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from tilefit.db.lookup import Catalog
from tilefit.db.records import WHOLE_MODEL, DeviceId

from .results import Results, Winner
from .subjects import Subject

Status = Literal["tuned", "stale", "nearest", "untuned", "failed"]


class Need(NamedTuple):
    device: DeviceId
    subject: Subject
    status: Status
    detail: str | None = None

    def command(self, batches: Sequence[object] = ()) -> str | None:
        command = None if self.status == "tuned" else self.subject.tune_command(batches)
        return command and command + (" --stale" if self.status == "stale" else "")


def needs(results: Results, wanted: Sequence[Subject], *, alone: bool = False) -> list[Need]:
    """Of each device: the problems that it has met and those that are `wanted`, or else only the `wanted`.

    The interpreter is too slow for real sizes, so it is held to them only if they are asked for `alone`.
    """
    winners = {(winner.race.device, winner.subject.key): winner for winner in results.winners}
    searched = [(results.runs[each.run_id].device, results.subject_of(each)) for each in results.searches]
    failed = {(device, subject.key) for device, subject in searched} - winners.keys()
    timed = [(each.device, each.subject) for each in results.timings if each.subject.kernel != WHOLE_MODEL]
    met = [] if alone else [*timed, *searched]
    asked = [(device, each) for device in results.devices if device.arch or alone for each in wanted]
    distinct = {(device, subject.key): subject for device, subject in (*asked, *met) if results.keeps(subject)}
    catalog = Catalog.of(results.all_races, shipped=False)
    found = [
        _of_winner(winners[device, key], subject)
        if (device, key) in winners
        else Need(device, subject, "failed", "no config passed")
        if (device, key) in failed
        else _without_race(results, catalog, device, subject)
        for (device, key), subject in distinct.items()
    ]
    return sorted(found, key=lambda need: (need.device, need.subject.order))


def by_shape(found: Sequence[Need]) -> Iterator[tuple[Need, list[object]]]:
    """One of those that differ only in their batch size, with all their batch sizes: one command serves them."""
    grouped = collections.defaultdict(list)
    for need in found:
        reason = need.detail if need.status != "nearest" else None
        grouped[need.device, need.subject.op, *need.subject.shape.items(), need.status, reason].append(need)
    for alike in grouped.values():
        yield alike[0], [size for need in alike for size in need.subject.batch.values()]


def _of_winner(winner: Winner, subject: Subject) -> Need:
    return Need(winner.race.device, subject, "stale" if winner.staleness else "tuned", winner.staleness)


def _without_race(results: Results, catalog: Catalog, device: DeviceId, subject: Subject) -> Need:
    kernel = results.kernels.get(subject.kernel)
    numbers = {name for name, value in subject.fields.items() if isinstance(value, int)}
    if kernel is None or not {kernel.facts.batch, *kernel.facts.sizes} <= {None, *numbers}:
        return Need(device, subject, "untuned")
    match = next(catalog.matches(kernel.facts, subject.fields, device), None)
    if match is None:
        return Need(
            device, subject, "untuned", "runs Triton's choice" if subject.is_autotuned else "runs the heuristic"
        )
    place = "" if match.race.device == device else f" on {results.device_name(match.race.device)}"
    return Need(device, subject, "nearest", f"borrows from {results.subject_of(match.race).label}{place}")
