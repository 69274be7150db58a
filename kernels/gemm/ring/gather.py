"""Loading tokens from scattered rows, which Hopper's TMA cannot do. The producer's threads copy 16 bytes each."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...core.hopper import async_load
from ..product import Product
from ..tile import Tile
from .stages import WARP, Ring

_RUN = gl.constexpr(32)
"""Rows, one for each thread to remember."""


@gluon.jit
def source_rows(product: Product, tile: Tile) -> gl.tuple:
    """Those of each run of a tile. Dead rows repeat the last."""
    runs: gl.tuple = ()
    for run in gl.static_range(product.BLOCK_M // _RUN):
        rows = gl.minimum(tile.m0 + run * _RUN + gl.arange(0, _RUN, WARP), tile.m_end - 1)
        runs += (gl.load(product.tokens.sources + rows),)
    return runs


@gluon.jit
def gather_tokens(product: Product, ring: Ring, slot: gl.tensor, tile: Tile, runs: gl.tuple, step: gl.tensor) -> None:
    """Eight neighbouring threads take a row, so that each request to L2 is a whole line."""
    VALUES: gl.constexpr = product.BLOCK_K // 8
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, VALUES], [4, 8], [1, 1], [1, 0])
    PIECE: gl.constexpr = ring.tokens.shape[1]
    columns = (step * product.BLOCK_K + gl.arange(0, product.BLOCK_K, gl.SliceLayout(0, LAYOUT)))[None, :]
    live = gl.max_constancy(columns < product.K, [1, VALUES])
    stride = product.tokens.matrix.stride_row.to(gl.uint32).to(gl.int64)  # Unsigned, an address is one instruction.
    for run in gl.static_range(len(runs)):
        if tile.m0 + run * _RUN < tile.m_end:
            rows = gl.convert_layout(runs[run], gl.SliceLayout(1, LAYOUT))[:, None].to(gl.uint32).to(gl.int64)
            # The plan has checked that rows are aligned, which the compiler cannot see from here.
            pointers = product.tokens.matrix.ptr + columns + rows * stride
            piece = ring.tokens.index(slot * (product.BLOCK_M // PIECE) + run * _RUN // PIECE)
            async_load(
                piece.slice(run * _RUN % PIECE, _RUN),
                gl.max_contiguous(gl.multiple_of(pointers, [16, 16]), [1, VALUES]),
                live,
                cache_modifier=".cg",
            )
