"""Our time on a problem on one occasion, whether a race or a benchmark took it."""

import collections
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime

from tilefit.db.records import Benchmark, Cost, DeviceId, Fields, Race, Run, canonical

from .subjects import Subject, Subjects

# A spread covers one occasion. On an H200, one config's time differed by up to 2.6% between a race and a benchmark,
# and the interpreter's follows the machine's load.
_LEAST_NOISE, _LEAST_INTERPRETER_NOISE = 0.015, 0.1


@dataclass(frozen=True, kw_only=True, eq=False)
class Timing:
    id: str
    """Of the race, or of our benchmark."""
    run_id: str
    created: datetime
    device: DeviceId
    triton: str
    method: str
    is_race: bool
    subject: Subject
    config: Fields
    us: float
    spread: float
    heuristic_us: float | None
    """None if the heuristic was not timed, or if there was no tuned config to set against it."""
    cost: Cost
    peers: tuple[Benchmark, ...] = ()
    """Fastest first."""
    ordinal: int = 0
    """Numbers a run's problems that are stored alike, by their cost."""

    @property
    def noise(self) -> float:
        """How far, in µs, the time may be from that of another occasion with nothing changed."""
        return max(self.spread, self.us * (_LEAST_NOISE if self.device.arch else _LEAST_INTERPRETER_NOISE))


def of_race(race: Race, run: Run, subject: Subject) -> Timing:
    winner = race.finalists[0]
    return Timing(
        id=race.id,
        run_id=race.run_id,
        created=race.created,
        device=race.device,
        triton=race.triton,
        method=run.timing,
        is_race=True,
        subject=subject,
        config=winner.config,
        us=winner.us,
        spread=winner.spread,
        heuristic_us=race.heuristic_us,
        cost=race.cost,
    )


def contests(benchmarks: Iterable[Benchmark]) -> list[list[Benchmark]]:
    """Those that were timed against each other, fastest first."""
    grouped = collections.defaultdict(list)
    for each in benchmarks:
        # The cost tells apart problems that differ only in a field that is not stored, such as the output's dtype.
        grouped[each.run_id, each.op, canonical(each.problem), each.cost].append(each)
    return [sorted(contest, key=lambda each: each.us) for contest in grouped.values()]


def in_role(contest: Iterable[Benchmark], role: str) -> Benchmark | None:
    return next((each for each in contest if each.role == role), None)


def of_benchmarks(benchmarks: Iterable[Benchmark], runs: Mapping[str, Run], subjects: Subjects) -> Iterator[Timing]:
    seen: collections.Counter[tuple[str, Subject]] = collections.Counter()
    for contest in sorted(contests(benchmarks), key=lambda contest: contest[0].cost):
        ours, heuristic = in_role(contest, "tuned"), in_role(contest, "heuristic")
        if ours is None:
            continue
        run, subject = runs[ours.run_id], subjects.of(ours.kernel, ours.problem, ours.op)
        yield Timing(
            id=ours.id,
            run_id=run.id,
            created=run.created,
            device=run.device,
            triton=run.versions.get("triton", ""),
            method=run.timing,
            is_race=False,
            subject=subject,
            config=ours.config or {},
            us=ours.us,
            spread=ours.spread,
            heuristic_us=heuristic.us if heuristic and ours.name != "heuristic" else None,
            cost=ours.cost,
            peers=tuple(each for each in contest if each.role in ("peer", "recorded") and each.us),
            ordinal=seen[run.id, subject],
        )
        seen[run.id, subject] += 1
