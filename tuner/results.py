"""What tuning and benchmarking return."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from tilefit.db.records import Fields, words

if TYPE_CHECKING:
    from .workloads import Job


@dataclass(frozen=True, kw_only=True)
class Result:
    op: str
    problem: Fields
    label: str
    """The problem as the fewest `key=value` words that name it."""
    device: str
    count: float = 1
    """How often the model or workload runs it."""
    alternative: bool = False
    """Whether it lies only on a path that the model's count does not follow."""
    config: Fields | None = None
    us: float | None = None
    heuristic_us: float | None = None
    error: str | None = None

    @classmethod
    def of(cls, job: "Job", device: str, **fields: Any) -> Self:
        fields |= {"count": job.count, "alternative": not job.count}
        return cls(op=job.op, problem=job.problem._asdict(), label=label(job), device=device, **fields)


@dataclass(frozen=True, kw_only=True)
class Tuned(Result):
    """One problem of a `tune`. Times are in µs a call."""

    status: Literal["tuned", "rechecked", "skipped", "unfinished", "failed"]
    """`rechecked`: the stored finalists held. `skipped`: it was tuned before. `unfinished`: the budget ran out."""
    previous_us: float | None = None
    """Of the config that launches got until now, in the same race."""
    trials: int = 0
    failures: Mapping[str, int] = field(default_factory=dict)
    """How many trials failed, by cause."""

    @property
    def saved_us(self) -> float:
        """Over all `count` calls."""
        return max(self.previous_us - self.us, 0) * self.count if self.previous_us and self.us else 0


@dataclass(frozen=True, kw_only=True)
class Benched(Result):
    """One problem of a `bench`. Times are in µs a call, and None where there is an `error`."""

    run_id: str
    source: str | None = None
    """Where `config`, the one that a launch gets, comes from."""
    spread: float | None = None
    peers: Mapping[str, float] = field(default_factory=dict)
    engine_peers: tuple[str, ...] = ()
    """Those of `peers` that are an engine's own kernels. They matched the reference."""
    recorded: Mapping[str, float] = field(default_factory=dict)
    """Peers that were timed on another occasion, with calls back to back. Empty where there are `engine_peers`."""
    refused: Mapping[str, str] = field(default_factory=dict)
    """Why each of the other peers has no time."""
    tb_per_s: float | None = None
    tflop_per_s: float | None = None
    share_of_limit: float | None = None
    """The time that the measured hardware limits allow, over `us`."""


AnyResult = TypeVar("AnyResult", bound=Result)


def label(job: "Job") -> str:
    return words(needed_fields(job))


def needed_fields(job: "Job") -> dict[str, Any]:
    """Those that neither a default nor the operator's name implies."""
    implied = {**job.kernel.problem._field_defaults, **job.kernel.operators.get(job.op, {})}
    return {key: value for key, value in job.problem._asdict().items() if implied.get(key) != value}


def troubles(results: Iterable[Result], advice: str | None) -> list[str]:
    """What went wrong in a run. `advice` says where results are that the database did not take."""
    failures = [f"{result.op} {result.label}: {result.error}" for result in results if result.error]
    return [*failures, advice] if advice else failures


def in_order_of(jobs: "Sequence[Job]", results: Iterable[AnyResult]) -> list[AnyResult]:
    """Problems end in any order. This gives back the order in which they were asked for."""
    positions = {(job.op, *job.problem): position for position, job in enumerate(jobs)}
    return sorted(results, key=lambda result: positions[result.op, *result.problem.values()])
