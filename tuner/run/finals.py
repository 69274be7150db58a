"""Who enters a final race, and how its result is read."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from tilefit.db.records import Race, Trial
from tilefit.kernels.core.spec import Config

from ..measure.timers import Timing

_LEADERS = 3
_WITHIN_REACH = 1.1
_STORED = 4
_WIDEST_TIE = 0.01  # Wider spreads come from the card's clock, which moves all contenders alike.
# Times of different occasions drift with a card's temperature, and the interpreter's with the machine's load.
_DRIFT, _INTERPRETER_DRIFT = 1.1, 3
_OVERTAKEN = 1.03


class TimedConfig(NamedTuple):
    config: Config
    timing: Timing


Entry = TypeVar("Entry", Trial, TimedConfig)


def distinct(configs: Iterable[Config]) -> list[Config]:
    return list({frozenset(config.items()): config for config in configs}.values())


def _best_of_each_variant(ranked: Sequence[Entry]) -> list[Entry]:
    return list({entry.config["variant"]: entry for entry in reversed(ranked)}.values())


def entrants(trials: Iterable[Trial], always_raced: Sequence[Config]) -> list[Config]:
    """The leaders, each variant's best, and those of `always_raced` that passed."""
    ranked = sorted((trial for trial in trials if trial.us), key=lambda trial: trial.us or 0)
    leaders = [trial for trial in ranked[:_LEADERS] if (trial.us or 0) <= (ranked[0].us or 0) * _WITHIN_REACH]
    included = [trial for trial in ranked if trial.config in always_raced]
    return distinct(dict(trial.config) for trial in (*leaders, *_best_of_each_variant(ranked), *included))


def ranking(entries: Iterable[TimedConfig], incumbent: Config | None) -> list[TimedConfig]:
    """Best first. The incumbent keeps a tie, so that tuning again does not change results for nothing."""
    ranked = sorted(entries, key=lambda timed: timed.timing.us)
    best = ranked[0].timing

    def keeps_first_place(timed: TimedConfig) -> bool:
        noise = min(timed.timing.spread + best.spread, best.us * _WIDEST_TIE)
        return timed.config == incumbent and timed.timing.us - best.us <= noise

    return sorted(ranked, key=lambda timed: not keeps_first_place(timed))


def worth_storing(ranked: Sequence[TimedConfig]) -> list[TimedConfig]:
    """Each variant's best, which a launch may need to fall back on, and the next best while there is room."""
    needed = _best_of_each_variant(ranked)
    spare = [timed for timed in ranked if timed not in needed][: max(_STORED - len(needed), 0)]
    return [timed for timed in ranked if timed in needed or timed in spare]


def lost_ground(old: Race, winner: Config | None, ranked: Sequence[TimedConfig]) -> bool:
    """Whether the old race's winner no longer runs, has been overtaken, or is much slower than it was."""
    now = next((timed.timing for timed in ranked if timed.config == winner), None)
    if now is None:
        return True
    drift, margin = (_DRIFT, _OVERTAKEN) if old.device.arch else (_INTERPRETER_DRIFT, _INTERPRETER_DRIFT)
    least = now.us - now.spread
    return least > ranked[0].timing.us * margin or least > old.finalists[0].us * drift
