"""The warp that fills the ring."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ...core.hopper import async_load, tma_load
from ...core.matrix import Matrix
from ...core.overlap import admit_kernel_behind, await_kernel_ahead_with
from ...formats.ue8m0 import scale_column
from ..grid import grid_tile
from ..product import Product
from ..tile import Tile
from ..weights.plain import corner
from .gather import gather_tokens, source_rows
from .stages import WARP, Cursor, Ring, advance, await_empty, first_stage


@gluon.jit
def _near(scales: Matrix, slab: gl.tensor, rows: gl.tensor, blocks: gl.tensor) -> gl.tensor:
    """Pointers from offsets of 32 bits, since this warp has few registers."""
    return scales.ptr + (rows * scales.stride_row + (slab * scales.stride_slab + blocks * scales.stride_column))


@gluon.jit
def _copy_scales(product: Product, ring: Ring, slot: gl.tensor, tile: Tile, runs: gl.tuple, step: gl.tensor) -> None:
    """Unlike TMA, these copies take scales of any stride and any number of rows."""
    FOLDS: gl.constexpr = product.BLOCK_K // product.SEGMENT
    entries = gl.arange(0, ring.token_scales.shape[1], WARP)
    rows = gl.minimum(tile.m0 + entries % product.BLOCK_M, tile.m_end - 1)
    if FOLDS == 1:
        blocks, lanes = step, gl.zeros([32], gl.int32, WARP)
    else:
        blocks, lanes = gl.minimum(step * FOLDS + entries // product.BLOCK_M, product.K // product.SEGMENT - 1), 0
    columns = scale_column(product.tokens.scales.matrix.ptr, blocks)
    if product.tokens.sources is None:
        async_load(ring.token_scales.index(slot), _near(product.tokens.scales.matrix, tile.slab, rows, columns))
    for run in gl.static_range(len(runs)):
        scales = _near(product.tokens.scales.matrix, tile.slab, runs[run], columns)
        async_load(ring.token_scales.index(slot).slice(32 * run, 32), scales)
    if product.epilogue.GATED:
        lanes = gl.arange(0, 32, WARP) % 2 * (product.N // product.weights.scales.rows_each)
    row = tile.n0 // product.weights.scales.rows_each + lanes
    async_load(ring.weight_scales.index(slot), _near(product.weights.scales.matrix, tile.expert, row, blocks))


@gluon.constexpr_function
def _bytes_of(descriptors: gl.tuple) -> int:
    return sum(each.block_type.nbytes for each in descriptors.types)


@gluon.jit
def load_tile(
    product: Product, ring: Ring, cursor: Cursor, tile: Tile, admitting: gl.tensor, PDL: gl.constexpr
) -> Cursor:
    """Loads all of a tile's steps, and lets the next launch start at step `admitting`."""
    PIECES: gl.constexpr = ring.tokens.shape[0] // ring.full.shape[0]
    PIECE: gl.constexpr = product.BLOCK_M // PIECES
    GATHERS: gl.constexpr = product.tokens.sources is not None
    MOST: gl.constexpr = 0 if GATHERS else PIECES  # By TMA.
    LEAST: gl.constexpr = min(MOST, 2)  # Both consumers always multiply a piece.
    pieces = LEAST if MOST == LEAST else max(gl.cdiv(tile.m_end - tile.m0, PIECE), LEAST)
    runs: gl.tuple = source_rows(product, tile) if GATHERS else ()
    for step in range(tile.first, tile.end):
        await_empty(ring, cursor)
        if step == admitting:
            admit_kernel_behind(PDL)
        if product.SEGMENT:
            _copy_scales(product, ring, cursor.slot, tile, runs, step)
        if GATHERS:
            gather_tokens(product, ring, cursor.slot, tile, runs, step)
        if product.THREADS_COPY:
            async_copy.mbarrier_arrive(ring.full.index(cursor.slot), increment_count=False)
        arrived = ring.full.index(cursor.slot)
        for count in gl.static_range(LEAST, MOST + 1):
            mbarrier.expect(
                arrived,
                _bytes_of(product.weights.descriptors.type) + count * _bytes_of(product.tokens.descriptors.type),
                pred=pieces == count,
            )
        corners = product.weights.corners(product, tile, step)
        for i in gl.static_range(len(ring.weights)):
            tma_load(product.weights.descriptors[i], corners[i], arrived, ring.weights[i].index(cursor.slot))
        tokens = product.tokens.descriptors[0]
        for i in gl.static_range(MOST):
            place = corner(tokens, tile.slab * product.M + tile.m0 + i * PIECE, step)
            tma_load(tokens, place, arrived, ring.tokens.index(cursor.slot * PIECES + i), pred=i < pieces)
        cursor = advance(ring, cursor)
    return cursor


@gluon.jit
def produce_grid(product: Product, ring: Ring, PDL: gl.constexpr) -> None:
    cursor = first_stage(FILLING=True)
    for unit in range(gl.program_id(0), product.tiles.units, gl.num_programs(0)):
        tile = grid_tile(product, unit)
        await_kernel_ahead_with(tile.m0 | tile.n0 | tile.first | tile.end, PDL)
        admitting = tile.first
        if product.admits_late:
            admitting = tile.end - 1 if unit + gl.num_programs(0) >= product.tiles.units else -1
        cursor = load_tile(product, ring, cursor, tile, admitting, PDL)
