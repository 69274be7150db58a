"""A product of very few rows without tensor cores. Programs are so narrow that none needs to split K."""

import triton
import triton.language as tl

from ..core.numerics import cast, widen
from ..core.overlap import await_inputs, prefetch_runs
from ..core.plan import Plan, fits_tma
from ..core.spec import Config
from ..gemm.operands import Operands, Shape


@triton.jit(do_not_specialize=["M", "prefetch_bytes"])
def rowwise_kernel(
    a_ptr: tl.tensor,  # [M, K]
    b_ptr: tl.tensor,  # [N, K]
    out_ptr: tl.tensor,  # [M, N]
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    stride_am: tl.tensor,
    stride_ak: tl.tensor,
    stride_bn: tl.tensor,
    stride_bk: tl.tensor,
    stride_om: tl.tensor,
    stride_on: tl.tensor,
    prefetch_bytes: tl.tensor,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    THREADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    m = (tl.program_id(0) % M).to(tl.int64)
    n0 = tl.program_id(0) // M * BLOCK_N
    if m == 0:
        rows = n0 + tl.arange(0, THREADS)
        wanted = rows < min(n0 + BLOCK_N, N)
        prefetch_runs(b_ptr + rows.to(tl.int64) * stride_bn, wanted.to(tl.int32) * prefetch_bytes, PDL)
    await_inputs(PDL)
    offs_n = (n0 + tl.arange(0, BLOCK_N)).to(tl.int64)
    b_rows = b_ptr + tl.minimum(offs_n, N - 1)[:, None] * stride_bn
    acc = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    for k0 in range(0, K, BLOCK_K):
        offs_k = (k0 + tl.arange(0, BLOCK_K))[None, :]
        a = tl.load(a_ptr + m * stride_am + offs_k.to(tl.int64) * stride_ak, offs_k < K, other=0.0)
        b = tl.load(b_rows + offs_k.to(tl.int64) * stride_bk, offs_k < K, other=0.0)
        acc += widen(a) * widen(b)
    tl.store(out_ptr + m * stride_om + offs_n * stride_on, cast(tl.sum(acc, 1), out_ptr.dtype.element_ty), offs_n < N)


def plan_rowwise(plan: Plan, problem: object, args: Operands, config: Config) -> None:
    shape = Shape.of(args)
    aligned = fits_tma(args.b) and shape.k % 8 == 0
    plan.launch(
        rowwise_kernel,
        (shape.m * triton.cdiv(shape.n, config["BLOCK_N"]),),
        *(args.a, args.b, args.out, shape.m, shape.n, shape.k, *args.a.stride(), *args.b.stride(), *args.out.stride()),
        min(triton.cdiv(config["prefetch_mb"] << 20, shape.n * 128) * 128, 2 * shape.k) if aligned else 0,
        BLOCK_N=config["BLOCK_N"],
        BLOCK_K=config["BLOCK_K"],
        THREADS=32 * config["num_warps"],
        num_warps=config["num_warps"],
    )
