"""The ring's consumers for groups of hundreds of rows, in tiles of up to four pieces, or two if gated."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from ..core.matrix import at
from ..core.numerics import rounded
from ..core.overlap import await_kernel_ahead
from ..formats.scaling import quantize
from ..gemm.activations import activate
from ..gemm.product import Product
from ..gemm.ring.pieces import chunk_of, evaluate_piece, fetch_for_piece
from ..gemm.ring.stages import Cursor, Ring, advance, await_full, first_stage, release
from ..gemm.ring.wgmma import operands, promoted_step, wait_for, zero_sum
from ..gemm.tile import Tile, channels_of, moved, rows_of
from .ring_schedule import next_note
from .schedule import group_tile

PIECE = gl.constexpr(64)


@gluon.jit
def _add_step(sums: gl.tuple, ring: Ring, cursor: Cursor, ROW: gl.constexpr, APART: gl.constexpr) -> gl.tuple:
    await_full(ring, cursor)
    pending: gl.tuple = ()
    for i in gl.static_range(len(sums)):
        left, right = operands(ring, cursor.slot, ROW + i * APART, i % len(ring.weights))
        pending += (warpgroup_mma(left, right, sums[i], is_async=True),)
    added = wait_for(0, pending)
    release(ring, cursor.slot)
    return added, advance(ring, cursor)


@gluon.jit
def _multiply(
    product: Product, ring: Ring, cursor: Cursor, tile: Tile, SUMS: gl.constexpr, ROW: gl.constexpr, APART: gl.constexpr
) -> gl.tuple:
    part = zero_sum(ring, product.BLOCK_N)
    sums: gl.tuple = (part, part)[:SUMS]
    for step in range(tile.end):
        if product.SEGMENT:
            sums, part, cursor = promoted_step(product, sums, part, ring, cursor, step, ROW, APART, None)
        else:
            sums, cursor = _add_step(sums, ring, cursor, ROW, APART)
    return sums, cursor


@gluon.jit
def _store_runs(product: Product, piece: Tile, out: gl.tensor) -> None:
    """Each thread holds runs of 16 bytes. The plan has checked that they are whole and aligned."""
    RUN: gl.constexpr = 128 // out.dtype.primitive_bitwidth
    rows = rows_of(piece, gl.arange(0, PIECE, gl.SliceLayout(1, out.type.layout))[:, None])
    channels = channels_of(piece, gl.arange(0, out.shape[1], gl.SliceLayout(0, out.type.layout))[None, :])
    pointers = gl.multiple_of(at(product.out.matrix, piece.slab, rows.index, 0) + channels.index, [16, 16])
    gl.store(gl.max_contiguous(pointers, [1, RUN]), out, gl.max_constancy(rows.live & channels.live, [1, RUN]))


@gluon.jit
def _store(product: Product, piece: Tile, result: gl.tensor, staging: gl.shared_memory_descriptor) -> None:
    """TMA would write past the group's last row, so a piece goes through shared memory and masked stores."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    CHUNK: gl.constexpr = staging.shape[2]
    narrowed = result.to(staging.dtype)
    for chunk in gl.static_range(product.BLOCK_N // CHUNK):
        staging.index(0).store(chunk_of(narrowed, chunk, product.BLOCK_N // CHUNK))
        _store_runs(product, moved(piece, 0, chunk * CHUNK), staging.index(0).load(LAYOUT))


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
                sums, cursor = _multiply(product, ring, cursor, tile, 1 + two, ROW, 2 * PIECE)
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
def _store_quantized(product: Product, piece: Tile, result: gl.tensor) -> None:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0])
    codes, scales = quantize(rounded(result, product.out.ROUNDING))
    rows = rows_of(piece, gl.arange(0, PIECE, scales.type.layout))
    gl.store(at(product.out.scales, 0, rows.index, piece.n0 // product.BLOCK_N), scales, rows.live)
    _store_runs(product, piece, gl.convert_layout(codes, LAYOUT))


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
            sums, cursor = _multiply(product, ring, cursor, piece, 2, ROW, 0)
            result = activate(sums[0], product.epilogue.ACTIVATION) * sums[1]
            if product.out.scales is None:
                _store(product, piece, result, staging)
            else:
                _store_quantized(product, piece, result)
        else:
            for _ in range(piece.end):
                await_full(ring, cursor)
                release(ring, cursor.slot)
                cursor = advance(ring, cursor)
        note = next_note(ring, cursor)
