"""The ring's scheduler of groups.

A group is cut into *pieces* of rows, which its tiles share evenly. A tile costs what its live pieces do, so programs
take tiles from a counter rather than in a fixed turn. The producer finds each, and tells the consumers.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ..core.hopper import sync_threads
from ..core.overlap import await_inputs
from ..gemm.product import Product
from ..gemm.ring.producer import load_ahead, load_tile
from ..gemm.ring.stages import NOTE_WORDS, Cursor, Ring, await_empty, await_full, by_thread, first_stage
from ..gemm.tile import tile_origin
from .schedule import group_bounds, group_tile, pick


class Note(NamedTuple):
    group: gl.tensor
    m0: gl.tensor
    m_end: gl.tensor
    """0 if no tiles are left."""
    n0: gl.tensor


@gluon.jit
def _post(ring: Ring, cursor: Cursor, note: Note) -> None:
    """Puts it beside the tile's first step."""
    await_empty(ring, cursor)
    for i in gl.static_range(NOTE_WORDS):
        ring.notes.index(cursor.slot * NOTE_WORDS + i).store(by_thread(1) + note[i])
    sync_threads()


@gluon.jit
def next_note(ring: Ring, cursor: Cursor) -> Note:
    await_full(ring, cursor)
    words: gl.tuple = ()
    for i in gl.static_range(NOTE_WORDS):
        words += (gl.max(ring.notes.index(cursor.slot * NOTE_WORDS + i).load(by_thread(1).type.layout), 0),)
    return Note(*words)


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def produce_groups(product: Product, ring: Ring, PDL: gl.constexpr) -> None:
    PIECE: gl.constexpr = product.tiles.PIECE
    SETTLED: gl.constexpr = product.tiles.SETTLED
    cursor = first_stage(FILLING=True)
    unit, passed = gl.program_id(0), gl.to_tensor(0)
    await_inputs(PDL and not SETTLED)
    # The threads share the groups out, so that empty ones cost next to nothing.
    for first_group in range(0, product.tiles.groups, product.tiles.PADDED):
        index = first_group + by_thread(product.tiles.PADDED, product.tiles.PADDED // 32)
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
            note = Note(group, m0, min(m0 + (pieces // height + (row < taller)) * PIECE, end), n0)
            _post(ring, cursor, note)
            tile = group_tile(product, *note, 0)
            ahead = load_ahead(product, ring, tile, unit) if SETTLED else 0
            await_inputs(PDL and SETTLED)
            cursor = load_tile(product, ring, cursor, tile, -1, ahead, PDL)
            unit = gl.num_programs(0) + gl.atomic_add(product.tiles.tickets, 1, sem="relaxed")

    await_inputs(PDL and SETTLED)
    # Every finished tile drew one ticket, so whoever holds the last knows that no more will be drawn.
    if unit == gl.num_programs(0) + passed - 1:
        gl.store(product.tiles.tickets, 0)
    _post(ring, cursor, Note(0, 0, 0, 0))
    if product.COPYING_THREADS:
        async_copy.mbarrier_arrive(ring.full.index(cursor.slot), increment_count=False)
    mbarrier.arrive(ring.full.index(cursor.slot))
