"""Carries a user's kernel to the tuner's worker processes.

It travels by value, because a worker cannot import what a notebook, a function's body or a running script declared.
"""

import contextlib
import functools
import inspect
import io
import linecache
import pickle
import pkgutil
import sys
from types import ModuleType
from typing import Any

import cloudpickle
import triton
import triton.language as tl

from tilefit.kernels.core.spec import Kernel
from tilefit.kernels.custom.loading import describe, search_last
from tilefit.kernels.custom.registration import USER_KERNELS, enter
from tilefit.kernels.custom.user_kernel import UserKernel


@functools.cache
def pack(kernel: Kernel) -> bytes | None:
    """What `unpack` needs in another process, or None for a built-in kernel."""
    if kernel.name not in USER_KERNELS:
        return None
    declaration = USER_KERNELS[kernel.name].declaration
    stream = io.BytesIO()
    pickle.dump(sys.path, stream)
    with contextlib.ExitStack() as undo:
        if module := sys.modules.get(declaration.wrapper.__module__):
            cloudpickle.register_pickle_by_value(module)
            undo.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            _Pickler(stream).dump(declaration)
        except (TypeError, pickle.PicklingError) as error:
            raise ValueError(
                f"{kernel.name} uses a global that cannot be sent to a worker process: {describe(error)}"
            ) from error
    return stream.getvalue()


@functools.cache
def unpack(packed: bytes) -> Kernel:
    """Registers a kernel that this user's own tuner packed."""
    stream = io.BytesIO(packed)
    for folder in pickle.load(stream):
        search_last(folder)
    user = UserKernel(pickle.load(stream))
    enter(user)
    return user.spec


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value).__name__ not in ("JITFunction", "InterpretedFunction"):
            return super().reducer_override(value)
        function = value.fn
        if function.__module__.partition(".")[0] in ("triton", "tilefit"):
            return pkgutil.resolve_name, (f"{function.__module__}:{function.__qualname__}",)
        options = getattr(value, "kwargs", None) or {
            name: getattr(value, name)
            for name in ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
        }
        # Triton also looks up the names in annotations and defaults, which the bytecode does not mention.
        source = inspect.getsource(function)
        named = {
            name: each
            for name, each in function.__globals__.items()
            if name in source and isinstance(each, ModuleType | tl.constexpr | tl.dtype)
        }
        return _jit, (function, options, named, linecache.getlines(inspect.getfile(function)))


def _jit(function: Any, options: dict[str, Any], named: dict[str, Any], lines: list[str]) -> Any:
    """Jits afresh, since a worker may interpret what its parent would compile."""
    filename = inspect.getfile(function)
    linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)
    function.__globals__.update(named)
    return triton.jit(function, **options)
