"""Starting a loaded binary in as little host time as the installed Triton allows."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton

from tilefit.db.records import TESTED_TRITONS, minor_version

from .arguments import Address, map_tensors, tensors_in
from .binaries import Binary, load, triton_descriptor
from .plan import Descriptor, Launch

Locate = Callable[[torch.Tensor], tuple[int, int]]
"""Gives the buffer that a planned tensor is a view of, and its distance in bytes from that buffer's start."""

_RELEASE = minor_version(triton.__version__)
_RUN_PARAMETERS = ["gridX", "gridY", "gridZ", "stream", "function"]
_MAX_ENCODINGS = 256

Start = Callable[[int, list[Any]], None]
"""Launches on a stream, with the kernel's arguments."""


class Step:
    """One launch, with every argument in place but the addresses."""

    __slots__ = ("_containers", "_descriptors", "_locate", "_pointers", "_start", "_values")

    def __init__(self, launch: Launch, arch: int, device_index: int, locate: Locate) -> None:
        binary = Binary.of(launch, arch)
        compiled = load(binary, device_index)
        containers = [name for name, value in launch.arguments.items() if _contains_tensors(value)]
        self._start, takes_tensor_maps = _entry_point(compiled, launch, natively=not containers)
        self._locate = locate
        self._containers: list[int] = []
        self._values: list[Any] = []
        self._pointers: list[tuple[int, int, int]] = []
        self._descriptors: list[tuple[int, int, int, dict[int, Any], Callable[[int], Any]]] = []
        formats = iter(getattr(compiled.metadata, "tensordesc_meta", None) or ())
        for name, default in binary.bound.items():
            value = launch.arguments.get(name, default)
            position = len(self._values)
            if isinstance(value, torch.Tensor):
                self._pointers.append((position, *locate(value)))
                self._values.append(None)
            elif isinstance(value, Descriptor):
                encode = _encoder(value, next(formats) if takes_tensor_maps else None)
                self._descriptors.append((position, *locate(value.tensor), {}, encode))
                self._values += [None, *value.tensor.shape, *value.tensor.stride()] if takes_tensor_maps else [None]
            else:
                self._containers += [position] * (name in containers)
                self._values.append(value)

    def __call__(self, addresses: list[int], stream: int) -> None:
        values = self._values.copy()
        for position, buffer, offset in self._pointers:
            values[position] = addresses[buffer] + offset
        for position, buffer, offset, encodings, encode in self._descriptors:
            address = addresses[buffer] + offset
            encoded = encodings.get(address)
            if encoded is None:
                if len(encodings) >= _MAX_ENCODINGS:
                    encodings.clear()
                encoded = encodings[address] = encode(address)
            values[position] = encoded
        for position in self._containers:
            values[position] = map_tensors(functools.partial(self._address, addresses), values[position])
        self._start(stream, values)

    def _address(self, addresses: list[int], tensor: torch.Tensor) -> Address:
        buffer, offset = self._locate(tensor)
        return Address(addresses[buffer] + offset, tensor.dtype)


def _contains_tensors(value: Any) -> bool:
    """Only users' kernels have such arguments, which Triton's own launcher takes apart."""
    return not isinstance(value, torch.Tensor | Descriptor) and bool(tensors_in(value))


def _entry_point(compiled: Any, launch: Launch, natively: bool) -> tuple[Start, bool]:
    """The most direct way in that this Triton is known to have, and whether it takes encoded descriptors."""
    run = getattr(compiled, "run", None)
    if not callable(run) or list(inspect.signature(run).parameters)[:5] != _RUN_PARAMETERS:
        return lambda stream, values: compiled[launch.grid](*values, stream=stream), False
    grid, metadata = _in_pairs(compiled, launch.grid) if launch.paired else (launch.grid, compiled.packed_metadata)
    x, y, z = grid
    function, no_hooks, no_scratch = compiled.function, (None, None, None), (None, None)
    native = _native_launcher(compiled) if natively else None
    if native is None:
        return lambda stream, values: run(x, y, z, stream, function, metadata, *no_hooks, *values), False
    flags = compiled.metadata.launch_cooperative_grid, compiled.metadata.launch_pdl
    if _RELEASE == "3.6":
        older = *flags, *no_scratch, metadata, *no_hooks
        return lambda stream, values: native(x, y, z, stream, function, *older, *values), True
    options = *flags, metadata, *no_hooks, *no_scratch, run.arg_annotations, run.kernel_signature
    return lambda stream, values: native(x, y, z, stream, function, *options, values), True


def _in_pairs(compiled: Any, grid: tuple[int, int, int]) -> tuple[tuple[int, int, int], Any]:
    """The grid and packed metadata that start the same programs in clusters of two.

    The binary stays that of `num_ctas=1`, so each program keeps its id. Only its placement changes.
    """
    warps, shared = compiled.metadata.num_warps, compiled.metadata.shared
    if compiled.packed_metadata != (warps, 1, shared) or _needs_scratch(compiled):
        return grid, compiled.packed_metadata
    return (grid[0] // 2, *grid[1:]), (warps, 2, shared)


def _native_launcher(compiled: Any) -> Callable[..., None] | None:
    """The C function under Triton's `run`, whose Python layers would encode every descriptor at every launch."""
    if _RELEASE not in TESTED_TRITONS or _needs_scratch(compiled) or getattr(compiled.run, "gsan_enabled", False):
        return None
    launch = getattr(compiled.run, "launch", None)
    if inspect.isfunction(launch) and compiled.metadata.tensordesc_meta:
        launch = inspect.getclosurevars(launch).nonlocals.get("launcher")
    return launch if inspect.isbuiltin(launch) else None


def _needs_scratch(compiled: Any) -> bool:
    return bool(compiled.metadata.global_scratch_size or compiled.metadata.profile_scratch_size)


def _encoder(descriptor: Descriptor, tensor_map_format: Any) -> Callable[[int], Any]:
    def describe(address: int) -> Any:
        return triton_descriptor(descriptor, Address(address, descriptor.tensor.dtype))

    if tensor_map_format is None:
        return describe
    from triton.backends.nvidia.driver import make_tensordesc_arg

    # Activations arrive at ever new addresses, so encoding skips building and checking a descriptor.
    template = vars(describe(0))
    unused = () if _RELEASE == "3.6" else (None,)

    def encode(address: int) -> Any:
        return make_tensordesc_arg(_Described(template, address), tensor_map_format, *unused)[0]

    return encode


class _Described:
    def __init__(self, template: dict[str, Any], address: int) -> None:
        self.__dict__.update(template, base=Address(address, template["base"].dtype))
