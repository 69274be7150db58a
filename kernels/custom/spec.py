"""The spec of a user's kernel, whose configs are a list that each problem and each call may narrow."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from tilefit.db.records import Fields, words

from ..core.device import Device
from ..core.draw import Draw
from ..core.spec import Args, Config, Kernel, Problem
from .knobs import Key, UserConfig, as_stored, without_defaults

VARIANT = "triton"


@dataclass(frozen=True, kw_only=True, eq=False)
class UserSpec(Kernel):
    suits: Callable[[Problem, UserConfig], bool]
    """The user's `valid`."""
    prune: Callable[[Problem, Args, Device], Mapping[Key, UserConfig]]
    """The configs that pruning leaves for some arguments, best first."""
    kept: Mapping[Key, UserConfig] | None
    """None where that depends on the arguments. The tuner, `explain` and warm-up then take those of `inputs`."""

    def for_call(self, problem: Problem, args: Args, device: Device) -> Kernel:
        kept = self.prune(problem, args, device)  # Even without pruning, so that a wrapper's slip is raised at once.
        return self if self.kept is not None else _narrowed(self, tuple(kept.values()))

    def stored_knobs(self, knobs: Fields) -> Config:
        return {name: as_stored(value) for name, value in without_defaults(knobs, self.variants[0].knobs).items()}

    def validated(self, problem: Problem, stored: Fields, device: Device) -> Config | None:
        # Stored values may be lists, which cannot be hashed.
        config = self._kept(problem, device).get(key_of({name: as_stored(each) for name, each in stored.items()}))
        is_valid = config is not None and stored.get("variant") == VARIANT and self.suits(problem, config)
        return {"variant": VARIANT, **config.stored} if config and is_valid else None

    def heuristics(self, problem: Problem, device: Device) -> list[Config]:
        if first := next(self._valid(problem, device), None):
            return [first]
        raise ValueError(f"pruning and `valid` leave no config of {self.name} for {words(problem._asdict())}")

    def fallbacks(self, problem: Problem, device: Device) -> Iterator[Config]:
        return itertools.islice(self._valid(problem, device), 1, None)

    def space(self, problem: Problem, device: Device) -> list[Config]:
        return list(self._valid(problem, device))

    def _valid(self, problem: Problem, device: Device) -> Iterator[Config]:
        configs = self._kept(problem, device).values()
        return ({"variant": VARIANT, **config.stored} for config in configs if self.suits(problem, config))

    def _kept(self, problem: Problem, device: Device) -> Mapping[Key, UserConfig]:
        return _kept_for_inputs(self, problem, device) if self.kept is None else self.kept


def key_of(config: Fields) -> Key:
    return frozenset((name, value) for name, value in config.items() if name != "variant")


@functools.lru_cache(64)
def _kept_for_inputs(spec: UserSpec, problem: Problem, device: Device) -> Mapping[Key, UserConfig]:
    return spec.prune(problem, spec.make_args(problem, Draw("meta")), device)


@functools.lru_cache(256)
def _narrowed(spec: UserSpec, kept: tuple[UserConfig, ...]) -> UserSpec:
    """Cached because lookups are memoized by spec."""
    narrowed = copy.copy(spec)
    vars(narrowed).update(kept={config.key: config for config in kept}, facts=spec.facts)
    return narrowed
