"""Argument checks, whose errors name the argument, what was expected and what came."""

import math
from collections.abc import Sequence
from typing import Any

import torch


def tensor(
    name: str,
    value: Any,
    dtypes: torch.dtype | Sequence[torch.dtype] | None,
    shape: Sequence[int | str] | None = None,
) -> Any:
    """Checks a tensor's dtype and shape, in which a string names an axis of any length. Returns its shape."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    allowed = (dtypes,) if isinstance(dtypes, torch.dtype) else dtypes
    if allowed is not None and value.dtype not in allowed:
        raise TypeError(f"{name} must have dtype {_alternatives(allowed)}, got {value.dtype}")
    if shape is not None and (
        value.dim() != len(shape)
        or any(not isinstance(want, str) and want != got for want, got in zip(shape, value.shape, strict=True))
    ):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(value.shape)}")
    return value.shape


def vector(name: str, value: Any, dtypes: torch.dtype | Sequence[torch.dtype] | None, length: int) -> torch.Tensor:
    """Checks that a tensor of any shape has `length` elements. Returns it as a 1-D view."""
    tensor(name, value, dtypes)
    if value.numel() != length:
        raise ValueError(f"{name} must have {length} elements, got shape {list(value.shape)}")
    try:
        return value.view(length)
    except (RuntimeError, ValueError):
        raise ValueError(
            f"{name} must have evenly spaced elements, got shape {list(value.shape)} with strides {value.stride()}"
        ) from None


def integer(name: str, value: Any) -> None:
    if not isinstance(value, int | torch.SymInt):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")


def int8_sum(name: str, terms: int, largest_weight: int = 128) -> None:
    """Refuses so many products of int8 activations that their int32 sum could wrap."""
    limit = (2**31 - 1) // (128 * largest_weight)
    if terms > limit:
        raise ValueError(f"{name} must be at most {limit:,}, or the int32 sum could overflow, got {terms:,}")


def rows(name: str, value: torch.Tensor, dtype: Any, shape: Sequence[Any] | None = None) -> torch.Tensor:
    """A matrix as it is, or a contiguous tensor with all axes but the last merged."""
    if len(sizes := tensor(name, value, dtype, shape)) == 2:
        return value
    if not sizes or not value.is_contiguous():
        raise ValueError(f"{name} must be a matrix, or contiguous with at least one axis, got shape {list(sizes)}")
    return value.view(math.prod(sizes[:-1]), sizes[-1])


def one_of(name: str, value: Any, allowed: Sequence[Any]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be {_alternatives(allowed)}, got {value!r}")


def _alternatives(values: Sequence[Any]) -> str:
    *others, last = map(repr, values)
    return f"{', '.join(others)} or {last}" if others else last
