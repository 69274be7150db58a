"""How a problem reaches a worker. Users' kernels travel by value, so a script or a notebook is never run twice."""

import ast
import functools
import importlib
import inspect
import io
import linecache
import pickle
import sys
import tempfile
import textwrap
from collections.abc import Callable
from pathlib import Path
from types import FunctionType, ModuleType
from typing import IO, Any, NamedTuple

import cloudpickle
import torch
import triton
from triton.runtime.jit import ConstexprFunction, KernelInterface

from tilefit.kernels.core.registry import KERNELS
from tilefit.kernels.core.spec import Kernel, Problem
from tilefit.kernels.custom.spec import UserSpec

_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline", "repr")


class ProblemRef(NamedTuple):
    """A kernel and one of its problems, in a few bytes."""

    kernel: str
    pickled: str | None
    """The file that holds a kernel which workers do not import by themselves."""
    values: tuple[Any, ...]
    engine: str | None = None
    """Where the `Engine` is whose kernels must accept the inputs too."""

    def open(self) -> tuple[Kernel, Problem]:
        kernel = KERNELS[self.kernel] if self.pickled is None else _unpack(self.pickled)
        return kernel, kernel.problem(*self.values)


class PickledKernels:
    def __init__(self, built_in: frozenset[str]) -> None:
        self._built_in = built_in
        self._files: dict[Kernel, IO[bytes]] = {}

    def refer_to(self, kernel: Kernel, problem: Problem) -> ProblemRef:
        if kernel.name in self._built_in and not isinstance(kernel, UserSpec):  # A user's may have taken that name.
            return ProblemRef(kernel.name, None, tuple(problem))
        if kernel not in self._files:
            self._files[kernel] = _pack(kernel)
        return ProblemRef(kernel.name, self._files[kernel].name, tuple(problem))

    def close(self) -> None:
        for file in self._files.values():
            file.close()


class KernelPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, KernelInterface | ConstexprFunction) and isinstance(
            getattr(value, "fn", None), FunctionType
        ):
            return _jit_again, _jit_recipe(value)
        if isinstance(value, triton.Config):  # Its own `__setstate__` drops the attributes that a user added.
            return _config_again, (type(value), vars(value))
        module = sys.modules.get(value.__module__) if isinstance(value, FunctionType | type) else value
        if isinstance(module, ModuleType) and _loaded_by_path(module):
            cloudpickle.register_pickle_by_value(module)
        return super().reducer_override(value)


def _loaded_by_path(module: ModuleType) -> bool:
    """Whether a source file was loaded in a way that `import` in another process would not repeat."""
    package = module.__name__.partition(".")[0]
    if package == "tilefit" or not str(getattr(module, "__file__", "")).endswith(".py"):
        return False
    return not any(finder.find_spec(package, None) for finder in sys.meta_path)


def _jit_recipe(jitted: Any) -> tuple[Any, ...]:
    function = jitted.fn
    if isinstance(jitted, ConstexprFunction):
        decorator = triton.constexpr_function
    else:
        is_gluon = type(jitted).__module__.startswith("triton.experimental.gluon")
        jit = importlib.import_module("triton.experimental.gluon").jit if is_gluon else triton.jit
        given = getattr(jitted, "kwargs", None) or {**vars(jitted), "repr": jitted._repr}
        decorator = functools.partial(jit, **{name: given.get(name) for name in _JIT_OPTIONS})
    # Triton reads the source, so it also needs what only annotations and defaults name, and a notebook's cells.
    filename = function.__code__.co_filename
    names = _names_in(function)
    named = {name: each for name, each in function.__globals__.items() if name in names or _is_tritons_module(each)}
    return function, decorator, named, filename, linecache.getlines(filename)


def _is_tritons_module(value: Any) -> bool:
    return isinstance(value, ModuleType) and value.__name__.partition(".")[0] == "triton"


def _names_in(function: FunctionType) -> set[str]:
    definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    definition.decorator_list = []
    names = {node.id for node in ast.walk(definition) if isinstance(node, ast.Name)}
    return names - {*function.__code__.co_varnames}


def _jit_again(
    function: FunctionType, decorator: Callable[..., Any], named: dict[str, Any], filename: str, lines: list[str]
) -> Any:
    function.__globals__.update(named)
    # cloudpickle may give the code of every file the same name, and Triton finds a source by that name.
    function.__code__ = function.__code__.replace(co_filename=filename)
    linecache.cache[filename] = sum(map(len, lines)), None, lines, filename
    return decorator(function)


def _config_again(kind: type, attributes: dict[str, Any]) -> Any:
    config: Any = object.__new__(kind)
    vars(config).update(attributes)
    return config


def pickled(value: Any) -> bytes:
    """With jitted functions by value, so that loading it does not import their modules."""
    file = io.BytesIO()
    KernelPickler(file).dump(value)
    return file.getvalue()


def _pack(kernel: Kernel) -> IO[bytes]:
    file = tempfile.NamedTemporaryFile(prefix="tilefit-kernel-")  # noqa: SIM115
    try:
        pickle.dump(sys.path, file)
        KernelPickler(file).dump(kernel)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        file.close()
        raise ValueError(
            f"{kernel.name} cannot be sent to the tuner's workers ({error}); its functions may use only values that "
            "can be pickled, or must live in a module that can be imported"
        ) from None
    file.flush()
    return file


@functools.cache
def _unpack(path: str) -> Kernel:
    # For `tl.make_tensor_descriptor`. The allocator that the user's program set does not reach a worker.
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
    with Path(path).open("rb") as file:
        sys.path += [entry for entry in pickle.load(file) if entry not in sys.path]
        return pickle.load(file)
