"""What every grouped kernel does to one tile: read its operands and their scales, and multiply."""

import triton
import triton.language as tl

from ..core.numerics import dot
from ..formats.fp8 import SCALE_BLOCK
from ..formats.ue8m0 import unpack_scales
from ..gemm.tile_order import SWAP_BELOW


@triton.jit
def operand(
    source: tl.tensor,
    slab: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    strides: tl.tuple,
    ROWS: tl.constexpr,
    HOW: tl.constexpr,
) -> tl.tuple:
    """Rows from `first` of one matrix of a `[slabs, rows, K]` tensor, as `read` takes them."""
    rows = first + tl.arange(0, ROWS)
    if HOW == "pointers":
        source += slab.to(tl.int64) * strides[0] + rows.to(tl.int64) * strides[1]
    return source, slab, first, rows < end, tl.cast(strides[2], tl.int64)


@triton.jit
def read(rows: tl.tuple, k0: tl.tensor, K: tl.tensor, STEP: tl.constexpr, HOW: tl.constexpr) -> tl.tensor:
    """`STEP` columns of an operand, with zeros past `K`. Rows that are not live may hold anything."""
    source, slab, first, live, stride_k = rows
    if HOW == "tma":
        tile = source.load([slab, first, k0]).reshape(live.shape[0], STEP)
    elif HOW == "tma_transposed":
        tile = source.load([slab, k0, first]).reshape(STEP, live.shape[0]).T
    else:
        offs_k = (k0 + tl.arange(0, STEP))[None, :]
        tile = tl.load(source[:, None] + offs_k * stride_k, live[:, None] & (offs_k < K), other=0.0)
    return tile


@triton.jit
def row_scales(pointers: tl.tensor, stride: tl.tensor, block: tl.tensor, live: tl.tensor) -> tl.tensor:
    column = block // 4 if pointers.dtype.element_ty == tl.int32 else block
    return unpack_scales(tl.load(pointers + column.to(tl.int64) * stride, live, other=0), block)


@triton.jit
def empty_sum(ROWS: tl.constexpr, BLOCK_N: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    SWAP: tl.constexpr = ROWS < SWAP_BELOW
    return tl.zeros((BLOCK_N if SWAP else ROWS, ROWS if SWAP else BLOCK_N), DTYPE)


@triton.jit
def add_product(acc: tl.tensor, a: tl.tensor, w: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    """`acc + a @ wᵀ`, or with `SWAP` its transpose."""
    return dot(w, a.T, acc) if SWAP else dot(a, w.T, acc)


@triton.jit
def add_scaled_product(
    acc: tl.tensor, a: tl.tensor, w: tl.tensor, scale_a: tl.tensor, scale_w: tl.tensor, SWAP: tl.constexpr
) -> tl.tensor:
    """The same, with a scale for each row of `a`, and one for `w` or for each of its rows."""
    part = add_product(tl.zeros_like(acc), a, w, SWAP)
    if len(scale_w.shape) == 0:
        scale_a *= scale_w
    else:
        part *= tl.expand_dims(scale_w, 1 if SWAP else 0)
    return acc + part * tl.expand_dims(scale_a, 0 if SWAP else 1)


@triton.jit
def scale_blocks(first: tl.tensor, end: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The block of 128 that a tile of weights lies in, or each row's if it spans several."""
    return (first if ROWS <= SCALE_BLOCK else tl.minimum(first + tl.arange(0, ROWS), end - 1)) // SCALE_BLOCK
