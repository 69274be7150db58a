"""Which of a problem's races decides its winner. Times are never compared across races."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from .records import TESTED_TRITONS, KernelFacts, Race, canonical, minor_version, recency


class Match(NamedTuple):
    race: Race
    source: Literal["user", "shipped", "nearest"]
    stale: bool


def holds_under(timed_under: str, triton: str, *, shipped: bool) -> bool:
    """Whether a time speaks for this Triton: its own minor version or, if it is shipped, any tested one."""
    releases = {minor_version(timed_under), minor_version(triton)}
    return len(releases) == 1 or (shipped and releases <= set(TESTED_TRITONS))


def source_changed(race: Race, kernel: KernelFacts) -> bool:
    """Whether the source of the winning variant has changed since the race."""
    winner = race.finalists[0]
    return kernel.fingerprints.get(winner.config.get("variant", "")) != winner.fingerprint


def is_stale(race: Race, kernel: KernelFacts, *, shipped: bool = False) -> bool:
    return not holds_under(race.triton, kernel.triton, shipped=shipped) or source_changed(race, kernel)


def preference(match: Match) -> tuple[Any, ...]:
    """The greatest is preferred: fresh before stale, then the user's before the shipped, then the newest."""
    return not match.stale, match.source == "user", recency(match.race.created), match.race.id


def preferred(user: Iterable[Race], shipped: Iterable[Race], kernels: Mapping[str, KernelFacts]) -> list[Match]:
    """One race for each kernel, problem and device. Those of a kernel that is not in `kernels` count as fresh."""
    best: dict[tuple[Any, ...], Match] = {}
    sources: dict[Literal["user", "shipped"], Iterable[Race]] = {"user": user, "shipped": shipped}
    for source, races in sources.items():
        for race in races:
            kernel = kernels.get(race.kernel)
            match = Match(race, source, kernel is not None and is_stale(race, kernel, shipped=source == "shipped"))
            key = race.kernel, canonical({**(kernel.defaults if kernel else {}), **race.problem}), race.device
            best[key] = max(best.get(key, match), match, key=preference)
    return list(best.values())
