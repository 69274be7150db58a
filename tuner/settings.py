"""The options of a tuning run. This module imports nothing heavy."""

from dataclasses import dataclass

SAMPLER_NAMES = "tilefit", "tpe", "random", "exhaustive"


@dataclass(frozen=True, kw_only=True)
class Settings:
    trials: int = 32
    sampler: str = "tilefit"
    seed: int = 0
    force: bool = False
    """Tune again what the user's database already holds."""
    recheck: bool = False
    """Race a stale problem's finalists first, and search only if its winner has lost ground."""
    budget: float | None = None
    """In seconds. With one, the most valuable problems go first."""

    def __post_init__(self) -> None:
        check_search(self.trials, self.sampler, self.seed)


def check_search(trials: int, sampler: str, seed: int) -> None:
    if trials < 1:
        raise ValueError(f"trials must be at least 1, got {trials}")
    if sampler not in SAMPLER_NAMES:
        raise ValueError(f"there is no sampler {sampler!r}; choose from {', '.join(SAMPLER_NAMES)}")
    if seed < 0:
        raise ValueError(f"seed must not be negative, got {seed}")
