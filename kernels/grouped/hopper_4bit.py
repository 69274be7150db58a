"""The ring's consumer for groups with 4-bit weights.

There is one, of up to eight warps: in any but the first, ptxas waits after every wgmma that reads registers.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..core.arguments import Constant
from ..core.matrix import at
from ..core.overlap import await_kernel_ahead
from ..gemm.epilogue import Vector, evaluate, fetch
from ..gemm.product import Product
from ..gemm.reorder import reordered
from ..gemm.ring.stages import Ring, first_stage, previous_slot, release
from ..gemm.ring.unpacking import sum_unpacked
from ..gemm.tile import Axis, Tile, moved
from .gating import apply_gate, squared_relu
from .ring_schedule import next_note
from .schedule import group_tile


class Gating(NamedTuple):
    """The first product's epilogue. `function` comes before the activation."""

    vectors: tuple[Vector, ...]
    function: Constant
    limit: Any
    GATE: Constant
    ACTIVATION: Constant = "none"
    GATED: Constant = True


@gluon.jit
def _store(
    product: Product,
    part: Tile,
    out: gl.tensor,
    n0: gl.tensor,
    n_end: gl.tensor,
    RUN: gl.constexpr,
    BY_THREAD: gl.constexpr,
) -> None:
    """Each thread holds runs of `RUN` columns. Its rows differ from another's only in the bits `BY_THREAD`."""
    rows = gl.arange(0, out.shape[0], gl.SliceLayout(1, out.type.layout))[:, None]
    # A thread's rows are its first plus constants. Else the compiler keeps them all in registers for the next tile.
    first = gl.inline_asm_elementwise("add.s32 $0, $1, $2;", "=r,r,r", [rows & BY_THREAD, part.m0], gl.int32, True, 1)
    rest = rows & (out.shape[0] - 1 - BY_THREAD)
    columns = n0 + gl.arange(0, out.shape[1], gl.SliceLayout(0, out.type.layout))[None, :]
    pointers = at(product.out.matrix, 0, first, 0) + columns + rest * product.out.matrix.stride_row
    BYTES: gl.constexpr = RUN * out.dtype.primitive_bitwidth // 8
    pointers = gl.multiple_of(pointers, [BYTES, BYTES])
    live = rest < gl.where(columns < n_end, part.m_end - first, 0)
    gl.store(gl.max_contiguous(pointers, [1, RUN]), out, gl.max_constancy(live, [1, RUN]))


@gluon.jit
def _finish(product: Product, part: Tile, acc: gl.tensor) -> None:
    HALVES: gl.constexpr = product.weights.HALVES
    DTYPE: gl.constexpr = product.out.matrix.ptr.dtype.element_ty
    total = product.weights.arrange(product, acc)
    channels = part.n0 + gl.arange(0, total.shape[1], gl.SliceLayout(0, total.type.layout))[None, :]
    stored = Axis(channels // HALVES + channels % HALVES * (product.N // HALVES), channels < product.N)
    result = evaluate(product, total, fetch(product, part, stored, stored))
    if not product.epilogue.GATED:
        _store(product, part, result.to(DTYPE), part.n0, product.N, RUN=product.weights.EACH, BY_THREAD=0b110)
    else:
        EACH: gl.constexpr = 1 if product.epilogue.GATE == "relu2_no_mul" else 2
        WIDTH: gl.constexpr = total.shape[1] // EACH
        if EACH == 1:
            hidden = squared_relu(result)
        else:
            gate, up = gl.split(result.reshape(total.shape[0], WIDTH, 2))
            hidden = apply_gate(gate, up, product.epilogue.limit, product.epilogue.GATE)
        BY_RUN: gl.constexpr = gl.BlockedLayout([1, 8], [256 // WIDTH, WIDTH // 8], [gl.num_warps(), 1], [1, 0])
        ROWS: gl.constexpr = min(256 // WIDTH * gl.num_warps(), total.shape[0])
        out = gl.convert_layout(reordered(hidden.to(DTYPE)), BY_RUN)
        _store(product, part, out, part.n0 // EACH, product.N // EACH, RUN=8, BY_THREAD=ROWS - 1)


@gluon.constexpr_function
def _heights(pieces: int, piece: int) -> tuple[int, ...]:
    return (2 * piece, piece) if pieces == 3 else (pieces * piece,)


@gluon.jit
def consume_4bit(
    product: Product, ring: Ring, staging: gl.shared_memory_descriptor, CONSUMER: gl.constexpr, PDL: gl.constexpr
) -> None:
    PIECE: gl.constexpr = product.tiles.PIECE
    cursor = first_stage()
    await_kernel_ahead(PDL)
    note = next_note(ring, cursor)
    while note.m_end > 0:
        tile = group_tile(product, *note, 0)
        for pieces in gl.static_range(1, product.BLOCK_M // PIECE + 1):
            if product.BLOCK_M == PIECE or gl.cdiv(note.m_end - note.m0, PIECE) == pieces:
                sums, cursor = sum_unpacked(product, ring, cursor, tile.end, _heights(pieces, PIECE))
                release(ring, previous_slot(ring, cursor))
                for i in gl.static_range(len(sums)):
                    _finish(product, moved(tile, i * sums[0].shape[1], 0), sums[i])
        note = next_note(ring, cursor)
