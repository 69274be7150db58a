"""A small SQLite file of winners, for a container image or for the wheel."""

import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .location import Where
from .preference import source_changed
from .records import Benchmark, KernelFacts, Race, Run, canonical, minor_version, recency
from .store import Store


def distill(
    sources: Sequence[Where],
    target: Path,
    *,
    kernels: Mapping[str, KernelFacts] | None = None,
    keep: Callable[[Race | Benchmark], bool] = lambda record: True,
    benchmarks: bool = False,
    trials_of: Callable[[Race], bool] = lambda race: False,
) -> list[Race]:
    """Writes the races that a lookup could prefer, with their runs, and returns them. `target` may be a source.

    Each Triton release keeps its own race. So does each version of a kernel's source, unless `kernels` says which is
    current. Of the benchmarks, each problem keeps those of its latest run on each device.
    """
    stores = [Store(source, read_only=True) for source in sources]
    races = _winning([race for store in stores for race in store.races() if keep(race)], kernels or {})
    runs = {run.id: run for store in stores for run in store.runs()}
    timed = _latest([each for store in stores for each in store.benchmarks() if keep(each)], runs) if benchmarks else []
    shown = [race.id for race in races if trials_of(race)]
    searches = [search for race_id in shown for store in stores for search in store.searches(race_id=race_id)]
    used = {race.run_id for race in races} | {each.run_id for each in timed}
    with tempfile.TemporaryDirectory() as folder:
        scratch = Store(Path(folder, "winners.sqlite"))
        scratch.add([*(run for run in runs.values() if run.id in used), *races, *searches, *timed])
        scratch.database.copy_to(target)
    return races


def _winning(races: Iterable[Race], kernels: Mapping[str, KernelFacts]) -> list[Race]:
    def is_current(race: Race) -> bool:
        kernel = kernels.get(race.kernel)
        return kernel is None or not source_changed(race, kernel)

    best: dict[tuple[Any, ...], Race] = {}
    for race in sorted(races, key=lambda race: (is_current(race), recency(race.created), race.id)):
        source = "" if race.kernel in kernels else race.finalists[0].fingerprint
        best[race.kernel, race.device, canonical(race.problem), minor_version(race.triton), source] = race
    return [best[key] for key in sorted(best)]


def _latest(benchmarks: Sequence[Benchmark], runs: Mapping[str, Run]) -> list[Benchmark]:
    def subject(benchmark: Benchmark) -> tuple[Any, ...]:
        return benchmark.op, canonical(benchmark.problem), runs[benchmark.run_id].device

    oldest_first = sorted(benchmarks, key=lambda each: (recency(runs[each.run_id].created), each.run_id))
    latest = {subject(each): each.run_id for each in oldest_first}
    return [each for each in oldest_first if latest[subject(each)] == each.run_id]
