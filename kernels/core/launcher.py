"""Starting a loaded binary in as little host time as the installed Triton allows."""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.nvidia import driver

from tilefit.db.records import TESTED_TRITONS, minor_version

from .arguments import Address, map_tensors, tensors_in
from .binaries import Binary, load, triton_descriptor
from .driver import prefer_shared_memory
from .plan import Descriptor, Launch

Locate = Callable[[torch.Tensor], tuple[int, int]]
"""Gives the buffer that a planned tensor is a view of, and its distance in bytes from that buffer's start."""

_RELEASE = minor_version(triton.__version__)
_RUN_PARAMETERS = ["gridX", "gridY", "gridZ", "stream", "function"]
_MAX_ENCODINGS = 256
_UNUSED = () if _RELEASE == "3.6" else (None,)

Grid = tuple[int, int, int]
Start = Callable[[Grid, int, list[Any]], None]
"""Launches a grid on a stream, with the kernel's arguments."""


class Step:
    """One launch, with every argument in place but the addresses."""

    __slots__ = ("_containers", "_descriptors", "_grid", "_locate", "_pointers", "_start", "_values")

    def __init__(self, launch: Launch, arch: int, device_index: int, locate: Locate) -> None:
        binary = Binary.of(launch, arch)
        compiled = load(binary, device_index)
        if launch.makes_room:
            prefer_shared_memory(compiled.function)
        arguments = [value for _, value in binary.passed(launch.arguments)]
        containers = any(map(_contains_tensors, arguments))
        self._start, takes_tensor_maps, cluster = _entry_point(compiled, launch.paired, natively=not containers)
        self._grid = launch.grid[0] // cluster, *launch.grid[1:]
        self._locate: Any = locate if containers else None  # It holds the plan's tensors.
        self._values: list[Any] = []
        # Tuples, since the garbage collector does not track those of plain values.
        self._containers: tuple[int, ...] = ()
        self._pointers: tuple[tuple[int, int, int], ...] = ()
        self._descriptors: tuple[tuple[int, int, int, dict[int, Any], Callable[[int], Any]], ...] = ()
        formats = iter(getattr(compiled.metadata, "tensordesc_meta", None) or ())
        for value in arguments:
            position = len(self._values)
            if isinstance(value, torch.Tensor):
                self._pointers += ((position, *locate(value)),)
                self._values.append(None)
            elif isinstance(value, Descriptor):
                encode = _encoder(value, next(formats) if takes_tensor_maps else None)
                self._descriptors += ((position, *locate(value.tensor), {}, encode),)
                self._values += [None, *value.tensor.shape, *value.tensor.stride()] if takes_tensor_maps else [None]
            else:
                self._containers += (position,) * _contains_tensors(value)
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
        self._start(self._grid, stream, values)

    def _address(self, addresses: list[int], tensor: torch.Tensor) -> Address:
        buffer, offset = self._locate(tensor)
        return Address(addresses[buffer] + offset, tensor.dtype)


def _contains_tensors(value: Any) -> bool:
    """Only users' kernels have such arguments, which Triton's own launcher takes apart."""
    return not isinstance(value, torch.Tensor | Descriptor) and bool(tensors_in(value))


@functools.cache
def _entry_point(compiled: Any, paired: bool, natively: bool) -> tuple[Start, bool, int]:
    """The most direct way in that this Triton is known to have.

    With it come whether it takes encoded descriptors, and how many programs it starts for each of the grid's.
    """
    run = getattr(compiled, "run", None)
    if not callable(run) or list(inspect.signature(run).parameters)[:5] != _RUN_PARAMETERS:
        return lambda grid, stream, values: compiled[grid](*values, stream=stream), False, 1
    cluster, metadata = _in_pairs(compiled) if paired else (1, compiled.packed_metadata)
    function, no_hooks, no_scratch = compiled.function, (None, None, None), (None, None)
    native = _native_launcher(compiled) if natively else None
    if native is None:
        return lambda grid, stream, values: run(*grid, stream, function, metadata, *no_hooks, *values), False, cluster
    flags = compiled.metadata.launch_cooperative_grid, compiled.metadata.launch_pdl
    if _RELEASE == "3.6":
        older = function, *flags, *no_scratch, metadata, *no_hooks
        return lambda grid, stream, values: native(*grid, stream, *older, *values), True, cluster
    options = function, *flags, metadata, *no_hooks, *no_scratch, run.arg_annotations, run.kernel_signature
    return lambda grid, stream, values: native(*grid, stream, *options, values), True, cluster


def _in_pairs(compiled: Any) -> tuple[int, Any]:
    """The cluster size and packed metadata that start the same programs in clusters of two, where that is possible.

    The binary stays that of `num_ctas=1`, so each program keeps its id. Only its placement changes.
    """
    warps, shared = compiled.metadata.num_warps, compiled.metadata.shared
    if compiled.packed_metadata != (warps, 1, shared) or _needs_scratch(compiled):
        return 1, compiled.packed_metadata
    return 2, (warps, 2, shared)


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
    if tensor_map_format is None:
        return functools.partial(_describe, descriptor)
    return _TensorMapEncoder(descriptor, tensor_map_format)


def _describe(descriptor: Descriptor, address: int) -> Any:
    return triton_descriptor(descriptor, Address(address, descriptor.tensor.dtype))


class _TensorMapEncoder:
    """Activations arrive at ever new addresses, so encoding skips building and checking a descriptor."""

    __slots__ = ("_dtype", "_fields", "_format")

    def __init__(self, descriptor: Descriptor, tensor_map_format: Any) -> None:
        fields = vars(_describe(descriptor, 0))
        self._dtype = fields.pop("base").dtype
        fields.pop("layout", None)  # The format has it too. The rest are values that the collector does not track.
        self._fields = {name: tuple(value) if type(value) is list else value for name, value in fields.items()}
        self._format = tensor_map_format

    def __call__(self, address: int) -> Any:
        described = SimpleNamespace(base=Address(address, self._dtype), **self._fields)
        return driver.make_tensordesc_arg(described, self._format, *_UNUSED)[0]
