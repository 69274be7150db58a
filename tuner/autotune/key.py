"""One key of an autotuned kernel as the database names it, and what is stored for it."""

import functools
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import torch
import triton
from triton.runtime import Autotuner, Heuristics, KernelInterface

from tilefit.db.autotuned import autotuned_facts
from tilefit.db.lookup import Catalog
from tilefit.db.preference import Match
from tilefit.db.records import DeviceId, Fields, KernelFacts, canonical, knobs_of, words
from tilefit.kernels.core.dtypes import NAMES
from tilefit.kernels.core.fingerprint import fingerprint
from tilefit.kernels.core.spec import Config
from tilefit.kernels.custom.knobs import as_stored
from tilefit.kernels.custom.spec import VARIANT

_DIGEST_LENGTH = 8


class NotTuned(Exception):
    """`fatal` are the configs that crashed or hung where others ran, and would do the same to the program."""

    def __init__(self, reason: str, fatal: Sequence[triton.Config] = ()) -> None:
        super().__init__(reason)
        self.fatal = fatal


class Key(NamedTuple):
    facts: KernelFacts
    problem: Fields
    """The values of the autotuner's `key`, and the tensors' `dtypes`."""
    device: DeviceId
    configs: Mapping[str, triton.Config]
    """Those that pruning left, by the `digest` of their stored form."""

    @classmethod
    def of(
        cls, autotuner: Autotuner, named: Mapping[str, Any], configs: Sequence[triton.Config], device: DeviceId
    ) -> "Key":
        problem = {name: _field(name, named[name]) for name in autotuner.keys if name in named}
        dtypes = (named[name].dtype for name in autotuner.arg_names if hasattr(named.get(name), "dtype"))
        problem["dtypes"] = "/".join(NAMES.get(each, str(each).removeprefix("torch.")) for each in dtypes)
        by_digest: dict[str, triton.Config] = {}
        for config in configs:
            by_digest.setdefault(digest(stored(config)), config)
        fingerprints = {VARIANT: source_fingerprint(autotuner)}
        facts = autotuned_facts(kernel_name(autotuner), problem, fingerprints, triton.__version__)
        return cls(facts, problem, device, by_digest)

    def __str__(self) -> str:
        return f"{self.facts.name} {words(self.problem)}"

    def match(self, catalog: Catalog) -> Match | None:
        """This key's own preferred race, or else the nearest key's."""
        return next(catalog.matches(self.facts, self.problem, self.device), None)

    def allowed(self, match: Match | None) -> list[Config]:
        """The finalists that pruning left, best first. Of another key's, only the winner counts."""
        finalists = match.race.finalists[: 1 if match.source == "nearest" else None] if match else ()
        return [dict(each.config) for each in finalists if digest(each.config) in self.configs]

    def untuned(self, match: Match | None) -> list[Config]:
        """The configs that no fresh race of this key has had to choose from."""
        offered = set(match.race.offered) if match and self.is_settled_by(match) else set()
        return [stored(config) for name, config in self.configs.items() if name not in offered]

    def is_settled_by(self, match: Match | None) -> bool:
        return match is not None and match.source != "nearest" and not match.stale and bool(self.allowed(match))


def kernel_name(autotuner: Autotuner) -> str:
    """`package.module.function`. A script counts as the module that importing it would make."""
    function: FunctionType = autotuner.base_fn
    module, scope = function.__module__, function.__globals__
    if module in ("__main__", "__mp_main__"):
        module = scope["__spec__"].name if scope.get("__spec__") else Path(scope.get("__file__", "__main__")).stem
    return f"{module}.{function.__qualname__.replace('.<locals>', '')}"


def layers(autotuner: Autotuner) -> tuple[list[Heuristics], Any]:
    """The heuristics under an autotuner, outermost first, and the jitted function under those."""
    heuristics, inner = [], autotuner.fn
    while type(inner) is Heuristics:
        heuristics.append(inner)
        inner = inner.fn
    is_tritons = isinstance(inner, KernelInterface) and type(inner).__module__.startswith("triton.")
    if not is_tritons or not isinstance(inner.fn, FunctionType):
        raise TypeError(f"it is wrapped in a {type(inner).__name__}")
    return heuristics, inner


@functools.lru_cache(1024)
def source_fingerprint(autotuner: Autotuner) -> str:
    """Without decorators, which list the configs: one more config must not make the others' times stale."""
    return fingerprint([layers(autotuner)[1]], decorators=False)


def stored(config: triton.Config) -> Config:
    if "variant" in config.kwargs:
        raise ValueError("the knob name `variant` is reserved")
    knobs = {name: as_stored(value) for name, value in config.all_kwargs().items() if (name, value) != ("num_ctas", 1)}
    return {"variant": VARIANT, **knobs}


def digest(config: Fields) -> str:
    return hashlib.sha256(canonical(config).encode()).hexdigest()[:_DIGEST_LENGTH]


def knobs_in_words(configs: Iterable[Fields]) -> str:
    return "; ".join(words(knobs_of(each)) for each in configs)


def _field(name: str, value: Any) -> Any:
    """Problems hold only text, booleans and 64-bit integers."""
    if isinstance(value, torch.Tensor):
        raise TypeError(f"its key holds the tensor {name}, which has no name to be stored under")
    value = as_stored(value)
    return value if isinstance(value, int) and abs(value) < 2**64 else str(value)
