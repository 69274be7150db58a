"""The product whose groups are runs of rows, each with its own weights. All but one grouped form run on it."""

import triton
import triton.language as tl

from ..core.numerics import cast, widen
from ..core.overlap import await_inputs
from ..formats.fp8 import SCALE_BLOCK, quantize
from ..gemm.activations import activate
from ..gemm.tile_order import SWAP_BELOW
from .schedule import group_bounds, has_tail, locate, tile_rows
from .tiles import add_product, add_scaled_product, empty_sum, operand, read, row_scales, scale_blocks


@triton.jit
def _tokens(
    a: tl.tensor,
    scale_a_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    place: tl.tuple,
    strides: tl.tuple,
    SKIP: tl.constexpr,
    ROWS: tl.constexpr,
    HOW: tl.constexpr,
) -> tl.tuple:
    """`ROWS` rows of a tile after the first `SKIP`: an operand, and where its scales are."""
    slab, m0, end, _, _ = place
    rows = (m0 + SKIP + tl.arange(0, ROWS)).to(tl.int64)
    if sources_ptr is None:
        tokens = operand(a, slab, m0 + SKIP, end, strides[0], ROWS, HOW)
    else:
        live = rows < end
        rows = tl.load(sources_ptr + rows, live, other=0).to(tl.int64)
        tokens = a + rows * strides[0][1], slab, m0, live, tl.cast(strides[0][2], tl.int64)
    scales = slab.to(tl.int64) * strides[3][0] + rows * strides[3][1]
    if scale_a_ptr is not None:
        scales = scale_a_ptr + scales
    return tokens, scales


@triton.jit
def _add_step(
    sums: tl.tuple,
    tokens: tl.tuple,
    weights: tl.tuple,
    k0: tl.tensor,
    K: tl.tensor,
    stride_sak: tl.tensor,
    HOW: tl.constexpr,
    BLOCKWISE: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tuple:
    acc, up = sums
    w, scale, w_up, scale_up = weights
    a = read(tokens[0], k0, K, w.shape[1], HOW)
    SWAP: tl.constexpr = a.shape[0] < SWAP_BELOW
    if BLOCKWISE:
        scales = row_scales(tokens[1], stride_sak, tl.minimum(k0, K - 1) // SCALE_BLOCK, tokens[0][3])
        acc = add_scaled_product(acc, a, w, scales, scale, SWAP)
        if GATED:
            up = add_scaled_product(up, a, w_up, scales, scale_up, SWAP)
    else:
        acc = add_product(acc, a, w, SWAP)
        if GATED:
            up = add_product(up, a, w_up, SWAP)
    return acc, up


@triton.jit
def _finish(
    sums: tl.tuple,
    tokens: tl.tuple,
    out_ptr: tl.tensor,
    scale_w_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    scale_out_ptr: tl.tensor,
    place: tl.tuple,
    strides: tl.tuple,
    N: tl.tensor,
    SKIP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ROUNDING: tl.constexpr,
) -> None:
    """`scale_w_ptr` is None unless scales are still to be applied."""
    slab, m0, _, expert, n0 = place
    _, _, out_strides, _, scale_w_strides, bias_strides = strides
    live_m = tokens[0][3]
    y, up = sums
    if live_m.shape[0] < SWAP_BELOW:
        y, up = y.T, up.T
    offs_m = (m0 + SKIP + tl.arange(0, y.shape[0])).to(tl.int64)
    offs_n = (n0 + tl.arange(0, y.shape[1])).to(tl.int64)
    live_n = offs_n < N
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + expert.to(tl.int64) * bias_strides[0] + offs_n * bias_strides[1], live_n)[None, :]
        if bias.dtype == tl.int32:
            y += bias
    y = y.to(tl.float32)
    if scale_w_ptr is not None:
        channels = scale_w_ptr + expert.to(tl.int64) * scale_w_strides[0] + offs_n * scale_w_strides[1]
        y *= widen(tl.load(channels, live_n))[None, :]
        if GATED:
            up *= tl.load(channels + N * scale_w_strides[1], live_n)[None, :]
        if tokens[1].dtype.is_ptr():
            token_scales = tl.load(tokens[1], live_m)[:, None]
            y, up = y * token_scales, up * token_scales
    if bias_ptr is not None:
        if bias.dtype != tl.int32:
            y += widen(bias)
    y = activate(y, ACTIVATION)
    if GATED:
        y *= up
    if scale_out_ptr is None:
        result = cast(y, out_ptr.dtype.element_ty)
    else:
        result, result_scales = quantize(widen(cast(y, ROUNDING)))
        tl.store(scale_out_ptr + offs_m * (N // SCALE_BLOCK) + n0 // SCALE_BLOCK, result_scales, live_m)
    out_ptr += slab.to(tl.int64) * out_strides[0] + offs_m[:, None] * out_strides[1] + offs_n[None, :] * out_strides[2]
    tl.store(out_ptr, result, live_m[:, None] & live_n[None, :])


@triton.jit(
    do_not_specialize=[
        *("groups", "skipped", "M", "stride_sizes", "stride_be", "stride_bn"),
        *("stride_sae", "stride_sam", "stride_sak", "stride_swe", "stride_swn", "stride_swk"),
    ],
    do_not_specialize_on_alignment=["sizes_ptr", "scale_a_ptr", "scale_w_ptr", "bias_ptr"],
)
def rows_kernel(
    a: tl.tensor,  # A pointer or a descriptor, as READ_A says.
    a_tail: tl.tensor,
    w: tl.tensor,
    out_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    scale_a_ptr: tl.tensor,
    scale_w_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    scale_out_ptr: tl.tensor,
    groups: tl.tensor,
    skipped: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    stride_ae: tl.tensor,
    stride_am: tl.tensor,
    stride_ak: tl.tensor,
    stride_we: tl.tensor,
    stride_wn: tl.tensor,
    stride_wk: tl.tensor,
    stride_oe: tl.tensor,
    stride_om: tl.tensor,
    stride_on: tl.tensor,
    stride_sae: tl.tensor,
    stride_sam: tl.tensor,
    stride_sak: tl.tensor,
    stride_swe: tl.tensor,
    stride_swn: tl.tensor,
    stride_swk: tl.tensor,
    stride_be: tl.tensor,
    stride_bn: tl.tensor,
    stride_sizes: tl.tensor,
    SIZES: tl.constexpr,
    GROUPS: tl.constexpr,
    READ_A: tl.constexpr,
    READ_W: tl.constexpr,
    SUM: tl.constexpr,
    BLOCKWISE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ROUNDING: tl.constexpr,
    BLOCK_M: tl.constexpr,
    TAIL_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    STEP: tl.constexpr = SCALE_BLOCK if BLOCKWISE else BLOCK_K
    await_inputs(PDL)
    index = tl.arange(0, GROUPS)
    starts, ends = group_bounds(sizes_ptr, stride_sizes, index, groups, M, SIZES)
    running_tiles = tl.cumsum(tl.where(index < skipped, 0, tile_rows(ends - starts, BLOCK_M, TAIL_M)), 0)
    columns = tl.cdiv(N, BLOCK_N) * SPLITS
    strides = (
        (stride_ae, stride_am, stride_ak),
        (stride_we, stride_wn, stride_wk),
        (stride_oe, stride_om, stride_on),
        (stride_sae, stride_sam, stride_sak),
        (stride_swe, stride_swn, stride_swk),
        (stride_be, stride_bn),
    )
    for tile in tl.range(tl.program_id(0), tl.max(running_tiles, 0) * columns, tl.num_programs(0), disable_licm=True):
        group, m0, column, end = locate(tile, index, starts, ends, running_tiles, columns, BLOCK_M, TAIL_M)
        expert, n0, split = group - skipped, column // SPLITS * BLOCK_N, column % SPLITS
        if SPLITS == 1:
            k_start, k_end = 0, K
        else:
            span = tl.cdiv(K, BLOCK_K * SPLITS) * BLOCK_K
            k_start, k_end = split * span, tl.minimum((split + 1) * span, K)
        place = group * (SIZES == "masks"), m0, end, expert, n0
        w_rows = operand(w, expert, n0, N, strides[1], BLOCK_N, READ_W)
        up_rows = operand(w, expert, N + n0, 2 * N, strides[1], BLOCK_N, READ_W)
        # The loop is compiled twice: without a tail, and with one.
        for with_tail in tl.static_range(2 if TAIL_M else 1):
            if TAIL_M == 0 or has_tail(end - m0, BLOCK_M, TAIL_M) == (with_tail == 1):
                tokens = _tokens(a, scale_a_ptr, sources_ptr, place, strides, 0, BLOCK_M, READ_A)
                sums = (empty_sum(BLOCK_M, BLOCK_N, SUM), empty_sum(BLOCK_M, BLOCK_N, SUM))
                if with_tail:
                    tail = _tokens(a_tail, scale_a_ptr, sources_ptr, place, strides, BLOCK_M, TAIL_M, READ_A)
                    tail_sums = (empty_sum(TAIL_M, BLOCK_N, SUM), empty_sum(TAIL_M, BLOCK_N, SUM))
                for first in tl.range(k_start, k_end, BLOCK_K, num_stages=STAGES):
                    for part in tl.static_range(0, BLOCK_K, STEP):
                        k0 = tl.cast(first + part, tl.int32)
                        scale, scale_up = 1.0, 1.0
                        if BLOCKWISE:
                            block = tl.minimum(k0, K - 1) // SCALE_BLOCK
                            blocks = scale_w_ptr + expert.to(tl.int64) * stride_swe + block * stride_swk
                            scale = tl.load(blocks + scale_blocks(n0, N, BLOCK_N) * stride_swn)
                            if GATED:
                                scale_up = tl.load(blocks + scale_blocks(N + n0, 2 * N, BLOCK_N) * stride_swn)
                        w_tile = read(w_rows, k0, K, STEP, READ_W)
                        weights = w_tile, scale, read(up_rows, k0, K, STEP, READ_W) if GATED else w_tile, scale_up
                        sums = _add_step(sums, tokens, weights, k0, K, stride_sak, READ_A, BLOCKWISE, GATED)
                        if with_tail:
                            tail_sums = _add_step(tail_sums, tail, weights, k0, K, stride_sak, READ_A, BLOCKWISE, GATED)
                for is_tail in tl.static_range(1 + with_tail):
                    _finish(
                        tail_sums if is_tail else sums,
                        tail if is_tail else tokens,
                        out_ptr,
                        None if BLOCKWISE else scale_w_ptr,
                        bias_ptr,
                        scale_out_ptr,
                        place if SPLITS == 1 else (split, m0, end, expert, n0),
                        strides,
                        N,
                        BLOCK_M * is_tail,
                        ACTIVATION,
                        GATED,
                        ROUNDING,
                    )
