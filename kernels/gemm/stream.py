"""The pipeline for decoding, in Gluon. Weights stream from global memory into `mma.sync` operands, warp by warp.

A warp takes 32 channels and 128 values of `k` a step. The warps of a program divide K among themselves, so a narrow
weight fills the card with few partial sums in global memory or none, and the main loop has no barrier. A format has:

- `prepare(product, tile, acc)`: whatever all of a tile's steps need.
- `prefetch(product, tile, prepared, step)`, which asks L2 for a step's weights.
- `load(product, tile, prepared, step)`, which asks for them and for the tokens, and `multiply(product, loaded, acc)`.
- `arrange(acc)`: from `[warps along K, channels in its order, tokens]` to `[warps along K, tokens, channels]`.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ..core.matrix import at
from ..core.overlap import admit_kernel_behind, await_kernel_ahead, prefetch
from .epilogue import fetch, finish
from .grid import grid_tile
from .product import Product, named_by_parts
from .tile import Tile, channels_of, rows_of

WARP_K = gl.constexpr(128)


@gluon.constexpr_function
def tile_layout(warps_k: int, warps_n: int, rows: int, width: int) -> Any:
    """For `[warps along K, 1 or 4 rows, columns]`. As in a dot's operand, each four lanes have `width` columns."""

    def doublings(start: int, count: int, dim: int) -> list[list[int]]:
        return [[(start << i) * (d == dim) for d in range(3)] for i in range(count.bit_length() - 1)]

    lanes = doublings(rows // 4, 4, 1) + doublings(width, 8, 2)
    warps = doublings(8 * width, warps_n, 2) + doublings(1, warps_k, 0)
    return gl.DistributedLinearLayout(doublings(1, width, 2), lanes, warps, [], [warps_k, rows, 8 * width * warps_n])


@gluon.jit
def axis(SIZE: gl.constexpr, DIM: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Indices along one dimension of a 3-D layout."""
    if DIM == 0:
        indices = gl.arange(0, SIZE, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    elif DIM == 1:
        indices = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    else:
        indices = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    return indices


@gluon.jit
def token_rows(product: Product, tile: Tile, LAYOUT: gl.constexpr) -> gl.tensor:
    """Pointers to each token's row, along the last dimension. Those past the edge repeat the last."""
    return at(product.tokens.matrix, 0, gl.minimum(tile.m0 + axis(product.BLOCK_M, 2, LAYOUT), tile.m_end - 1), 0)


@gluon.jit
def live_warps(product: Product, tile: Tile, step: gl.tensor) -> gl.tensor:
    """How many of the warps along K have work in a step."""
    WARPS_K: gl.constexpr = product.BLOCK_K // WARP_K
    return min(tile.end * WARPS_K, product.K // WARP_K) - step * WARPS_K


@gluon.jit
def multiply(weights: gl.tensor, a: gl.tensor, acc: gl.tensor) -> gl.tensor:
    """Compiles only if every value is already in the thread that needs it."""
    WIDTH: gl.constexpr = 32 // a.dtype.primitive_bitwidth
    left = gl.convert_layout(weights, gl.DotOperandLayout(0, acc.type.layout, WIDTH), assert_trivial=True)
    return mma_v2(left, gl.convert_layout(a, gl.DotOperandLayout(1, acc.type.layout, WIDTH), assert_trivial=True), acc)


@gluon.jit
def _release_next(steps_left: gl.tensor, lead: gl.tensor, PDL: gl.constexpr) -> None:
    """Lets the next launch start in this one's last steps, so that its prefetches keep memory busy between the two."""
    if PDL:
        gl.inline_asm_elementwise(
            "{ .reg .pred p; setp.le.s32 p, $1, $2; @p griddepcontrol.launch_dependents; mov.u32 $0, 0; }",
            "=r,r,r",
            [steps_left, lead],
            gl.int32,
            is_pure=False,
            pack=1,
        )


@gluon.jit
def _prefetch_tokens(product: Product) -> None:
    """Every program is about to want the same rows, so each fetches a few sectors of them."""
    SECTOR: gl.constexpr = 256 // product.tokens.matrix.ptr.dtype.element_ty.primitive_bitwidth
    THREADS: gl.constexpr = 32 * gl.num_warps()
    sector = gl.program_id(0) * THREADS + gl.arange(0, THREADS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    each = product.K // SECTOR
    if gl.program_id(0) * THREADS < product.M * each:
        prefetch(at(product.tokens.matrix, 0, gl.minimum(sector // each, product.M - 1), sector % each * SECTOR), True)


@gluon.jit(repr=named_by_parts("stream"), do_not_specialize=["lead"])
def stream_kernel(product: Product, lead: gl.tensor, STAGES: gl.constexpr, PDL: gl.constexpr) -> None:
    """Prefetching goes `lead` steps ahead of multiplying, and loading `STAGES - 1`.

    If the next launch is admitted late, prefetching does not wait for the launch ahead.
    """
    WARPS_K: gl.constexpr = product.BLOCK_K // WARP_K
    WARPS_N: gl.constexpr = product.BLOCK_N // 32
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS_K, WARPS_N, 1], [1, 16, 8])
    SUM: gl.constexpr = gl.int32 if product.tokens.matrix.ptr.dtype.element_ty == gl.int8 else gl.float32
    acc = gl.zeros((WARPS_K, product.BLOCK_N, product.BLOCK_M), SUM, MMA)
    tile = grid_tile(product, gl.program_id(0))
    prepared = product.weights.prepare(product, tile, acc)
    if product.admits_late == 0:
        await_kernel_ahead(PDL)
        admit_kernel_behind(PDL)
    for step in range(tile.first, min(tile.first + lead, tile.end)):
        product.weights.prefetch(product, tile, prepared, step)
    _prefetch_tokens(product)
    await_kernel_ahead(PDL)
    loaded: gl.tuple = ()
    for j in gl.static_range(STAGES - 1):
        loaded += (product.weights.load(product, tile, prepared, tile.first + j),)
    # More stages would gain nothing: all these loads count on one scoreboard, so a wait for one is a wait for all.
    for step in range(tile.first, tile.end):
        loaded += (product.weights.load(product, tile, prepared, step + STAGES - 1),)
        if (lead > 0) & (step + lead < tile.end):
            product.weights.prefetch(product, tile, prepared, step + lead)
        _release_next(tile.end - step, lead + STAGES, PDL)
        acc = product.weights.multiply(product, loaded[0], acc)
        loaded = loaded[1:]

    SUMMING: gl.constexpr = gl.BlockedLayout([WARPS_K, 1, 1], [1, 1, 32], [1, WARPS_K, WARPS_N], [2, 1, 0])
    offs_m = gl.arange(0, product.BLOCK_M, gl.SliceLayout(1, gl.SliceLayout(0, SUMMING)))[:, None]
    offs_n = gl.arange(0, product.BLOCK_N, gl.SliceLayout(0, gl.SliceLayout(0, SUMMING)))[None, :]
    values = fetch(product, tile, rows_of(tile, offs_m), channels_of(tile, offs_n))
    finish(product, tile, gl.sum(gl.convert_layout(product.weights.arrange(acc), SUMMING), 0), values, offs_m, offs_n)
