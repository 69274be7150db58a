"""A user's jitted function and the configs that they offer for it."""

import inspect
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import triton
from triton.runtime import Autotuner, Heuristics, KernelInterface

from tilefit.db.records import Fields

MAX_CONFIGS = 100_000
LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")

Knobs = Mapping[str, Sequence[Any]] | Sequence[triton.Config]


class Tunable:
    """A jitted function taken out of its `triton.autotune` and `triton.heuristics`, and its configs in order."""

    def __init__(self, function: Any, knobs: Knobs | None) -> None:
        self.derived: dict[str, Any] = {}
        """The functions that `triton.heuristics` computes arguments with."""
        while isinstance(function, Autotuner | Heuristics):
            if isinstance(function, Heuristics):
                self.derived |= function.values
            elif knobs is None:
                knobs = function.configs
            function = function.fn
        if not isinstance(function, KernelInterface):
            raise TypeError(f"register takes a @triton.jit function first, got {type(function).__name__}")
        if not knobs:
            raise ValueError("knobs must map names to their values, or list at least one triton.Config")
        self.function = function
        parameters = inspect.signature(function.fn).parameters
        self.required = [name for name, each in parameters.items() if each.default is each.empty]
        self.configs = _crossed(knobs) if isinstance(knobs, Mapping) else _listed(knobs)
        """The first that is valid serves an untuned problem."""
        self.values = {name: sorted({each[name] for each in self.configs}, key=_order) for name in self.configs[0]}
        allowed = [*function.arg_names, *LAUNCH_OPTIONS]
        for name in self.values:
            if name == "variant":
                raise ValueError("the knob name `variant` is reserved; give yours another")
            if name not in allowed:
                raise ValueError(
                    f"the knob {name!r} is neither a parameter of {function.fn.__name__} nor a launch option; "
                    f"choose from {', '.join(allowed)}"
                )


def _crossed(knobs: Mapping[str, Sequence[Any]]) -> list[Fields]:
    axes = []
    for name, values in knobs.items():
        if isinstance(values, str) or not isinstance(values, Iterable) or not (axis := list(values)):
            raise ValueError(f"the knob {name} must have a list of values, got {values!r}")
        _check_values(name, axis)
        axes.append(list(dict.fromkeys(axis)))
    if (count := math.prod(map(len, axes))) > MAX_CONFIGS:
        raise ValueError(f"the knobs make {count:,} configs, above the limit of {MAX_CONFIGS:,}")
    # The middle of each list is a safer guess than an end, so configs are ordered by their distance from it.
    spots = sorted(
        itertools.product(*(range(len(axis)) for axis in axes)),
        key=lambda spot: sum(abs(index - (len(axis) - 1) // 2) for index, axis in zip(spot, axes, strict=True)),
    )
    return [{name: axis[index] for name, axis, index in zip(knobs, axes, spot, strict=True)} for spot in spots]


def _listed(configs: Sequence[triton.Config]) -> list[Fields]:
    rows = []
    for config in configs:
        if not isinstance(config, triton.Config):
            raise TypeError(f"a list of knobs must hold triton.Config, got {config!r}")
        if config.pre_hook is not None:
            raise ValueError("a triton.Config with a pre_hook cannot be used; for a zeroed output, use torch.zeros")
        rows.append(config.all_kwargs())
    names = list(dict.fromkeys(name for row in rows for name in row))
    if all(row.get("num_ctas", 1) == 1 for row in rows):
        names = [name for name in names if name != "num_ctas"]
    for name in names:
        _check_values(name, [row.get(name) for row in rows])
    distinct = dict.fromkeys(tuple(row.get(name) for name in names) for row in rows)
    return [dict(zip(names, values, strict=True)) for values in distinct]


def _order(value: Any) -> tuple[int, Any]:
    return (0, value) if isinstance(value, int | float) else (1, str(value))


def _check_values(name: str, values: Sequence[Any]) -> None:
    for value in values:
        if value is not None and type(value) not in (int, float, bool, str):
            raise TypeError(f"the values of {name} are stored, so they must be numbers or strings; got {value!r}")
