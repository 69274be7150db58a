"""What tuning and benchmarking return."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, TypeVar

from tilefit.db.records import Fields, words

if TYPE_CHECKING:
    from tilefit.tuner.workloads import Job


@dataclass(frozen=True, kw_only=True)
class Result:
    op: str
    problem: Fields
    device: str
    config: Fields | None = None
    us: float | None = None
    heuristic_us: float | None = None
    error: str | None = None

    @property
    def failure(self) -> str:
        return f"{self.op} {words(self.problem)}: {self.error}"


@dataclass(frozen=True, kw_only=True)
class Tuned(Result):
    """One problem of a `tune`. Times are in µs a call."""

    status: Literal["tuned", "rechecked", "skipped", "unfinished", "failed"]
    """`rechecked`: the stored finalists held. `skipped`: it was tuned before. `unfinished`: the budget ran out."""
    previous_us: float | None = None
    """Of the config that launches got until now, in the same race."""
    count: float = 1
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
    recorded: Mapping[str, float] = field(default_factory=dict)
    """Peers that were timed on another occasion."""
    refused: Mapping[str, str] = field(default_factory=dict)
    """Why each of the other peers has no time."""
    tb_per_s: float | None = None
    tflop_per_s: float | None = None
    share_of_limit: float | None = None
    """The time that the measured hardware limits allow, over `us`."""


AnyResult = TypeVar("AnyResult", bound=Result)


def in_order_of(jobs: "Sequence[Job]", results: Iterable[AnyResult]) -> list[AnyResult]:
    """Problems end in any order. This gives back the order in which they were asked for."""
    positions = {(job.op, *job.problem): position for position, job in enumerate(jobs)}
    return sorted(results, key=lambda result: positions[result.op, *result.problem.values()])
