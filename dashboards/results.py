"""One reading of the databases, narrowed to a device, an operator, and a model or a workload."""

import importlib.metadata
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

from tilefit.db.autotuned import autotuned_kernels
from tilefit.db.location import Where, locate
from tilefit.db.preference import Match, holds_under, preferred
from tilefit.db.records import WHOLE_MODEL, Benchmark, Cost, DeviceId, Race, Run, SearchLog, minor_version, recency
from tilefit.db.store import Store, readable_stores

from .subjects import Call, KernelInfo, Subject, Subjects, model_key
from .timings import Timing, of_benchmarks, of_race

_Record = TypeVar("_Record", Run, Race, Benchmark, SearchLog)


class Winner(NamedTuple):
    race: Race
    subject: Subject
    source: str
    staleness: str | None
    """Why the race is stale, if it is known to be."""


class Selection(NamedTuple):
    """A model or a workload."""

    calls: Sequence[Call]
    flags: Mapping[str, str]
    """The command-line options that name it, with their values."""
    model: str | None = None
    """The name under which its benchmarks inside vLLM are stored."""


class Results:
    """`kernels` adds what the database does not hold: operators' names, defaults and current fingerprints.

    Kernels under `triton.autotune` are known by their races, and by their `fingerprints` where they were imported.
    `here` is a device that counts even if it has no results yet. With a `selection`, only its problems are kept.
    Without one, `calls` and the benchmarks say which of a kernel's operators a race is listed under. Tables and
    comparisons pass no `calls`, since their names must not depend on what else a database holds.
    """

    def __init__(
        self,
        db: Where,
        *,
        shipped: bool,
        device: str | None = None,
        op: str | None = None,
        kernels: Mapping[str, KernelInfo] | None = None,
        fingerprints: Mapping[str, str] | None = None,
        here: DeviceId | None = None,
        selection: Selection | None = None,
        calls: Sequence[Call] | None = None,
    ) -> None:
        self.location = locate(db)
        self.kernels = dict(kernels or {})
        self.op = op
        self.selection = selection
        self._stores = readable_stores(self.location, shipped)
        if db and self.location.is_missing:
            warnings.warn(f"tilefit: the database {self.location} does not exist, so it counts as empty", stacklevel=4)

        self.sources: dict[str, str] = {}
        """`user` or `shipped`, by a record's id."""
        # Runs are read last, so that a tuner which is writing cannot leave a record without its run.
        self.all_races = self._read(Store.races)
        self.all_benchmarks = self._read(Store.benchmarks)
        self.runs = {run.id: run for run in sorted(self._read(Store.runs), key=lambda run: recency(run.created))}
        for name, facts in autotuned_kernels(self.all_races, self.triton, fingerprints or {}).items():
            self.kernels.setdefault(name, KernelInfo(facts, {}, is_autotuned=True))
        if calls is not None:
            calls = [*calls, *(Call(each.op, each.kernel, each.problem) for each in self.all_benchmarks)]
        self.subjects = Subjects(self.kernels, op, selection.calls if selection else calls or ())
        known = {record.device for record in self.runs.values()} | {race.device for race in self.all_races}
        self._known_devices = sorted(known | ({here} if here else set()))
        self.devices = self._devices_named(device)
        self._require_known_op()

    def device_name(self, device: DeviceId) -> str:
        """With its SM count where that alone tells it from another, as it does for slices of one card."""
        is_shared = sum(each.name == device.name for each in self._known_devices) > 1
        return f"{device.name} ({device.sm_count} SMs)" if is_shared else device.name

    def keeps(self, subject: Subject) -> bool:
        names = None, subject.kernel, *self.operators_of(subject)
        if self.selection:
            return subject.key in self._selected_operators and self.op in names
        return self.op in (*names, subject.op) or subject.kernel in self._unloaded_kernels_of_op

    def operators_of(self, subject: Subject) -> Sequence[str]:
        """Those that share its race, less those that cannot make the selection's calls."""
        return self._selected_operators.get(subject.key, subject.operators)

    @cached_property
    def _selected_operators(self) -> dict[tuple[str, str], list[str]]:
        found: dict[tuple[str, str], list[str]] = {}
        for op, kernel, problem, incidental in self.selection.calls if self.selection else ():
            key = self.subjects.of(kernel, problem, op).key
            found.setdefault(key, []).extend(self.subjects.fitting(kernel, {**problem, **incidental}))
        return found

    def _selects(self, benchmark: Benchmark) -> bool:
        if self.selection is None:
            return True
        if benchmark.kernel == WHOLE_MODEL:
            return model_key(benchmark.problem.get("model")) == model_key(self.selection.model or "")
        operators = self._selected_operators.get(self.subjects.of(benchmark.kernel, benchmark.problem).key)
        return operators is not None and benchmark.op in (benchmark.kernel, *operators)

    @cached_property
    def _unloaded_kernels_of_op(self) -> set[str]:
        """Without a kernel at hand, only a benchmark says which operators run it."""
        return {each.kernel for each in self.all_benchmarks if each.op == self.op} - self.kernels.keys()

    def subject_of(self, record: Race | SearchLog) -> Subject:
        return self.subjects.of(record.kernel, record.problem)

    @cached_property
    def races(self) -> list[Race]:
        return [race for race in self.all_races if self._ran_here(race) and self.keeps(self.subject_of(race))]

    @cached_property
    def benchmarks(self) -> list[Benchmark]:
        named = (each for each in self.all_benchmarks if self.op in (None, each.op, each.kernel))
        return [each for each in named if self._ran_here(each) and self._selects(each)]

    @cached_property
    def searches(self) -> list[SearchLog]:
        found = self._read(Store.searches)
        return [search for search in found if self._ran_here(search) and self.keeps(self.subject_of(search))]

    @cached_property
    def winners(self) -> list[Winner]:
        user, shipped = ([race for race in self.races if self.sources[race.id] == s] for s in ("user", "shipped"))
        matches = preferred(user, shipped, {name: kernel.facts for name, kernel in self.kernels.items()})
        found = [
            Winner(match.race, self.subject_of(match.race), match.source, self._staleness(match)) for match in matches
        ]
        return sorted(found, key=lambda winner: (winner.race.device, winner.subject.order))

    def had_none_to_borrow(self, race: Race) -> bool:
        """Whether its run was the first to race the kernel on this architecture. Shipped races have lost their past."""
        return self._first_runs.get((race.kernel, race.device.arch)) == race.run_id and self.sources[race.id] == "user"

    @cached_property
    def _first_runs(self) -> dict[tuple[str, int], str]:
        ordered = sorted(self.all_races, key=lambda race: (self.sources[race.id] == "user", race.created), reverse=True)
        return {(race.kernel, race.device.arch): race.run_id for race in ordered}

    @cached_property
    def timings(self) -> list[Timing]:
        """Of every race and benchmark, oldest first."""
        found = [of_race(race, self.runs[race.run_id], self.subject_of(race)) for race in self.races]
        found += of_benchmarks(self.benchmarks, self.runs, self.subjects)
        return sorted((timing for timing in found if timing.us), key=lambda timing: recency(timing.created))

    @cached_property
    def ceilings(self) -> dict[DeviceId, dict[str, float]]:
        """The latest measurement of each limit. A run takes only those that its problems need."""
        found: dict[DeviceId, dict[str, float]] = {device: {} for device in self._known_devices}
        for run in self.runs.values():
            found[run.device] |= {name: limit for name, limit in run.ceilings.items() if limit}
        return found

    def limit_us(self, cost: Cost, device: DeviceId) -> float | None:
        return cost.limit_us(self.ceilings[device])

    def raced_on_gpus(self) -> list[Subject]:
        """On any of them, whichever device was asked for."""
        return [self.subject_of(race) for race in self.all_races if race.device.arch]

    def _read(self, reader: Callable[[Store], Sequence[_Record]]) -> list[_Record]:
        found: dict[str, _Record] = {}
        for source, store in self._stores.items():
            for record in reader(store):
                found.setdefault(record.id, record)
                self.sources.setdefault(record.id, source)
        return list(found.values())

    def _ran_here(self, record: Race | Benchmark | SearchLog) -> bool:
        return record.run_id in self.runs and self.runs[record.run_id].device in self.devices

    @cached_property
    def triton(self) -> str:
        """The installed release."""
        loaded = next((kernel.facts.triton for kernel in self.kernels.values()), None)
        return loaded or importlib.metadata.version("triton")

    def _staleness(self, match: Match) -> str | None:
        if not holds_under(match.race.triton, self.triton, shipped=match.source == "shipped"):
            return f"tuned under Triton {minor_version(match.race.triton)}, not {minor_version(self.triton)}"
        return "the kernel's source has changed" if match.stale else None

    def _devices_named(self, name: str | None) -> list[DeviceId]:
        if name is None:
            return self._known_devices
        wanted = _name_words(name)
        exact = [device for device in self._known_devices if _name_words(device.name) == wanted]
        found = exact or [device for device in self._known_devices if wanted and wanted <= _name_words(device.name)]
        if not found:
            raise ValueError(f"no device is named {name!r}; {_listing(each.name for each in self._known_devices)}")
        return found

    def _require_known_op(self) -> None:
        stored = {race.kernel for race in self.all_races}
        stored |= {name for each in self.all_benchmarks for name in (each.op, each.kernel)}
        loaded = {name for kernel in self.kernels.values() for name in (kernel.facts.name, *kernel.operators)}
        if self.op not in {None, *stored, *loaded} and not self.searches:
            raise ValueError(f"no operator or kernel is named {self.op!r}; {_listing(stored)}")


def _name_words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower())) - {"nvidia"}


def _listing(names: Iterable[str]) -> str:
    listed = ", ".join(sorted(set(names)))
    return f"there are results for {listed}" if listed else "there are no results yet"
