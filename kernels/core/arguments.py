"""The arguments of a launch that hold tensors: tuples, reinterpreted tensors and Triton's descriptors."""

import copy
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import torch
import triton.language as tl
from triton.runtime.jit import TensorWrapper

# Triton reads `constexpr` and `do_not_specialize` only on parameters. These mark the fields of a named tuple.
Constant = Annotated[Any, "constant"]
"""Compiled in. It may be a jitted function."""
Varying = Annotated[Any, "varying"]
"""Neither its numbers nor its tensors' alignment make another binary."""


class Address:
    """The least that Triton takes for a tensor."""

    __slots__ = ("address", "dtype")

    def __init__(self, address: int, dtype: torch.dtype) -> None:
        self.address = address
        self.dtype = dtype

    def data_ptr(self) -> int:
        return self.address


def is_triton_descriptor(value: Any) -> bool:
    """Triton's and Gluon's `TensorDescriptor` classes share fields, but no base class."""
    return hasattr(value, "base") and hasattr(value, "block_shape")


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """A copy of `value` with `change(tensor)` in place of each tensor in it."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(map_tensors(change, each) for each in value)
    if type(value) is dict:
        return {name: map_tensors(change, each) for name, each in value.items()}
    if isinstance(value, TensorWrapper):
        base = change(value.base)
        return Address(base.address, value.dtype) if isinstance(base, Address) else TensorWrapper(base, value.dtype)
    if is_triton_descriptor(value):
        value = copy.copy(value)
        value.base, value.block_shape = map_tensors(change, value.base), list(value.block_shape)
    return value


def map_fields(change: Callable[[Any], Any], mark: Any, value: Any) -> Any:
    """A copy of `value` with `change(field)` in place of each field, however deep, that is annotated with `mark`."""
    if not isinstance(value, tuple):
        return value
    marks = getattr(type(value), "__annotations__", {})
    fields = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    changed = (change(each) if marks.get(name) == mark else map_fields(change, mark, each) for name, each in fields)
    return getattr(value, "_make", tuple)(changed)


def as_constant(value: Any) -> Any:
    """A function stays bare, or Triton's cache would know it by its name and not by its source."""
    return value if callable(value) else tl.constexpr(value)


def passed(types: Any, value: Any) -> Iterator[tuple[str, Any]]:
    """The Triton type and the value of each part of an argument that is not compiled in."""
    if isinstance(types, tuple):
        for each in zip(types, value, strict=True):
            yield from passed(*each)
    elif types != "constexpr":
        yield types, value


def tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found
