"""The ring's consumer for a few rows, in tiles so narrow that none needs to split K.

wgmma takes 64 weight rows. A tile of 16 or 32 fills them with 4 or 2 consecutive slices of K, its folds, and puts the
same slices of the tokens side by side. The blocks on the result's diagonal add up to the tile; the rest is dropped.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ..core.overlap import await_kernel_ahead
from ..gemm.epilogue import evaluate, fetch, store
from ..gemm.grid import grid_tile
from ..gemm.product import Product
from ..gemm.ring.stages import Ring, advance, await_full, first_stage, release
from ..gemm.ring.wgmma import zero_sum
from ..gemm.tile import channels_of, rows_of
from .wide import prefetch_first_tile


@gluon.jit
def consume_folded(
    product: Product, ring: Ring, staging: gl.shared_memory_descriptor, CONSUMER: gl.constexpr, PDL: gl.constexpr
) -> None:
    BLOCK_M: gl.constexpr = product.BLOCK_M
    BLOCK_N: gl.constexpr = product.BLOCK_N
    FOLDS: gl.constexpr = 64 // BLOCK_N
    BY_FOLD: gl.constexpr = gl.BlockedLayout([FOLDS, 1, 1], [1, BLOCK_N, 32 // BLOCK_N], [1, 1, 4], [1, 2, 0])
    prefetch_first_tile(product, PDL)
    tile = grid_tile(product, gl.program_id(0))
    channels = channels_of(tile, gl.arange(0, BLOCK_N, gl.SliceLayout(1, gl.SliceLayout(0, BY_FOLD)))[:, None])
    rows = rows_of(tile, gl.arange(0, BLOCK_M, gl.SliceLayout(0, gl.SliceLayout(0, BY_FOLD)))[None, :])
    await_kernel_ahead(PDL)
    values = fetch(product, tile, rows, channels)

    acc = zero_sum(ring, FOLDS * BLOCK_M)
    COLUMNS: gl.constexpr = gl.SliceLayout(0, acc.type.layout)
    cursor = first_stage()
    for _ in range(tile.end):
        await_full(ring, cursor)
        weights = ring.weights[0].index(cursor.slot).reshape([64, product.BLOCK_K // FOLDS])
        tokens = ring.tokens.index(cursor.slot).reshape([FOLDS * BLOCK_M, product.BLOCK_K // FOLDS]).permute((1, 0))
        if product.SEGMENT:
            pending = warpgroup_mma(weights, tokens, zero_sum(ring, FOLDS * BLOCK_M), use_acc=False, is_async=True)
            scale = ring.token_scales.index(cursor.slot).load(COLUMNS)
            scale *= ring.weight_scales.index(cursor.slot).load(COLUMNS)
            acc += warpgroup_mma_wait(0, (pending,)) * scale[None, :]
        else:
            acc = warpgroup_mma(weights, tokens, acc)
        release(ring, cursor.slot)
        cursor = advance(ring, cursor)

    left = gl.arange(0, 64, gl.SliceLayout(1, acc.type.layout))[:, None]
    right = gl.arange(0, FOLDS * BLOCK_M, COLUMNS)[None, :]
    diagonal = gl.where(left // BLOCK_N == right // BLOCK_M, acc, 0).reshape(FOLDS, BLOCK_N, FOLDS, BLOCK_M)
    total = gl.sum(gl.convert_layout(gl.sum(diagonal, 2), BY_FOLD), 0)
    store(product, tile, evaluate(product, total, values), rows, channels)
