"""The product whose groups are runs of rows, each with its own weights. All but one grouped form run on it."""

from typing import Any, Literal, NamedTuple

import torch
import triton
import triton.language as tl

from tilefit.kernels.core.numerics import cast, widen
from tilefit.kernels.core.overlap import await_inputs
from tilefit.kernels.core.plan import Descriptor, Plan, fits_tma
from tilefit.kernels.grouped.schedule import group_bounds, locate, padded_groups
from tilefit.kernels.grouped.tiles import (
    SCALE_BLOCK,
    activate,
    add_product,
    add_scaled_product,
    empty_sum,
    operand,
    quantize,
    read,
    row_scales,
)
from tilefit.kernels.grouped.tiling import SWAP_BELOW, Tiling


class Product(NamedTuple):
    """`out[r] = activation(a[r] @ w[e]ᵀ)`, scaled and biased, for the rows `r` of each group `e`."""

    a: torch.Tensor
    """[M, K], or [E, M, K] with "masks". `out` and `scale_a` have the same leading axes."""
    w: torch.Tensor
    """[E, N, K]"""
    out: torch.Tensor
    sizes: torch.Tensor | None
    """With more than E entries, the weights are those of the last E groups. None makes every row of a mask live."""
    sizes_are: Literal["ends", "counts", "masks"] = "ends"
    scale_a: torch.Tensor | None = None
    """[M, 1], or [M, blocks of K] if `blockwise`."""
    scale_w: torch.Tensor | None = None
    """[E, N, 1], or [E, blocks of N, blocks of K] if `blockwise`."""
    blockwise: bool = False
    bias: torch.Tensor | None = None
    """[E, N]. An int32 bias is added before the scales."""
    activation: str = "none"
    gated: bool = False
    """`w` has 2N rows, and the second half's product multiplies the activated first half's."""
    sources: torch.Tensor | None = None
    """For each row of `out`, its row of `a` and `scale_a`."""
    scale_out: torch.Tensor | None = None
    """[M, tile columns]. The result is rounded to `rounding`, then each tile's rows are quantized to fp8."""
    rounding: tl.dtype | None = None


@triton.jit
def _tile(
    a: tl.tensor,
    w: tl.tensor,
    out_ptr: tl.tensor,
    scale_a_ptr: tl.tensor,
    scale_w_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    scale_out_ptr: tl.tensor,
    place: tl.tuple,
    strides: tl.tuple,
    N: tl.tensor,
    K: tl.tensor,
    READ_A: tl.constexpr,
    READ_W: tl.constexpr,
    SUM: tl.constexpr,
    BLOCKWISE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ROUNDING: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    SWAP: tl.constexpr = ROWS < SWAP_BELOW
    STEP: tl.constexpr = SCALE_BLOCK if BLOCKWISE else BLOCK_K
    slab, m0, end, expert, n0 = place
    a_strides, w_strides, out_strides, scale_a_strides, scale_w_strides, bias_strides = strides
    offs_m = (m0 + tl.arange(0, ROWS)).to(tl.int64)
    offs_n = (n0 + tl.arange(0, BLOCK_N)).to(tl.int64)
    live_m, live_n = offs_m < end, offs_n < N
    if sources_ptr is None:
        source_rows = offs_m
        a_rows = operand(a, slab, m0, end, a_strides, ROWS, READ_A)
    else:
        source_rows = tl.load(sources_ptr + offs_m, live_m, other=0).to(tl.int64)
        a_rows = a + source_rows * a_strides[1], slab, m0, live_m, tl.cast(a_strides[2], tl.int64)
    w_rows = operand(w, expert, n0, N, w_strides, BLOCK_N, READ_W)
    up_rows = operand(w, expert, N + n0, 2 * N, w_strides, BLOCK_N, READ_W)
    if scale_a_ptr is not None:
        scale_a_ptr += slab.to(tl.int64) * scale_a_strides[0] + source_rows * scale_a_strides[1]
    if scale_w_ptr is not None:
        scale_w_ptr += expert.to(tl.int64) * scale_w_strides[0]

    acc = empty_sum(ROWS, BLOCK_N, SWAP, SUM)
    up = empty_sum(ROWS, BLOCK_N, SWAP, SUM)
    for first in tl.range(0, K, BLOCK_K, num_stages=STAGES):
        for part in tl.static_range(0, BLOCK_K, STEP):
            k0 = tl.cast(first + part, tl.int32)
            tokens = read(a_rows, k0, K, STEP, READ_A)
            weights = read(w_rows, k0, K, STEP, READ_W)
            if BLOCKWISE:
                block = tl.minimum(k0, K - 1) // SCALE_BLOCK
                scales = row_scales(scale_a_ptr, scale_a_strides[2], block, live_m)
                block_ptr = scale_w_ptr + block * scale_w_strides[2]
                scale = tl.load(block_ptr + n0 // SCALE_BLOCK * scale_w_strides[1])
                acc = add_scaled_product(acc, tokens, weights, scales * scale, SWAP)
                if GATED:
                    scale = tl.load(block_ptr + (N + n0) // SCALE_BLOCK * scale_w_strides[1])
                    up = add_scaled_product(up, tokens, read(up_rows, k0, K, STEP, READ_W), scales * scale, SWAP)
            else:
                acc = add_product(acc, tokens, weights, SWAP)
                if GATED:
                    up = add_product(up, tokens, read(up_rows, k0, K, STEP, READ_W), SWAP)

    y = acc.T if SWAP else acc
    gated = up.T if SWAP else up
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + expert.to(tl.int64) * bias_strides[0] + offs_n * bias_strides[1], live_n)[None, :]
        if bias.dtype == tl.int32:
            y += bias
    y = y.to(tl.float32)
    if not BLOCKWISE and scale_w_ptr is not None:
        y *= widen(tl.load(scale_w_ptr + offs_n * scale_w_strides[1], live_n))[None, :]
        if GATED:
            gated *= tl.load(scale_w_ptr + (N + offs_n) * scale_w_strides[1], live_n)[None, :]
    if not BLOCKWISE and scale_a_ptr is not None:
        token_scales = tl.load(scale_a_ptr, live_m)[:, None]
        y *= token_scales
        gated *= token_scales
    if bias_ptr is not None:
        if bias.dtype != tl.int32:
            y += widen(bias)
    y = activate(y, ACTIVATION)
    if GATED:
        y *= gated
    if scale_out_ptr is None:
        result = cast(y, out_ptr.dtype.element_ty)
    else:
        result, result_scales = quantize(widen(cast(y, ROUNDING)))
        tl.store(scale_out_ptr + offs_m * (N // BLOCK_N) + n0 // BLOCK_N, result_scales, live_m)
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
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    await_inputs(PDL)
    index = tl.arange(0, GROUPS)
    starts, ends = group_bounds(sizes_ptr, stride_sizes, index, groups, M, SIZES)
    running_tiles = tl.cumsum(tl.where(index < skipped, 0, tl.cdiv(ends - starts, BLOCK_M)), 0)
    columns = tl.cdiv(N, BLOCK_N)
    strides = (
        (stride_ae, stride_am, stride_ak),
        (stride_we, stride_wn, stride_wk),
        (stride_oe, stride_om, stride_on),
        (stride_sae, stride_sam, stride_sak),
        (stride_swe, stride_swn, stride_swk),
        (stride_be, stride_bn),
    )
    for tile in tl.range(tl.program_id(0), tl.max(running_tiles, 0) * columns, tl.num_programs(0), disable_licm=True):
        group, m0, column, end = locate(tile, index, starts, ends, running_tiles, columns, BLOCK_M)
        place = group * (SIZES == "masks"), m0, end, group - skipped, column * BLOCK_N
        # A group's last few rows take a narrower tile, which costs little more than reading the weights.
        for narrow in tl.static_range(2 if TAIL_M else 1):
            if TAIL_M == 0 or (end - m0 <= TAIL_M) == (narrow == 1):
                _tile(
                    a_tail if narrow else a,
                    w,
                    out_ptr,
                    scale_a_ptr,
                    scale_w_ptr,
                    bias_ptr,
                    sources_ptr,
                    scale_out_ptr,
                    place,
                    strides,
                    N,
                    K,
                    READ_A,
                    READ_W,
                    SUM,
                    BLOCKWISE,
                    ACTIVATION,
                    GATED,
                    ROUNDING,
                    TAIL_M if narrow else BLOCK_M,
                    BLOCK_N,
                    BLOCK_K,
                    STAGES,
                )


def strides_of(tensor: torch.Tensor | None, axes: int) -> tuple[int, ...]:
    """With zeros for the leading axes that it lacks."""
    strides = () if tensor is None else tensor.stride()
    return (0,) * (axes - len(strides)) + strides


def _source(plan: Plan, tensor: torch.Tensor, rows: int, step: int) -> tuple[Any, str]:
    """A `[slabs, rows, K]` operand as a descriptor where TMA can read it, and how the kernel is to read it."""
    if plan.device.has_tma and tensor.element_size() <= 2 and fits_tma(tensor):
        return Descriptor(tensor, (1, rows, step)), "tma"
    return tensor, "pointers"


def plan_rows(plan: Plan, product: Product, tiling: Tiling, expected_rows: int) -> None:
    experts, (*_, m, n), k = len(product.w), product.out.shape, product.a.shape[-1]
    groups = experts if product.sizes is None else len(product.sizes)
    step = SCALE_BLOCK.value if product.blockwise else tiling.BLOCK_K
    a = a_tail = product.a
    read_a = "pointers"
    if product.sources is None:
        slabs = product.a if product.a.dim() == 3 else product.a[None]
        a, read_a = _source(plan, slabs, tiling.BLOCK_M, step)
        a_tail, _ = _source(plan, slabs, tiling.TAIL_M, step)
    w, read_w = _source(plan, product.w, tiling.BLOCK_N, step)
    # wgmma transposes only 16-bit operands, and TMA starts a row only at a multiple of 16 bytes.
    if read_w == "pointers" and product.w.element_size() == 2 and not product.gated:
        columns, how = _source(plan, product.w.mT, step, tiling.BLOCK_N)
        if how == "tma":
            w, read_w = columns, "tma_transposed"
    plan.launch(
        rows_kernel,
        (tiling.programs(plan.device, max(expected_rows, 1), experts, n) if product.out.numel() else 0,),
        a,
        a_tail if tiling.TAIL_M else None,
        w,
        product.out,
        product.sizes,
        product.scale_a,
        product.scale_w,
        product.bias,
        product.sources,
        product.scale_out,
        groups,
        groups - experts,
        m,
        n,
        k,
        *strides_of(product.a, 3),
        *product.w.stride(),
        *strides_of(product.out, 3),
        *strides_of(product.scale_a, 3),
        *strides_of(product.scale_w, 3),
        *strides_of(product.bias, 2),
        *strides_of(product.sizes, 1),
        SIZES=product.sizes_are,
        GROUPS=padded_groups(groups),
        READ_A=read_a,
        READ_W=read_w,
        SUM=tl.int32 if product.a.dtype == torch.int8 else tl.float32,
        BLOCKWISE=product.blockwise,
        ACTIVATION=product.activation,
        GATED=product.gated,
        ROUNDING=product.rounding,
        BLOCK_M=tiling.BLOCK_M,
        TAIL_M=tiling.TAIL_M,
        BLOCK_N=tiling.BLOCK_N,
        BLOCK_K=tiling.BLOCK_K,
        STAGES=tiling.num_stages,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
    )
