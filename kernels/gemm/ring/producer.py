"""The warp that fills the ring. Where it gathers many rows, it is up to four."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ...core.hopper import async_load, tma_load
from ...core.matrix import Matrix
from ...core.overlap import admit_kernel_behind, await_kernel_ahead_with
from ...formats.ue8m0 import scale_column
from ..product import Product
from ..tile import Tile
from ..weights.plain import corner
from .gather import gather_tokens, gathered_pieces, source_rows
from .stages import Cursor, Ring, advance, await_empty, by_thread, first_stage


@gluon.jit
def _near(scales: Matrix, slab: gl.tensor, rows: gl.tensor, blocks: gl.tensor) -> gl.tensor:
    """Pointers from offsets of 32 bits, since this warp has few registers."""
    return scales.ptr + (rows * scales.stride_row + (slab * scales.stride_slab + blocks * scales.stride_column))


@gluon.jit
def _copy_scales(
    product: Product, ring: Ring, slot: gl.tensor, tile: Tile, sources: gl.tensor, step: gl.tensor
) -> None:
    """Unlike TMA, these copies take scales of any stride and any number of rows."""
    FOLDS: gl.constexpr = product.BLOCK_K // product.SEGMENT
    entries = by_thread(ring.token_scales.shape[1])
    rows = gl.minimum(tile.m0 + entries % product.BLOCK_M, tile.m_end - 1)
    if product.tokens.sources is not None:
        rows = sources
    if FOLDS == 1:
        blocks, lanes = step, by_thread(32) * 0
    else:
        blocks, lanes = gl.minimum(step * FOLDS + entries // product.BLOCK_M, product.K // product.SEGMENT - 1), 0
    columns = scale_column(product.tokens.scales.matrix.ptr, blocks)
    async_load(ring.token_scales.index(slot), _near(product.tokens.scales.matrix, tile.slab, rows, columns))
    if product.epilogue.GATED:
        lanes = by_thread(32) % 2 * (product.N // product.weights.scales.rows_each)
    row = tile.n0 // product.weights.scales.rows_each + lanes
    async_load(ring.weight_scales.index(slot), _near(product.weights.scales.matrix, tile.expert, row, blocks))


@gluon.constexpr_function
def _bytes_of(descriptors: gl.tuple) -> int:
    return sum(each.block_type.nbytes for each in descriptors.types)


@gluon.jit
def load_weights(product: Product, ring: Ring, slot: gl.tensor, tile: Tile, step: gl.tensor, wanted: gl.tensor) -> None:
    corners = product.weights.corners(product, tile, step)
    for i in gl.static_range(len(ring.weights)):
        tma_load(product.weights.descriptors[i], corners[i], ring.full.index(slot), ring.weights[i].index(slot), wanted)


@gluon.jit
def load_ahead(product: Product, ring: Ring, tile: Tile, unit: gl.tensor) -> gl.tensor:
    """If this is the program's first unit, fills the ring with its weights. Gives the first step that is left."""
    steps = min(tile.end - tile.first, ring.full.shape[0]) * (unit == gl.program_id(0))
    for slot in range(steps):
        load_weights(product, ring, slot, tile, tile.first + slot, True)
    return tile.first + steps


@gluon.jit
def load_tile(
    product: Product, ring: Ring, cursor: Cursor, tile: Tile, admitting: gl.tensor, ahead: gl.tensor, PDL: gl.constexpr
) -> Cursor:
    """Loads all of a tile's steps, and lets the next launch start at step `admitting`.

    The weights of the steps before `ahead` are already on their way.
    """
    PIECES: gl.constexpr = ring.tokens.shape[0] // ring.full.shape[0]
    PIECE: gl.constexpr = product.BLOCK_M // PIECES
    GATHERS: gl.constexpr = product.tokens.sources is not None
    MOST: gl.constexpr = 0 if GATHERS else PIECES  # By TMA.
    LEAST: gl.constexpr = min(MOST, 2)  # Both consumers always multiply a piece.
    pieces = LEAST if MOST == LEAST else max(gl.cdiv(tile.m_end - tile.m0, PIECE), LEAST)
    gathered: gl.tuple = gathered_pieces(product, ring, tile) if GATHERS else ()
    sources = source_rows(product, tile, by_thread(product.BLOCK_M), 0) if GATHERS and product.SEGMENT else 0
    for step in range(tile.first, tile.end):
        await_empty(ring, cursor)
        if step == admitting:
            admit_kernel_behind(PDL)
        if product.SEGMENT:
            _copy_scales(product, ring, cursor.slot, tile, sources, step)
        if GATHERS:
            gather_tokens(product, ring, cursor.slot, gathered, step)
        if product.COPYING_THREADS:
            async_copy.mbarrier_arrive(ring.full.index(cursor.slot), increment_count=False)
        arrived = ring.full.index(cursor.slot)
        for count in gl.static_range(LEAST, MOST + 1):
            mbarrier.expect(
                arrived,
                _bytes_of(product.weights.descriptors.type) + count * _bytes_of(product.tokens.descriptors.type),
                pred=pieces == count,
            )
        load_weights(product, ring, cursor.slot, tile, step, step >= ahead)
        tokens = product.tokens.descriptors[0]
        for i in gl.static_range(MOST):
            place = corner(tokens, tile.slab * product.M + tile.m0 + i * PIECE, step)
            tma_load(tokens, place, arrived, ring.tokens.index(cursor.slot * PIECES + i), pred=i < pieces)
        cursor = advance(ring, cursor)
    return cursor


@gluon.jit
def produce_grid(product: Product, ring: Ring, PDL: gl.constexpr) -> None:
    cursor = first_stage(FILLING=True)
    units, survey = product.tiles.survey(product)
    for unit in range(gl.program_id(0), units, gl.num_programs(0)):
        tile = product.tiles.locate(product, survey, unit)
        ahead = load_ahead(product, ring, tile, unit) if product.LOADS_EARLY else 0
        await_kernel_ahead_with(tile.m0 | tile.n0 | tile.first | tile.end, PDL)
        admitting = tile.first
        if product.admits_late:
            admitting = tile.end - 1 if unit + gl.num_programs(0) >= units else -1
        cursor = load_tile(product, ring, cursor, tile, admitting, ahead, PDL)
