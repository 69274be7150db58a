"""QServe's weights in the streaming pipeline. Their 16 bytes a thread are two `mma.sync` operands as they lie."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...core.arguments import Constant
from ...core.overlap import prefetch, prefetch_runs
from ..product import Product
from ..stream import WARP_K, axis, live_warps, multiply, tile_layout, token_rows
from ..tile import Tile
from .qserve import as_int8, low_nibbles, nibbles_by_row, per_row, scale_bytes

_STEP_WORDS = gl.constexpr(512)


@gluon.jit
def _prepare(product: Product, tile: Tile, acc: gl.tensor) -> gl.tuple:
    """Pointers to the tokens and the words of step 0, and to the tile's first word."""
    WARPS_K: gl.constexpr = acc.shape[0]
    WARPS_N: gl.constexpr = product.BLOCK_N // 32
    TOKENS: gl.constexpr = gl.DotOperandLayout(1, acc.type.layout, 1)
    WORDS: gl.constexpr = gl.BlockedLayout([1, 1, 4], [1, 1, 32], [WARPS_K, WARPS_N, 1], [2, 1, 0])
    # As words, since bytes that wait out a step would each get a register.
    rows = token_rows(product, tile, TOKENS).to(gl.pointer_type(gl.int32))
    tokens = rows + (axis(WARPS_K, 0, TOKENS) * (WARP_K // 4) + axis(WARP_K // 4, 1, TOKENS))
    first = product.weights.words + tile.n0 // 32 * product.K * 4
    along = axis(WARPS_K, 0, WORDS) * _STEP_WORDS + axis(_STEP_WORDS, 2, WORDS)
    return tokens, first + (axis(WARPS_N, 1, WORDS) * product.K * 4 + along), first


@gluon.jit
def _prefetch(product: Product, tile: Tile, prepared: gl.tuple, step: gl.tensor) -> None:
    WARPS_K: gl.constexpr = product.BLOCK_K // WARP_K
    WARPS_N: gl.constexpr = product.BLOCK_N // 32
    _, _, first = prepared
    thread = gl.arange(0, 32 * WARPS_K * WARPS_N, gl.BlockedLayout([1], [32], [WARPS_K * WARPS_N], [0]))
    run, group = thread // 32 % WARPS_N, step * WARPS_K + thread // (32 * WARPS_N)
    wanted = (thread % 32 == 0) & (group < product.K // WARP_K)
    prefetch_runs(first + (run * product.K * 4 + group * _STEP_WORDS), wanted * (4 * _STEP_WORDS), True)
    if len(product.weights.of_groups) > 0:
        scales, zeros = product.weights.of_groups
        at = gl.minimum(group, product.K // WARP_K - 1) * (product.N // 4) + run * 8
        prefetch(gl.where(thread % 2 == 0, scales, zeros) + tile.n0 // 4 + at, True)


@gluon.jit
def _load(product: Product, tile: Tile, prepared: gl.tuple, step: gl.tensor) -> gl.tuple:
    """A step's words, its tokens, and any scales and zeros."""
    WARPS_K: gl.constexpr = product.BLOCK_K // WARP_K
    SCALES: gl.constexpr = tile_layout(WARPS_K, product.BLOCK_N // 32, 1, 1)
    tokens, words, _ = prepared
    TOKENS: gl.constexpr = tokens.type.layout
    WORDS: gl.constexpr = words.type.layout
    warps = live_warps(product, tile, step)
    words += step * (WARPS_K * _STEP_WORDS)
    loaded: gl.tuple = (
        gl.load(words, axis(WARPS_K, 0, WORDS) < warps, cache_modifier=".cg"),
        gl.load(tokens + step * (product.BLOCK_K // 4), axis(WARPS_K, 0, TOKENS) < warps, other=0),
    )
    warp = axis(WARPS_K, 0, SCALES)
    at = (step * WARPS_K + warp) * (product.N // 4) + axis(product.BLOCK_N // 4, 2, SCALES)
    for i in gl.static_range(len(product.weights.of_groups)):
        loaded += (gl.load(product.weights.of_groups[i] + tile.n0 // 4 + at, warp < warps),)
    return loaded


@gluon.jit
def unpack_words(codes: gl.tensor, of_group: gl.tuple) -> gl.tensor:
    """int8 weights from `nibbles_by_row`, and the words of their scales and zeros if they have any."""
    if len(of_group) == 0:
        words = low_nibbles(codes)
    else:
        ROWS: gl.constexpr = gl.SliceLayout(1, codes.type.layout)
        scales = gl.convert_layout(per_row(of_group[0]), ROWS, assert_trivial=True)[:, None]
        words = scale_bytes(codes, scales, gl.convert_layout(per_row(of_group[1]), ROWS, assert_trivial=True)[:, None])
    return as_int8(words)


@gluon.jit
def _multiply(product: Product, loaded: gl.tuple, acc: gl.tensor) -> gl.tensor:
    WARPS_K: gl.constexpr = acc.shape[0]
    BLOCK_N: gl.constexpr = acc.shape[1]
    codes = nibbles_by_row(loaded[0].reshape(WARPS_K * BLOCK_N // 32, _STEP_WORDS))
    weights = unpack_words(codes, loaded[2:]).reshape(2, WARPS_K, BLOCK_N // 2, WARP_K).permute(1, 0, 2, 3)
    a = as_int8(loaded[1]).permute(0, 1, 3, 4, 2).reshape(WARPS_K, WARP_K, acc.shape[2])
    return multiply(weights.reshape(WARPS_K, BLOCK_N, WARP_K), a, acc)


@gluon.jit
def _arrange(acc: gl.tensor) -> gl.tensor:
    by_channel = acc.reshape(acc.shape[0], 2, acc.shape[1] // 32, 16, acc.shape[2]).permute(0, 4, 2, 1, 3)
    return by_channel.reshape(acc.shape[0], acc.shape[2], acc.shape[1])


class QServeStream(NamedTuple):
    """The tensors are contiguous int32."""

    words: Any
    of_groups: tuple[Any, ...]
    """The scales and the zeros, `[K/128, N/4]`, or nothing."""
    prepare: Constant = _prepare
    prefetch: Constant = _prefetch
    load: Constant = _load
    multiply: Constant = _multiply
    arrange: Constant = _arrange
