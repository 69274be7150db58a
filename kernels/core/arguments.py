"""The arguments of a launch that hold tensors: tuples, reinterpreted tensors and Triton's descriptors."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from triton.runtime.jit import TensorWrapper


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


def tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found
