"""The consumer of weights that are unpacked in registers. They are the left operand.

A step is two or more chunks. Each is unpacked while the wgmma of the one before still runs. The format has:

- `read(product, ring, slot)`: the chunks of a stage, still packed.
- `unpack(product, chunk)`: `[channels, a chunk's k]`, the channels in any order, each in the thread that needs it.
- `arrange(product, acc)`: from sums `[channels in that order, tokens]` to `[tokens, channels]`, laid out for storing.
- `prefetch(product, tile, PDL)`, if the product has `prefetch_bytes`: asks L2 for so much of each channel.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from ...core.overlap import await_kernel_ahead
from ..epilogue import fetch, finish
from ..product import Product
from ..tile import Tile, channels_of, rows_of
from .handover import hand_over, take_over
from .stages import Cursor, Ring, advance, await_full, first_stage, previous_slot, release
from .wgmma import wait_for, zero_sum


@gluon.jit
def sum_unpacked(
    product: Product,
    ring: Ring,
    cursor: Cursor,
    steps: gl.tensor,
    HEIGHTS: gl.constexpr,
) -> tuple[gl.tuple, Cursor]:
    """A sum for each run of rows, since wgmma's width is a power of two here. The last stage is left to release."""
    sums: gl.tuple = ()
    for j in gl.static_range(len(HEIGHTS)):
        sums += (zero_sum(ring, HEIGHTS[j], product.BLOCK_N),)
    return _add_unpacked(product, ring, cursor, steps, sums)


@gluon.jit
def _add_unpacked(
    product: Product, ring: Ring, cursor: Cursor, steps: gl.tensor, sums: gl.tuple
) -> tuple[gl.tuple, Cursor]:
    LAYOUTS: gl.constexpr = _left_layouts(sums.type, 32 // ring.tokens.dtype.primitive_bitwidth)
    # If the loop might not run, the zeros would reach the last wait, and ptxas would wait after every wgmma.
    gl.assume(steps > 0)
    for step in range(steps):
        await_full(ring, cursor)
        chunks = product.weights.read(product, ring, cursor.slot)
        for i in gl.static_range(len(chunks)):
            weights = product.weights.unpack(product, chunks[i])
            pending: gl.tuple = ()
            for j in gl.static_range(len(sums)):
                tokens = ring.tokens.index(cursor.slot).slice(j * sums[0].shape[1], sums[j].shape[1]).permute((1, 0))
                left = gl.convert_layout(weights, LAYOUTS[j], assert_trivial=True)
                pending += (
                    warpgroup_mma(left, tokens.slice(i * left.shape[1], left.shape[1]), sums[j], is_async=True),
                )
            sums = wait_for(len(pending), pending)
            if i == 0:
                release(ring, previous_slot(ring, cursor), step > 0)
        cursor = advance(ring, cursor)
    return wait_for(0, sums), cursor


@gluon.constexpr_function
def _left_layouts(sums: Any, width: int) -> tuple[Any, ...]:
    return tuple(gl.DotOperandLayout(0, each.layout, width) for each in sums.types)


@gluon.jit
def _finish(product: Product, tile: Tile, acc: gl.tensor) -> None:
    total = product.weights.arrange(product, acc)
    offs_m = gl.arange(0, product.BLOCK_M, gl.SliceLayout(1, total.type.layout))[:, None]
    offs_n = gl.arange(0, product.BLOCK_N, gl.SliceLayout(0, total.type.layout))[None, :]
    values = fetch(product, tile, rows_of(tile, offs_m), channels_of(tile, offs_n))
    finish(product, tile, total, values, offs_m, offs_n)


@gluon.jit
def _consume(product: Product, ring: Ring, STREAM_K: gl.constexpr, PDL: gl.constexpr) -> None:
    cursor = first_stage()
    units, survey = product.tiles.survey(product)
    if product.prefetch_bytes is not None:
        first = product.tiles.locate(product, survey, gl.program_id(0))
        if first.m0 == 0:
            product.weights.prefetch(product, first, PDL)
    await_kernel_ahead(PDL)
    for unit in range(gl.program_id(0), units, gl.num_programs(0)):
        tile = product.tiles.locate(product, survey, unit)
        steps = tile.end - tile.first
        acc = zero_sum(ring, product.BLOCK_M, product.BLOCK_N)
        if STREAM_K and tile.first > 0:
            acc = take_over(product, acc)
        sums, cursor = _add_unpacked(product, ring, cursor, steps, (acc,))
        release(ring, previous_slot(ring, cursor))
        if STREAM_K and tile.end < product.tiles.steps:
            hand_over(product, sums[0])
        else:
            _finish(product, tile, sums[0])


@gluon.jit
def consume_unpacking(
    product: Product, ring: Ring, staging: gl.shared_memory_descriptor, CONSUMER: gl.constexpr, PDL: gl.constexpr
) -> None:
    _consume(product, ring, False, PDL)


@gluon.jit
def consume_stream_k(
    product: Product, ring: Ring, staging: gl.shared_memory_descriptor, CONSUMER: gl.constexpr, PDL: gl.constexpr
) -> None:
    _consume(product, ring, True, PDL)
