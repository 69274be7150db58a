"""The consumer of weights that are unpacked in registers. They are the left operand, and a program takes one tile.

A step is two chunks. Each is unpacked while the wgmma of the one before still runs. The format has:

- `read(product, ring, slot)`: the two chunks of a stage, still packed.
- `unpack(chunk)`: `[channels, BLOCK_K / 2]`, the channels in any order, each value in the thread that needs it.
- `arrange(product, acc)`: from sums `[channels in that order, tokens]` to `[tokens, channels]`, laid out for storing.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ...core.overlap import await_kernel_ahead
from ..epilogue import fetch, finish
from ..grid import grid_tile
from ..product import Product
from ..tile import channels_of, rows_of
from .stages import Ring, advance, await_full, first_stage, release
from .wgmma import zero_sum


@gluon.jit
def consume_unpacking(
    product: Product, ring: Ring, staging: gl.shared_memory_descriptor, CONSUMER: gl.constexpr, PDL: gl.constexpr
) -> None:
    CHUNK: gl.constexpr = product.BLOCK_K // 2
    acc = zero_sum(ring, product.BLOCK_M, product.BLOCK_N)
    LEFT: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 32 // ring.tokens.dtype.primitive_bitwidth)
    tile = grid_tile(product, gl.program_id(0))
    cursor = first_stage()
    await_kernel_ahead(PDL)
    # If the loop might not run, the zeros would reach the last wait, and ptxas would wait after every wgmma.
    gl.assume(tile.end - tile.first > 0)
    for step in range(tile.end - tile.first):
        await_full(ring, cursor)
        chunks = product.weights.read(product, ring, cursor.slot)
        tokens = ring.tokens.index(cursor.slot).permute((1, 0))
        for i in gl.static_range(2):
            weights = gl.convert_layout(product.weights.unpack(chunks[i]), LEFT, assert_trivial=True)
            acc = warpgroup_mma_wait(1, (warpgroup_mma(weights, tokens.slice(i * CHUNK, CHUNK), acc, is_async=True),))
            if i == 0:
                release(ring, gl.where(cursor.slot == 0, ring.full.shape[0], cursor.slot) - 1, step > 0)
        cursor = advance(ring, cursor)

    total = product.weights.arrange(product, warpgroup_mma_wait(0, (acc,)))
    offs_m = gl.arange(0, product.BLOCK_M, gl.SliceLayout(1, total.type.layout))[:, None]
    offs_n = gl.arange(0, product.BLOCK_N, gl.SliceLayout(0, total.type.layout))[None, :]
    finish(product, tile, total, fetch(product, tile, rows_of(tile, offs_m), channels_of(tile, offs_n)), offs_m, offs_n)
