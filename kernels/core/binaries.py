"""From a planned launch to a compiled binary. Compiling needs no GPU."""

import contextlib
import functools
import json
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature
from triton.tools.tensor_descriptor import TensorDescriptor

from . import warm_cache
from .arguments import Address, map_tensors
from .fingerprint import helpers_first
from .integrity import is_whole_elf
from .plan import Descriptor, Launch, misalignment

_MAX_LOADED = 4096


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
        if launch.function.hash is None:
            settle_cache_keys(launch.function)
        arguments = {name: _specializable(value) for name, value in launch.arguments.items()}
        bound, specialization, _ = _binder(launch.function, arch)(**arguments)
        return cls(launch.function, arch, tuple(specialization), tuple(sorted(launch.options.items())), bound)

    def compile(self) -> Any:
        """Triton's `CompiledKernel`, from its cache on disk if it is there."""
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
    for each in helpers_first([function]):
        hash(each)


def _specializable(value: Any) -> Any:
    if isinstance(value, Descriptor):
        return triton_descriptor(value, _specializable(value.tensor))
    return map_tensors(lambda tensor: Address(misalignment(tensor), tensor.dtype), value)


def _target(arch: int) -> GPUTarget:
    return GPUTarget("cuda", arch, 32)


@functools.cache
def _backend(arch: int) -> Any:
    return make_backend(_target(arch))


@functools.cache
def _binder(function: Any, arch: int) -> Any:
    return create_function_from_signature(function.signature, function.params, _backend(arch))
