"""The ring's scheduler and consumers for groups of hundreds of rows.

A group is cut into pieces of 64 rows, shared evenly among tiles of up to four, or two if gated. A tile costs what its
live pieces do, so programs take tiles from a counter rather than in a fixed turn. The producer finds each, and tells
the consumers.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, warpgroup_mma, warpgroup_mma_wait

from ..core.hopper import sync_threads
from ..core.matrix import at
from ..core.overlap import await_inputs, await_kernel_ahead
from ..formats.scaling import quantize
from ..gemm.activations import activate
from ..gemm.product import Product
from ..gemm.ring.pieces import chunk_of, evaluate_piece, fetch_for_piece
from ..gemm.ring.producer import load_tile
from ..gemm.ring.stages import (
    NOTE_WORDS,
    WARP,
    Cursor,
    Ring,
    advance,
    await_empty,
    await_full,
    first_stage,
    release,
)
from ..gemm.ring.wgmma import operands, promoted_step, zero_sum
from ..gemm.tile import Tile, channels_of, moved, rows_of, tile_origin
from .schedule import group_bounds, group_tile, pick

PIECE = gl.constexpr(64)


class _Note(NamedTuple):
    group: gl.tensor
    m0: gl.tensor
    m_end: gl.tensor
    """0 if no tiles are left."""
    n0: gl.tensor


@gluon.jit
def _post(ring: Ring, cursor: Cursor, note: _Note) -> None:
    """Puts it beside the tile's first step."""
    await_empty(ring, cursor)
    for i in gl.static_range(NOTE_WORDS):
        word = gl.zeros([1], gl.int32, WARP) + note[i]
        ring.notes.index(cursor.slot * NOTE_WORDS + i).store(word)
    sync_threads()


@gluon.jit
def _next_note(ring: Ring, cursor: Cursor) -> _Note:
    await_full(ring, cursor)
    words: gl.tuple = ()
    for i in gl.static_range(NOTE_WORDS):
        words += (
            gl.max(ring.notes.index(cursor.slot * NOTE_WORDS + i).load(gl.BlockedLayout([1], [32], [4], [0])), 0),
        )
    return _Note(*words)


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def produce_groups(product: Product, ring: Ring, PDL: gl.constexpr) -> None:
    cursor = first_stage(FILLING=True)
    unit, passed = gl.program_id(0), gl.to_tensor(0)
    await_inputs(PDL)
    # Each thread looks at one group, so that empty ones cost next to nothing.
    for first_group in range(0, product.tiles.groups, 32):
        index = first_group + gl.arange(0, 32, WARP)
        starts, ends = group_bounds(product, index, product.M)
        tiles = gl.cdiv(ends - starts, product.BLOCK_M) * gl.cdiv(product.N, product.BLOCK_N)
        running_tiles = passed + gl.associative_scan(tiles, 0, _add)
        passed = gl.max(running_tiles, 0)
        while unit < passed:
            group = first_group + gl.sum((running_tiles <= unit).to(gl.int32), 0)
            start, end = pick(starts, index, group), pick(ends, index, group)
            pieces, height = gl.cdiv(end - start, PIECE), gl.cdiv(end - start, product.BLOCK_M)
            within = unit - pick(running_tiles - tiles, index, group)
            row, n0 = tile_origin(within, height, product.N, product.tiles.band, 1, product.BLOCK_N)
            taller = pieces % height
            m0 = start + (row * (pieces // height) + min(row, taller)) * PIECE
            note = _Note(group, m0, min(m0 + (pieces // height + (row < taller)) * PIECE, end), n0)
            _post(ring, cursor, note)
            cursor = load_tile(product, ring, cursor, group_tile(product, *note, 0), -1, PDL)
            unit = gl.num_programs(0) + gl.atomic_add(product.tiles.tickets, 1, sem="relaxed")

    # Every finished tile drew one ticket, so whoever holds the last knows that no more will be drawn.
    if unit == gl.num_programs(0) + passed - 1:
        gl.store(product.tiles.tickets, 0)
    _post(ring, cursor, _Note(0, 0, 0, 0))
    if product.THREADS_COPY:
        async_copy.mbarrier_arrive(ring.full.index(cursor.slot), increment_count=False)
    mbarrier.arrive(ring.full.index(cursor.slot))


@gluon.jit
def _add_step(sums: gl.tuple, ring: Ring, cursor: Cursor, ROW: gl.constexpr, APART: gl.constexpr) -> gl.tuple:
    await_full(ring, cursor)
    pending: gl.tuple = ()
    for i in gl.static_range(len(sums)):
        left, right = operands(ring, cursor.slot, ROW + i * APART, i % len(ring.weights))
        pending += (warpgroup_mma(left, right, sums[i], is_async=True),)
    added = warpgroup_mma_wait(0, pending)
    release(ring, cursor.slot)
    return (added,) if len(sums) == 1 else added, advance(ring, cursor)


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
    rounded = result.to(staging.dtype)
    for chunk in gl.static_range(product.BLOCK_N // CHUNK):
        staging.index(0).store(chunk_of(rounded, chunk, product.BLOCK_N // CHUNK))
        _store_runs(product, moved(piece, 0, chunk * CHUNK), staging.index(0).load(LAYOUT))


@gluon.jit
def consume_groups(
    product: Product, ring: Ring, staging: gl.shared_memory_descriptor, CONSUMER: gl.constexpr, PDL: gl.constexpr
) -> None:
    """Takes every other piece of each tile."""
    ROW: gl.constexpr = PIECE * CONSUMER
    cursor = first_stage()
    await_kernel_ahead(PDL)
    note = _next_note(ring, cursor)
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
        note = _next_note(ring, cursor)


@gluon.jit
def _store_quantized(product: Product, piece: Tile, result: gl.tensor) -> None:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0])
    codes, scales = quantize(result.to(product.out.ROUNDING).to(gl.float32))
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
    note = _next_note(ring, cursor)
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
        note = _next_note(ring, cursor)
