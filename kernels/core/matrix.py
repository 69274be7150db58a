"""A tensor and its strides as one argument of a kernel."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .arguments import Varying
from .numerics import widen


class Matrix(NamedTuple):
    """`[slabs, rows, columns]`."""

    ptr: Any
    stride_slab: Any
    stride_row: Any
    stride_column: Any


class _VaryingMatrix(NamedTuple):
    ptr: Varying
    stride_slab: Varying
    stride_row: Varying
    stride_column: Varying


def matrix(tensor: torch.Tensor | None, varying: bool = False) -> Any:
    """With a stride of 0 for each leading axis that it lacks. None stays None.

    A `varying` one is for small tensors whose layout follows the batch size, which must not ask for more binaries.
    """
    if tensor is None:
        return None
    return (_VaryingMatrix if varying else Matrix)(tensor, *(tl.constexpr(0),) * (3 - tensor.dim()), *tensor.stride())


@triton.jit
def at(m: Matrix, slab: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Pointers, from offsets of 64 bits. The columns come last, so that a loop over them repeats nothing else."""
    starts = m.ptr + (tl.cast(slab, tl.int64) * m.stride_slab + tl.cast(rows, tl.int64) * m.stride_row)
    return starts + tl.cast(columns, tl.int64) * m.stride_column


@triton.jit
def load_floats(
    m: Matrix, slab: tl.tensor, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor, EVICT: tl.constexpr
) -> tl.tensor:
    return widen(tl.load(at(m, slab, rows, columns), mask, other=0.0, eviction_policy=EVICT))
