"""How a problem reaches a worker. Users' kernels travel by value, so a script or a notebook is never run twice."""

import functools
import importlib
import linecache
import pickle
import sys
import tempfile
from pathlib import Path
from types import FunctionType, ModuleType
from typing import IO, Any, NamedTuple

import cloudpickle
import triton
from triton.runtime.jit import KernelInterface

from tilefit.kernels.core.registry import KERNELS
from tilefit.kernels.core.spec import Kernel, Problem

_JIT_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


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
        if kernel.name in self._built_in:
            return ProblemRef(kernel.name, None, tuple(problem))
        if kernel not in self._files:
            self._files[kernel] = _pack(kernel)
        return ProblemRef(kernel.name, self._files[kernel].name, tuple(problem))

    def close(self) -> None:
        for file in self._files.values():
            file.close()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, KernelInterface) and isinstance(getattr(value, "fn", None), FunctionType):
            return _jit_again, _jit_recipe(value)
        if isinstance(value, FunctionType | type) and (module := sys.modules.get(value.__module__)):
            if _loaded_by_path(module):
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
    options = {name: getattr(jitted, "kwargs", vars(jitted)).get(name) for name in _JIT_OPTIONS}
    # Triton reads the source, so it also needs modules that only annotations name, and a notebook's cells.
    modules = {name: each for name, each in function.__globals__.items() if getattr(each, "__package__", None)}
    modules = {name: each for name, each in modules.items() if each.__package__.partition(".")[0] == "triton"}
    is_gluon = type(jitted).__module__.startswith("triton.experimental.gluon")
    return function, options, modules, linecache.getlines(function.__code__.co_filename), is_gluon


def _jit_again(
    function: FunctionType, options: dict[str, Any], modules: dict[str, ModuleType], lines: list[str], is_gluon: bool
) -> Any:
    function.__globals__.update(modules)
    filename = function.__code__.co_filename
    linecache.cache[filename] = sum(map(len, lines)), None, lines, filename
    jit = importlib.import_module("triton.experimental.gluon").jit if is_gluon else triton.jit
    return jit(function, **options)


def _pack(kernel: Kernel) -> IO[bytes]:
    file = tempfile.NamedTemporaryFile(prefix="tilefit-kernel-")  # noqa: SIM115
    try:
        pickle.dump(sys.path, file)
        _Pickler(file).dump(kernel)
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
    with Path(path).open("rb") as file:
        sys.path += [entry for entry in pickle.load(file) if entry not in sys.path]
        return pickle.load(file)
