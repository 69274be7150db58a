"""The product whose groups are runs of K, each with its own output matrix: the form of a weight gradient."""

import triton
import triton.language as tl

from ..core.numerics import cast, widen
from ..core.overlap import await_inputs
from ..core.plan import Plan
from ..gemm.activations import activate
from ..gemm.tile_order import SWAP_BELOW
from .product import Product, strides_of
from .schedule import group_bounds, padded_groups, pick
from .tiles import add_product, empty_sum, operand, read
from .tiling import Tiling


@triton.jit(do_not_specialize=["groups", "K", "stride_be", "stride_bn", "stride_sizes"])
def depth_kernel(
    a_ptr: tl.tensor,  # [M, K]
    w_ptr: tl.tensor,  # [N, K]
    out_ptr: tl.tensor,  # [groups, M, N]
    sizes_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    groups: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    stride_am: tl.tensor,
    stride_ak: tl.tensor,
    stride_wn: tl.tensor,
    stride_wk: tl.tensor,
    stride_oe: tl.tensor,
    stride_om: tl.tensor,
    stride_on: tl.tensor,
    stride_be: tl.tensor,
    stride_bn: tl.tensor,
    stride_sizes: tl.tensor,
    SIZES: tl.constexpr,
    GROUPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    SWAP: tl.constexpr = BLOCK_M < SWAP_BELOW
    await_inputs(PDL)
    index = tl.arange(0, GROUPS)
    starts, ends = group_bounds(sizes_ptr, stride_sizes, index, groups, K, SIZES)
    columns = tl.cdiv(N, BLOCK_N)
    tiles = tl.cdiv(M, BLOCK_M) * columns
    for tile in tl.range(tl.program_id(0), groups * tiles, tl.num_programs(0), disable_licm=True):
        group = (tile // tiles).to(tl.int64)
        m0, n0 = tile % tiles // columns * BLOCK_M, tile % columns * BLOCK_N
        start = pick(starts, index, group)
        depth = pick(ends, index, group) - start
        a_rows = operand(a_ptr, start, m0, M, (stride_ak, stride_am, stride_ak), BLOCK_M, "pointers")
        w_rows = operand(w_ptr, start, n0, N, (stride_wk, stride_wn, stride_wk), BLOCK_N, "pointers")
        acc = empty_sum(BLOCK_M, BLOCK_N, tl.float32)
        for k0 in range(0, depth, BLOCK_K):
            a, w = read(a_rows, k0, depth, BLOCK_K, "pointers"), read(w_rows, k0, depth, BLOCK_K, "pointers")
            acc = add_product(acc, a, w, SWAP)

        y = acc.T if SWAP else acc
        offs_m = (m0 + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
        offs_n = (n0 + tl.arange(0, BLOCK_N)).to(tl.int64)[None, :]
        if bias_ptr is not None:
            y += widen(tl.load(bias_ptr + group * stride_be + offs_n * stride_bn, offs_n < N))
        result = cast(activate(y, ACTIVATION), out_ptr.dtype.element_ty)
        tl.store(
            out_ptr + group * stride_oe + offs_m * stride_om + offs_n * stride_on, result, (offs_m < M) & (offs_n < N)
        )


def plan_depth(plan: Plan, product: Product, tiling: Tiling) -> None:
    """Here `product.w` is one `[N, K]` matrix, and `product.out` is `[E, M, N]`."""
    groups, m, n = product.out.shape
    tiles = groups * triton.cdiv(m, tiling.BLOCK_M) * triton.cdiv(n, tiling.BLOCK_N)
    plan.launch(
        depth_kernel,
        (min(tiles, tiling.programs_per_sm * plan.device.sm_count or tiles),),
        product.a,
        product.w,
        product.out,
        product.sizes,
        product.bias,
        groups,
        m,
        n,
        product.a.shape[1],
        *product.a.stride(),
        *product.w.stride(),
        *product.out.stride(),
        *strides_of(product.bias, 2),
        *strides_of(product.sizes, 1),
        SIZES=product.sizes_are,
        GROUPS=padded_groups(groups),
        ACTIVATION=product.activation,
        BLOCK_M=tiling.BLOCK_M,
        BLOCK_N=tiling.BLOCK_N,
        BLOCK_K=tiling.BLOCK_K,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
    )
