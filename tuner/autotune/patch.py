"""Where tilefit steps into Triton's `Autotuner`: at the first call with each key, and at no later one.

Triton computes the key, prunes, and launches. Between pruning and timing it asks its cache on disk, if it has one. So
every autotuner is made to have one, and that question is answered here.
"""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner

from .startup import TUNE, importing, mode

_FATAL = "_tilefit_fatal"
"""On an autotuner whose keys come here: the configs that crashed or hung a worker at the latest one."""

_running: ContextVar[Autotuner | None] = ContextVar("tilefit_autotuner", default=None)


class _NewKey(Exception):
    def __init__(self, key: tuple[Any, ...], configs: Sequence[triton.Config]) -> None:
        self.key = key
        self.configs = configs


@functools.cache
def apply() -> None:
    if not hasattr(Autotuner, "check_disk_cache"):
        print(f"tilefit: Triton {triton.__version__} has an unknown autotuner, which is left alone", file=sys.stderr)
        return
    Autotuner.__init__ = _starting_server(Autotuner.__init__)
    Autotuner.run = _noticing_new_keys(Autotuner.run)
    Autotuner.check_disk_cache = _raising_new_key(Autotuner.check_disk_cache)
    Autotuner._bench = _guarded(Autotuner._bench)
    Autotuner.cache_results = property(lambda self: True, lambda self, value: vars(self).update(cache_results=value))


def _starting_server(tritons: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(tritons)
    def initialize(self: Autotuner, /, *args: Any, **kwargs: Any) -> None:
        tritons(self, *args, **kwargs)
        if mode() == TUNE:
            from .workers import start_server

            start_server()

    return initialize


def _noticing_new_keys(tritons: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(tritons)
    def run(self: Autotuner, /, *args: Any, **kwargs: Any) -> Any:
        token = _running.set(self)
        try:
            return tritons(self, *args, **kwargs)
        except _NewKey as new:
            key, configs = new.key, new.configs
        finally:
            _running.reset(token)
        launch = functools.partial(tritons, self, *args, **kwargs)
        fatal: list[triton.Config] = []
        vars(self)[_FATAL] = fatal
        if kwargs.get("warmup") or not mode():
            return launch()
        with importing():
            from .first_call import first_call  # It imports PyTorch, which may be what is importing Triton.
        named = {**dict(zip(self.arg_names, args, strict=False)), **kwargs}
        return first_call(self, key, configs, named, launch, fatal.extend)

    return run


def _raising_new_key(tritons: Callable[..., bool]) -> Callable[..., bool]:
    @functools.wraps(tritons)
    def check_disk_cache(self: Autotuner, key: Any, configs: Sequence[triton.Config], benchmark: Any) -> bool:
        if _running.get() is self:
            raise _NewKey(key, configs)
        if vars(self).get("cache_results"):
            return tritons(self, key, configs, benchmark)
        benchmark()
        return False

    return check_disk_cache


def _guarded(tritons: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(tritons)
    def bench(self: Autotuner, /, *args: Any, **kwargs: Any) -> Any:
        if mode() and _FATAL not in vars(self):
            from .first_call import leave_to_triton

            leave_to_triton(self, f"{type(self).__name__} times its configs in a way of its own")
        if any(kwargs.get("config") is each for each in vars(self).get(_FATAL, ())):
            return [math.inf] * 3
        return tritons(self, *args, **kwargs)

    return bench
