"""A user's jitted function, and what `triton.autotune` and `triton.heuristics` around it say."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from triton.backends.nvidia.compiler import CUDAOptions
from triton.runtime import Autotuner, Heuristics, KernelInterface
from triton.runtime.errors import AutotunerError

from .knobs import LAUNCH_OPTIONS, Key, Knobs, UserConfig, by_key, read_knobs

Derived = list[tuple[str, Callable[[dict[str, Any]], Any]]]
"""The arguments that `triton.heuristics` computes, in order."""

T = TypeVar("T")

# These serve Triton's own timing, and need not survive pickling for the tuner's workers.
_TIMING_STATE = ("fn", "base_fn", "cache", "configs_timings", "do_bench", "_do_bench", "pre_hook", "post_hook", "nargs")


class Tunable:
    def __init__(self, function: Any, knobs: Knobs | None) -> None:
        self.before_config: Derived = []
        self.after_config: Derived = []
        autotuner = None
        while isinstance(function, Autotuner | Heuristics):
            if isinstance(function, Heuristics):
                self.after_config += function.values.items()
            elif autotuner is None:
                autotuner = function
                self.before_config, self.after_config = self.after_config, []
            function = function.fn
        if not isinstance(function, KernelInterface) or not inspect.isfunction(getattr(function, "fn", None)):
            raise TypeError(f"register takes a @triton.jit function first, got {type(function).__name__}")
        self.function = function
        parameters = inspect.signature(function.fn).parameters
        if any(each.kind is each.VAR_POSITIONAL for each in parameters.values()):
            raise TypeError(f"{function.fn.__name__} must take a tuple in place of its *args")

        offered = autotuner.configs if autotuner and knobs is None else knobs
        if not offered:
            raise ValueError("knobs must map names to their values, or list at least one triton.Config")
        self._listed, self.values = read_knobs(offered)
        self._check_names()
        self.configs = by_key(self._listed, self.values)
        """The first that is valid serves an untuned problem."""

        self.reset_to_zero: list[str] = autotuner.reset_to_zero if autotuner else []
        self.restored: list[str] = []
        """The arguments that the autotuner would put back between two trials."""
        self.pruner = None
        if autotuner:
            has_hooks = autotuner.user_defined_pre_hook or autotuner.user_defined_post_hook
            self.restored = function.arg_names if has_hooks else [*autotuner.reset_to_zero, *autotuner.restore_value]
            # Triton does not prune a lone config.
            if _has_pruning(autotuner) and (knobs is not None or len(self._listed) > 1):
                self.pruner = _copy(autotuner, **dict.fromkeys(_TIMING_STATE))

    def kept(self, positional: Mapping[str, Any], keywords: Mapping[str, Any]) -> Mapping[Key, UserConfig]:
        """What Triton's pruning leaves for a launch, in its order. It may hold configs that a pruner made up."""
        if self.pruner is None:
            return self.configs
        # Some pruners edit the list or its configs, which must not reach the next launch.
        configs = [_copy(config, kwargs=dict(config.kwargs)) for config in self._listed]
        pruner = _copy(self.pruner, configs=configs, nargs=dict(positional), fn=self.function)
        try:
            return by_key(pruner.prune_configs(dict(keywords)), self.values)
        except AutotunerError:
            return {}

    def _check_names(self) -> None:
        options = [each.name for each in dataclasses.fields(CUDAOptions)]
        for name in self.values:
            if name == "variant":
                raise ValueError("the knob name `variant` is reserved; give yours another")
            if name not in self.function.arg_names and name not in options:
                raise ValueError(
                    f"the knob {name!r} is neither a parameter of {self.function.fn.__name__} nor a launch option; "
                    f"choose from {', '.join([*self.function.arg_names, *LAUNCH_OPTIONS])}"
                )


def _has_pruning(autotuner: Autotuner) -> bool:
    overridden = type(autotuner).prune_configs is not Autotuner.prune_configs
    return bool(overridden or autotuner.early_config_prune or autotuner.perf_model)


def _copy(value: T, **changes: Any) -> T:
    """`copy.copy` would go through `triton.Config.__setstate__`, which drops the attributes that a user added."""
    copied = object.__new__(type(value))
    vars(copied).update(vars(value), **changes)
    return copied
