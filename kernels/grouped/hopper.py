"""The ring's consumers for groups of hundreds of rows, in tiles of up to four pieces, or two if gated."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from ..core.overlap import await_kernel_ahead
from ..gemm.activations import activate
from ..gemm.product import Product
from ..gemm.ring.pieces import chunk_of, evaluate_piece, fetch_for_piece, store_quantized, store_runs
from ..gemm.ring.stages import Cursor, Ring, advance, await_full, first_stage, release
from ..gemm.ring.wgmma import halves_at, operands, pieces_from, promoted_sums, wait_for, zero_sum
from ..gemm.tile import Tile, moved
from .ring_schedule import next_note
from .schedule import group_tile

PIECE = gl.constexpr(64)


@gluon.jit
def _add_step(sums: gl.tuple, ring: Ring, cursor: Cursor, PLACES: gl.constexpr) -> gl.tuple:
    await_full(ring, cursor)
    pending: gl.tuple = ()
    for i in gl.static_range(len(sums)):
        left, right = operands(ring, cursor.slot, PLACES[i][0], PLACES[i][1])
        pending += (warpgroup_mma(left, right, sums[i], is_async=True),)
    added = wait_for(0, pending)
    release(ring, cursor.slot)
    return added, advance(ring, cursor)


@gluon.jit
def _multiply(product: Product, ring: Ring, cursor: Cursor, tile: Tile, PLACES: gl.constexpr) -> gl.tuple:
    if product.SEGMENT:
        sums, cursor = promoted_sums(product, ring, cursor, tile, PLACES)
    else:
        zeros = zero_sum(ring, product.BLOCK_N)
        sums = (zeros, zeros)[: len(PLACES)]
        for _ in range(tile.end):
            sums, cursor = _add_step(sums, ring, cursor, PLACES)
    return sums, cursor


@gluon.jit
def _store(product: Product, piece: Tile, result: gl.tensor, staging: gl.shared_memory_descriptor) -> None:
    """TMA would write past the group's last row, so a piece goes through shared memory and masked stores."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    CHUNK: gl.constexpr = staging.shape[2]
    narrowed = result.to(staging.dtype)
    for chunk in gl.static_range(product.BLOCK_N // CHUNK):
        staging.index(0).store(chunk_of(narrowed, chunk, product.BLOCK_N // CHUNK))
        store_runs(product, moved(piece, 0, chunk * CHUNK), staging.index(0).load(LAYOUT))


@gluon.jit
def consume_groups(
    product: Product, ring: Ring, staging: gl.shared_memory_descriptor, CONSUMER: gl.constexpr, PDL: gl.constexpr
) -> None:
    """Takes every other piece of each tile."""
    ROW: gl.constexpr = PIECE * CONSUMER
    cursor = first_stage()
    await_kernel_ahead(PDL)
    note = next_note(ring, cursor)
    while note.m_end > 0:
        tile = group_tile(product, *note, 0)
        for two in gl.static_range(2):
            if (note.m_end - note.m0 > ROW + 2 * PIECE) == (two == 1):
                sums, cursor = _multiply(product, ring, cursor, tile, pieces_from(ROW, 1 + two, 2 * PIECE))
                for i in gl.static_range(len(sums)):
                    piece = moved(tile, ROW + 2 * PIECE * i, 0)
                    _store(
                        product,
                        piece,
                        evaluate_piece(product, sums[i], fetch_for_piece(product, piece, sums[i])),
                        staging,
                    )
        note = next_note(ring, cursor)


@gluon.jit
def consume_gated(
    product: Product, ring: Ring, staging: gl.shared_memory_descriptor, CONSUMER: gl.constexpr, PDL: gl.constexpr
) -> None:
    """Multiplies one piece of each tile by both halves of weights that have no epilogue but the activation."""
    ROW: gl.constexpr = PIECE * CONSUMER
    cursor = first_stage()
    await_kernel_ahead(PDL)
    note = next_note(ring, cursor)
    while note.m_end > 0:
        piece = moved(group_tile(product, *note, 0), ROW, 0)
        if piece.m0 < piece.m_end:
            sums, cursor = _multiply(product, ring, cursor, piece, halves_at(ROW))
            result = activate(sums[0], product.epilogue.ACTIVATION) * sums[1]
            if product.out.scales is None:
                _store(product, piece, result, staging)
            else:
                store_quantized(product, piece, result)
        else:
            for _ in range(piece.end):
                await_full(ring, cursor)
                release(ring, cursor.slot)
                cursor = advance(ring, cursor)
        note = next_note(ring, cursor)
