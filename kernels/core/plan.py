"""A plan: the launches and workspace of a call, worked out on tensors that have a layout but no data.

So one plan serves every call with that layout, and the compile pool and warm-up need no GPU memory.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from .arguments import Constant, as_constant, map_fields
from .device import Device

ALIGNMENT = 16
MAX_COUNTERS = 4096


class Unsupported(Exception):
    """A variant cannot read these arguments' layout. The next config in the lookup order takes the call."""


class Descriptor(NamedTuple):
    """A TMA descriptor, as an argument of a launch. Gluon kernels also give its shared-memory `layout`."""

    tensor: torch.Tensor
    block: Sequence[int]
    layout: Any = None


class Launch(NamedTuple):
    function: Any
    grid: tuple[int, int, int]
    arguments: dict[str, Any]
    """By name, in the order of the function's parameters."""
    options: dict[str, Any]
    paired: bool
    makes_room: bool = False


class Hook(NamedTuple):
    """Host code that every call runs between its launches. It gets `arguments` with the call's real tensors."""

    function: Callable[[dict[str, Any]], object]
    arguments: dict[str, Any]


def stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor without data that has the shape, strides and alignment of `tensor`."""
    offset = misalignment(tensor) // tensor.element_size()
    storage = torch.empty(offset + span(tensor), dtype=tensor.dtype, device="meta")
    return storage.as_strided(tensor.shape, tensor.stride(), offset)


def span(tensor: torch.Tensor) -> int:
    """How many elements lie from its first to its last, gaps included."""
    return sum(max(size - 1, 0) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) + 1


def misalignment(tensor: torch.Tensor) -> int:
    return (byte_offset(tensor) if tensor.is_meta else tensor.data_ptr()) % ALIGNMENT


def byte_offset(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def fits_tma(tensor: torch.Tensor) -> bool:
    """Whether a descriptor can be made of `tensor`."""
    *outer, inner = tensor.stride()
    steps = [stride * tensor.element_size() for stride in outer]
    return (
        tensor.numel() > 0
        and inner == 1
        and misalignment(tensor) == 0
        and all(step > 0 and step % ALIGNMENT == 0 for step in steps)
        and max(tensor.shape) < 2**31
    )


class Plan:
    """Collects launches. Their tensors must be views of the call's arguments or of what `empty` and `counters` gave."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.steps: list[Launch | Hook] = []
        self.allocations: list[torch.Tensor] = []
        self.counter_block: torch.Tensor | None = None

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Uninitialised, contiguous memory that belongs to one call."""
        self.allocations.append(torch.empty(tuple(shape), dtype=dtype, device="meta"))
        return self.allocations[-1]

    def counters(self, count: int) -> torch.Tensor:
        """int32 zeros that no concurrent launch shares. A launch must leave them zero."""
        if count > MAX_COUNTERS:
            raise Unsupported(f"{count} counters are needed, and a launch has {MAX_COUNTERS}")
        if self.counter_block is None:
            self.counter_block = torch.empty(MAX_COUNTERS, dtype=torch.int32, device="meta")
        return self.counter_block[:count]

    def launch(
        self,
        function: Any,
        grid: Sequence[int],
        /,
        *args: Any,
        paired: bool = False,
        makes_room: bool = False,
        **keywords: Any,
    ) -> None:
        """Declares `function[grid](*args, **keywords)`. An empty grid launches nothing.

        A function with a `PDL` parameter may start before the kernel ahead of it ends, where the device allows. The
        parameter is filled in here, and every program must call `await_inputs(PDL)` before it touches memory.

        `paired` asks for programs 0 and 1, 2 and 3, and so on to run on neighbouring SMs, whose loads of the same
        lines reach L2 as one. Otherwise an overlapped launch takes the SMs in whatever order they fall free.

        `makes_room` is for a short kernel ahead of a product. An SM divides its memory between L1 and shared memory
        only while idle, so without this the product's programs crowd onto the SMs that fall idle first.
        """
        if 0 in grid:
            return
        # Triton 3.10 stops fusing multiply-adds by default, which would change our kernels' speed and bits.
        keywords.setdefault("enable_fp_fusion", True)
        names = function.arg_names
        if "PDL" in names:
            overlaps = keywords.setdefault("PDL", self.device.has_pdl)
            keywords["launch_pdl"] = overlaps
        given = dict(zip(names, args, strict=False)) | {name: keywords.pop(name) for name in names if name in keywords}
        arguments = {name: map_fields(as_constant, Constant, given[name]) for name in names if name in given}
        x, y, z = (*grid, 1, 1)[:3]
        paired = paired and self.device.has_clusters and x % 2 == 0
        self.steps.append(Launch(function, (x, y, z), arguments, keywords, paired, makes_room and self.device.has_pdl))

    def mark(self) -> tuple[int, int]:
        return len(self.steps), len(self.allocations)

    def rewind(self, mark: tuple[int, int]) -> None:
        """Forgets what was declared since `mark`."""
        del self.steps[mark[0] :], self.allocations[mark[1] :]
