"""Which config the first call with a key gets. Triton then keeps it for that key, as if it had found it itself."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError

from tilefit.db.errors import DatabaseError
from tilefit.db.lookup import Catalog
from tilefit.db.preference import Match
from tilefit.db.records import printable
from tilefit.kernels.core.choice import current_chooser
from tilefit.kernels.core.device import default_torch_device, identify

from .key import Key, NotTuned, digest, kernel_name
from .startup import TUNE, importing, mode
from .workers import workers_of

# Triton's autotuner passes over a config that raises one of these, which it does before it launches anything.
_CANNOT_LAUNCH = OutOfResources, CompileTimeAssertionFailure, PTXASError

_left_to_triton: set[str] = set()


def first_call(
    autotuner: Autotuner,
    tritons_key: tuple[Any, ...],
    configs: Sequence[triton.Config],
    named: Mapping[str, Any],
    launch: Callable[[], Any],
    spare_triton: Callable[[Sequence[triton.Config]], None],
) -> Any:
    """`launch` is Triton's own way of making this call, which times `configs` unless the key is in its cache."""
    capturing = _is_capturing()
    try:
        choices = list(configs) if len(configs) == 1 else _stored_choices(autotuner, configs, named, capturing)
    except Exception as error:  # The program must run as it would without tilefit.
        choices = []
        leave_to_triton(autotuner, " ".join(str(error).split()) or type(error).__name__)
        spare_triton(error.fatal if isinstance(error, NotTuned) else [])
    # Timing would break a capture, so any config must do, but only for this call.
    for config in [*choices, *configs] if capturing else choices:
        autotuner.cache[tritons_key] = config
        try:
            if not capturing and len(configs) > 1:
                autotuner.pre_hook({**named, **config.all_kwargs()}, reset_only=True)  # As Triton does after timing.
            return launch()
        except _CANNOT_LAUNCH:
            del autotuner.cache[tritons_key]
        finally:
            if capturing:
                autotuner.cache.pop(tritons_key, None)
    return launch()


def leave_to_triton(autotuner: Autotuner, reason: str) -> None:
    """Says so once for each kernel."""
    if (name := kernel_name(autotuner)) not in _left_to_triton:
        _left_to_triton.add(name)
        say(f"{name} is left to Triton's autotuner: {reason}")


def say(line: str) -> None:
    """Not as a warning, which the program may have silenced or turned into an error."""
    if sys.stderr is not None:
        sys.stderr.write(f"tilefit: {printable(line)}\n")
        sys.stderr.flush()


def _stored_choices(
    autotuner: Autotuner, configs: Sequence[triton.Config], named: Mapping[str, Any], capturing: bool
) -> list[triton.Config]:
    key = Key.of(autotuner, named, configs, identify(default_torch_device()).id)
    is_tuning = mode() == TUNE
    match = key.match(_first_reading(os.environ.get("TILEFIT_DB")) if is_tuning else current_chooser().catalog)
    if is_tuning and not capturing and key.untuned(match):
        match = _tune(autotuner, key, named)
    if match:
        own = match.race.finalists if match.source != "nearest" else ()
        times = {digest(each.config): [each.us / 1000] * 3 for each in own}  # Triton's three quantiles, in ms.
        autotuner.configs_timings = {config: times[name] for name, config in key.configs.items() if name in times}
    return [key.configs[digest(config)] for config in key.allowed(match)]


def _tune(autotuner: Autotuner, key: Key, named: Mapping[str, Any]) -> Match:
    workers = workers_of(default_torch_device().index)  # They start while the tuner is imported.
    with importing():
        from .session import tune_once
    return tune_once(autotuner, key, named, workers, say)


@functools.cache
def _first_reading(location: str | None) -> Catalog:
    """A launch's lookup would warn of a database that tuning has yet to make."""
    try:
        return Catalog(location, strict=True)
    except DatabaseError:
        return Catalog.of([])


def _is_capturing() -> bool:
    with contextlib.suppress(RuntimeError):  # There is no CUDA.
        return torch.cuda.is_current_stream_capturing()
    return False
