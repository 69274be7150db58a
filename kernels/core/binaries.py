"""From a planned launch to a compiled binary. Compiling needs no GPU."""

import contextlib
import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature
from triton.tools.tensor_descriptor import TensorDescriptor

from . import nested_tuples, warm_cache
from .arguments import Address, Varying, map_fields, map_tensors, passed
from .fingerprint import helpers_first
from .integrity import is_whole_elf
from .plan import Descriptor, Launch, misalignment

_MAX_LOADED = 4096

nested_tuples.mend()


def triton_descriptor(descriptor: Descriptor, base: Any) -> Any:
    tensor, block, layout = descriptor
    geometry = list(tensor.shape), list(tensor.stride()), list(block)
    if layout is None:
        return TensorDescriptor(base, *geometry)
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor

    return GluonDescriptor(base, *geometry, layout)


@dataclass(frozen=True)
class Binary:
    """What a launch needs compiled. Launches that share a binary have equal ones."""

    function: Any
    arch: int
    specialization: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]
    bound: dict[str, Any] = field(compare=False, repr=False)

    @classmethod
    def of(cls, launch: Launch, arch: int) -> "Binary":
        settle_cache_keys(launch.function)
        arguments = {name: _specializable(value) for name, value in launch.arguments.items()}
        bound, specialization, _ = _binder(launch.function, arch)(**arguments)
        return cls(launch.function, arch, tuple(specialization), tuple(sorted(launch.options.items())), bound)

    def passed(self, arguments: dict[str, Any]) -> list[tuple[str, Any]]:
        """The types and values that its launcher takes: `arguments` without tuples or constants."""
        types = tuple(each[0] for each in self.specialization)
        return list(passed(types, (self.bound | arguments).values()))

    def compile(self) -> Any:
        """Triton's `CompiledKernel`, from its cache on disk if it is there."""
        compiled = self._compile()
        # The launcher is made from this. A flat one spares each call building tuples, and Triton 3.6 takes no
        # descriptor inside one.
        compiled.src.signature = {str(position): each[0] for position, each in enumerate(self.passed({}))}
        return compiled

    def _compile(self) -> Any:
        options = dict(self.options)
        parsed, signature, constants, attributes = self.function._pack_args(
            _backend(self.arch), options, self.bound, list(self.specialization), options
        )
        source: Any = ASTSource
        if self.function.is_gluon():
            from triton.experimental.gluon._runtime import GluonASTSource as source  # type: ignore[no-redef]
        request = source(self.function, signature, constants, attributes), _target(self.arch), parsed.__dict__
        with warm_cache.as_when_warmed():
            with contextlib.suppress(json.JSONDecodeError, UnicodeDecodeError):
                if is_whole_elf((compiled := triton.compile(*request)).kernel):
                    return compiled
            with triton.knobs.compilation.scope():  # Triton trusts a damaged file in its own cache. This replaces it.
                triton.knobs.compilation.always_compile = True
                return triton.compile(*request)


@functools.lru_cache(_MAX_LOADED)
def load(binary: Binary, device_index: int) -> Any:
    """The binary, compiled and loaded on a device."""
    if binary in _uncompilable:
        raise RuntimeError(_uncompilable[binary])
    try:
        compiled = binary.compile()
    except (triton.TritonError, RuntimeError) as error:
        _uncompilable[binary] = str(error)  # Or every new batch size would wait for the same failure.
        raise
    with torch.cuda.device(device_index):
        compiled[1, 1, 1]  # Indexing puts it on the device, and raises if that lacks the registers or shared memory.
    compiled.asm.clear()  # Half a megabyte of intermediate code, which a loaded binary never reads.
    # Later Tritons unload a collected kernel, which a captured CUDA graph may still launch.
    _resident.setdefault((compiled.hash, device_index), compiled)
    return _resident[compiled.hash, device_index]


_uncompilable: dict[Binary, str] = {}
_resident: dict[tuple[str, int], Any] = {}


def settle_cache_keys(function: Any) -> None:
    """Triton 3.6's key for a function depends on which of its helpers were hashed before it.

    Processes with different histories would then miss each other's binaries in the cache on disk.
    """
    if isinstance(function, JITFunction) and function.hash is None:
        for each in helpers_first([function]):
            hash(each)


def _unremarkable(value: Any) -> Any:
    """A value of the same Triton type that is neither 1 nor a multiple of 16."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_unremarkable, value))
    if isinstance(value, torch.Tensor):
        return Address(1, value.dtype)
    return value | 3 if type(value) is int else value


def for_triton(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """An argument as Triton takes it, with `change(tensor)` in place of each tensor."""
    if isinstance(value, Descriptor):
        return triton_descriptor(value, change(value.tensor))
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(for_triton(change, each) for each in value)
    settle_cache_keys(value)
    return map_tensors(change, value)


def _specializable(value: Any) -> Any:
    unremarkable = map_fields(_unremarkable, Varying, value)
    return for_triton(lambda tensor: Address(misalignment(tensor), tensor.dtype), unremarkable)


def _target(arch: int) -> GPUTarget:
    return GPUTarget("cuda", arch, 32)


@functools.cache
def _backend(arch: int) -> Any:
    return make_backend(_target(arch))


@functools.cache
def _binder(function: Any, arch: int) -> Any:
    return create_function_from_signature(function.signature, function.params, _backend(arch))
