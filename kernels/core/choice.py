"""Which config a launch gets: an override, a race for the problem, the nearest race, or the heuristic."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from tilefit.db.forking import fork_safe_lock
from tilefit.db.lookup import Catalog
from tilefit.db.neighbours import BATCH_REACH
from tilefit.db.records import Race, words
from tilefit.db.settings import switch

from .device import Device
from .proof import is_locked, warn_of_lock
from .registry import find
from .spec import Config, Kernel, Problem

_MAX_MEMOIZED = 16384
_MAX_RACES_TRIED, _MAX_RACES_READ = 4, 32
_MAX_FALLBACKS = 32
_TOLERATED_MISFIT = 1.04

Overrides = tuple[tuple[str, tuple[tuple[str, Any], ...], tuple[tuple[str, Any], ...]], ...]
"""Innermost first: a kernel's name, the problem fields that select its operator, and knob values."""

overrides: ContextVar[Overrides] = ContextVar("tilefit_overrides", default=())


class Choice(NamedTuple):
    config: Config
    source: str
    """`override`, `user`, `shipped`, `nearest` or `heuristic`."""
    race: Race | None = None
    stale: bool = False
    locked: bool = False
    """Its variant has yet to pass a race under this untested Triton release, so launches pass it over."""


def deterministic() -> bool:
    return switch("TILEFIT_DETERMINISTIC")


def ranked(kernel: Kernel, problem: Problem, device: Device, catalog: Catalog) -> Iterator[Choice]:
    """The valid configs for a problem in lookup order, locked ones included. The last is the portable heuristic."""
    kernel.require_support(problem, device)
    if deterministic() and kernel.batch_invariant is not None:
        yield Choice(kernel.batch_invariant(problem, device), "heuristic")
        return

    def locked(config: Config) -> bool:
        return is_locked(kernel, kernel.variant(config["variant"]), device, catalog)

    usable_races = set()
    for match in itertools.islice(catalog.matches(kernel.facts, kernel.stored(problem), device.id), _MAX_RACES_READ):
        if match.source == "nearest" and not _carries_over(kernel, match.race, problem, device):
            continue
        for finalist in match.race.finalists:
            if config := kernel.validated(problem, finalist.config, device):
                usable_races.add(match.race.id)
                yield Choice(config, match.source, match.race, match.stale, locked(config))
        if len(usable_races) == _MAX_RACES_TRIED:
            break
    for config in kernel.heuristics(problem, device):
        yield Choice(config, "heuristic", locked=locked(config))
    for config in itertools.islice(kernel.fallbacks(problem, device), _MAX_FALLBACKS):
        yield Choice(config, "heuristic")


def _carries_over(kernel: Kernel, race: Race, problem: Problem, device: Device) -> bool:
    """Whether the race's best finalist that can run this problem also fits it: its tiles may spill into one more wave.

    A race of a like problem is trusted over the estimates, unless its config fits clearly worse here than there.
    """
    config = next(filter(None, (kernel.validated(problem, each.config, device) for each in race.finalists)), None)
    if config is None or device.interprets:
        return True
    sizes = (kernel.batch, *kernel.sizes)
    tuned = problem._replace(**{key: value for key, value in race.problem.items() if key in sizes})
    variant = kernel.variant(config["variant"])
    searched, misfit = variant.searches(problem, config, device), variant.misfit(problem, config, device)
    if not _are_alike(kernel, tuned, problem, device):
        return (
            searched
            and misfit <= _TOLERATED_MISFIT
            and kernel.heuristics(problem, device)[0]["variant"] == variant.name
        )
    if not searched and variant.searches(tuned, config, device):
        return False
    return misfit <= _TOLERATED_MISFIT * max(variant.misfit(tuned, config, device), 1)


def _are_alike(kernel: Kernel, tuned: Problem, problem: Problem, device: Device) -> bool:
    """Whether they have the same sizes, and batch sizes that are neighbours or that the heuristic treats the same."""
    if any(getattr(tuned, size) != getattr(problem, size) for size in kernel.sizes):
        return False
    if kernel.batch is None or getattr(problem, kernel.batch) <= BATCH_REACH * getattr(tuned, kernel.batch):
        return True
    return kernel.heuristics(tuned, device)[0] == kernel.heuristics(problem, device)[0]


class Chooser:
    """The memoized lookup over one reading of the databases."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self._first = functools.lru_cache(_MAX_MEMOIZED)(lambda *subject: next(self._launchable(*subject)))

    def choices(self, kernel: Kernel, problem: Problem, device: Device) -> Iterator[Choice]:
        """What a launch tries, in order, under the caller's overrides. Few launches need more than the first."""
        found = self._launchable(kernel, problem, device)
        for name, fixed, knobs in overrides.get():
            if name == kernel.name and all(getattr(problem, key) == value for key, value in fixed):
                yield Choice(_overridden(kernel, problem, device, found, dict(knobs)), "override")
                return
        yield self._first(kernel, problem, device)
        yield from itertools.islice(found, 1, None)

    def _launchable(self, kernel: Kernel, problem: Problem, device: Device) -> Iterator[Choice]:
        for place, choice in enumerate(ranked(kernel, problem, device, self.catalog)):
            if not choice.locked:
                yield choice
            elif place == 0:
                warn_of_lock(kernel.facts.triton)


def _overridden(kernel: Kernel, problem: Problem, device: Device, found: Iterator[Choice], knobs: Config) -> Config:
    guesses = itertools.chain(kernel.heuristics(problem, device), kernel.fallbacks(problem, device))
    for base in itertools.chain((choice.config for choice in found), guesses, [knobs]):
        if base.get("variant") == knobs.get("variant", base.get("variant")):
            if config := kernel.validated(problem, base | knobs, device):
                return config
    raise ValueError(
        f"the override {words(knobs)} is not a valid config of {kernel.name} for {words(problem._asdict())} on "
        f"{device.name}; `tilefit ops {kernel.name}` lists its knobs"
    )


@contextlib.contextmanager
def override(op: str, config: Mapping[str, Any] | None = None, /, **knobs: Any) -> Iterator[None]:
    """Within the block, this thread's calls of `op` use these knob values. Knobs left out keep their looked-up ones."""
    target = find(getattr(op, "__name__", op))
    knobs = target.kernel.stored_knobs({**(config or {}), **knobs})
    variants = [target.kernel.variant(knobs["variant"])] if "variant" in knobs else target.kernel.variants
    for knob, value in knobs.items():
        values = list(dict.fromkeys(each for variant in variants for each in variant.knobs.get(knob, ())))
        if knob != "variant" and value not in values:
            known = ", ".join(dict.fromkeys(name for variant in variants for name in variant.knobs))
            raise ValueError(
                f"{knob} must be one of {values}, got {value!r}"
                if values
                else f"{target.op} has no knob {knob!r}; it has {known}"
            )
    entry = target.kernel.name, tuple(target.fixed.items()), tuple(sorted(knobs.items()))
    token = overrides.set((entry, *overrides.get()))
    try:
        yield
    finally:
        overrides.reset(token)


_chooser: Chooser | None = None
_chooser_lock = fork_safe_lock()


def current_chooser() -> Chooser:
    global _chooser
    with _chooser_lock:
        if _chooser is None:
            _chooser = Chooser(Catalog())
        return _chooser


def replace_chooser(chooser: Chooser | None) -> None:
    global _chooser
    with _chooser_lock:
        _chooser = chooser
