"""Outputs that share memory with themselves or with another argument. A kernel's programs would race on them."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy
import torch

from .plan import span


class Pair(NamedTuple):
    """An output and another tensor of a call, by position among its tensors."""

    output: int
    other: int
    touching: range
    """Distances from the output's address to the other's at which their bounds overlap."""
    in_place: bool
    """Whether they may be the very same elements."""


class Aliasing:
    """The rules for one operator, whose schema marks its outputs.

    `in_place` names inputs that an output may be. None leaves every overlap to the kernel, which may rely on it.
    """

    def __init__(self, schema: torch.FunctionSchema, in_place: Sequence[str] | None) -> None:
        self._names = [each.name for each in schema.arguments]
        self._outputs = [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]
        self._in_place = in_place

    def check_outputs(self, args: Sequence[Any]) -> None:
        for name, tensor in self._tensors(args):
            if name not in self._outputs:
                continue
            if self._in_place is not None and _repeats_elements(tensor):
                raise ValueError(f"{name} must not repeat its elements in memory, got strides {tensor.stride()}")
            if tensor.is_neg():
                raise ValueError(f"{name} must not be a negative view, whose memory holds the opposite sign")

    def pairs(self, args: Sequence[Any]) -> tuple[Pair, ...]:
        """What calls with this layout must watch. Comparing addresses with these is all that most calls pay."""
        if self._in_place is None:
            return ()
        tensors = [(position, *each) for position, each in enumerate(self._tensors(args)) if each[1].numel()]
        return tuple(
            Pair(first, second, _touching(output, other), name in self._in_place and _alike(other, output))
            for first, output_name, output in tensors
            if output_name in self._outputs
            for second, name, other in tensors
            if second > first or name not in self._outputs
        )

    def separated(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """`args` itself, or with a copy for each input that shares an element with an output."""
        tensors, copies = self._tensors(args), {}
        for pair in self.pairs(args):
            (output_name, output), (name, other) = tensors[pair.output], tensors[pair.other]
            if pair.in_place and other.data_ptr() == output.data_ptr():
                continue
            if numpy.shares_memory(_footprint(output), _footprint(other)):
                if name in self._outputs:
                    raise ValueError(f"{output_name} and {name} must not share memory")
                copies[name] = other.detach().clone()
        return tuple(map(copies.get, self._names, args)) if copies else args

    def _tensors(self, args: Sequence[Any]) -> list[tuple[str, torch.Tensor]]:
        return [(name, arg) for name, arg in zip(self._names, args, strict=False) if isinstance(arg, torch.Tensor)]


def _alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    return (first.shape, first.stride()) == (second.shape, second.stride())


def _touching(output: torch.Tensor, other: torch.Tensor) -> range:
    return range(1 - span(other) * other.element_size(), span(output) * output.element_size())


def _footprint(tensor: torch.Tensor) -> numpy.ndarray:
    """An array at the tensor's addresses, for NumPy's exact test of overlap. Its memory must never be read."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr() + 1, True),  # NumPy takes no null pointer, which a meta tensor has.
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
    }
    return numpy.asarray(SimpleNamespace(__array_interface__=interface))


def _repeats_elements(tensor: torch.Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    array = _footprint(tensor)
    # If two indices meet, they still do once shifted so that one is 0 up to the first axis on which they differ.
    slabs = (array[(0,) * axis] for axis in range(array.ndim))
    return any(numpy.shares_memory(slab[:1], slab[1:]) for slab in slabs)
