"""Loading tokens from scattered rows, which Hopper's TMA cannot do. The producer's threads copy 16 bytes each."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...core.hopper import async_load
from ..product import Product
from ..tile import Tile
from .stages import Ring

ROWS_PER_WARP = 32
"""Eight for each thread to remember. With more, the consumers would wait for the copies."""


@gluon.jit
def source_rows(product: Product, tile: Tile, offsets: gl.tensor, DEAD: gl.constexpr) -> gl.tensor:
    return gl.load(product.tokens.sources + tile.m0 + offsets, offsets < tile.m_end - tile.m0, other=DEAD)


@gluon.jit
def gathered_pieces(product: Product, ring: Ring, tile: Tile) -> gl.tuple:
    """Each piece's source rows, or -1. Eight neighbouring threads take a row, so that they ask L2 for a whole line."""
    PIECE: gl.constexpr = ring.tokens.shape[1]
    VALUES: gl.constexpr = 128 // ring.tokens.dtype.primitive_bitwidth
    ROWS: gl.constexpr = gl.SliceLayout(1, gl.BlockedLayout([1, VALUES], [4, 8], [gl.num_warps(), 1], [1, 0]))
    pieces: gl.tuple = ()
    for first in gl.static_range(0, product.BLOCK_M, PIECE):
        pieces += (source_rows(product, tile, first + gl.arange(0, PIECE, ROWS), -1)[:, None],)
    return pieces


@gluon.jit
def gather_tokens(product: Product, ring: Ring, slot: gl.tensor, pieces: gl.tuple, step: gl.tensor) -> None:
    BYTES: gl.constexpr = ring.tokens.dtype.primitive_bitwidth // 8
    VALUES: gl.constexpr = 16 // BYTES
    columns = step * product.BLOCK_K + gl.arange(0, product.BLOCK_K, gl.SliceLayout(0, pieces[0].type.layout))[None, :]
    starts, stride = product.tokens.matrix.ptr + columns, product.tokens.matrix.stride_row.to(gl.uint32) * BYTES
    for i in gl.static_range(len(pieces)):
        # Left to itself, the compiler keeps a pointer for each row, and spills.
        pointers = gl.inline_asm_elementwise(
            "mad.wide.u32 $0, $1, $2, $3;", "=l,r,r,l", [pieces[i], stride, starts.to(gl.int64)], gl.int64, True, 1
        )
        # The plan has checked that rows are aligned, which the compiler cannot see from here.
        async_load(
            ring.tokens.index(slot * len(pieces) + i),
            gl.max_contiguous(gl.multiple_of(pointers.to(starts.dtype), [16, 16]), [1, VALUES]),
            gl.max_constancy(pieces[i] >= gl.where(columns < product.K, 0, 2**31 - 1), [1, VALUES]),
            cache_modifier=".cg",
        )
