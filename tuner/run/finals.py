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


class Placed(NamedTuple):
    config: Config
    timing: Timing


Entry = TypeVar("Entry", Trial, Placed)


def distinct(configs: Iterable[Config]) -> list[Config]:
    return list({frozenset(config.items()): config for config in configs}.values())


def _best_of_each_variant(ranked: Sequence[Entry]) -> list[Entry]:
    return list({entry.config["variant"]: entry for entry in reversed(ranked)}.values())


def entrants(trials: Iterable[Trial], invited: Sequence[Config]) -> list[Config]:
    """The leaders, each variant's best, and those of `invited` that passed."""
    ranked = sorted((trial for trial in trials if trial.us), key=lambda trial: trial.us or 0)
    leaders = [trial for trial in ranked[:_LEADERS] if (trial.us or 0) <= (ranked[0].us or 0) * _WITHIN_REACH]
    guests = [trial for trial in ranked if trial.config in invited]
    return distinct(dict(trial.config) for trial in (*leaders, *_best_of_each_variant(ranked), *guests))


def ranking(field: Iterable[Placed], incumbent: Config | None) -> list[Placed]:
    """Best first. The incumbent keeps a tie, so that tuning again does not change results for nothing."""
    ranked = sorted(field, key=lambda placed: placed.timing.us)
    best = ranked[0].timing

    def keeps_first_place(placed: Placed) -> bool:
        noise = min(placed.timing.spread + best.spread, best.us * _WIDEST_TIE)
        return placed.config == incumbent and placed.timing.us - best.us <= noise

    return sorted(ranked, key=lambda placed: not keeps_first_place(placed))


def worth_storing(ranked: Sequence[Placed]) -> list[Placed]:
    """Each variant's best, which a launch may need to fall back on, and the next best while there is room."""
    needed = _best_of_each_variant(ranked)
    spare = [placed for placed in ranked if placed not in needed][: max(_STORED - len(needed), 0)]
    return [placed for placed in ranked if placed in needed or placed in spare]


def lost_ground(old: Race, winner: Config | None, ranked: Sequence[Placed]) -> bool:
    """Whether the old race's winner no longer runs, has been overtaken, or is much slower than it was."""
    now = next((placed.timing for placed in ranked if placed.config == winner), None)
    if now is None:
        return True
    drift, margin = (_DRIFT, _OVERTAKEN) if old.device.arch else (_INTERPRETER_DRIFT, _INTERPRETER_DRIFT)
    least = now.us - now.spread
    return least > ranked[0].timing.us * margin or least > old.finalists[0].us * drift
