"""vLLM's dense 8-bit and bf16 products."""

from collections.abc import Callable
from functools import partial

import torch

from tilefit.kernels.core.spec import Args, Problem
from tilefit.kernels.formats.fp8 import BLOCK
from tilefit.kernels.products.unscaled import FUSED_A_SHAPE

from ..spec import Outputs, Packed, Peer, writing

_FEW_ROWS = 16


def _suits_cutlass(problem: Problem) -> bool:
    """The same function runs a Triton kernel on other shapes."""
    return problem.n % 16 == 0 and problem.k % 16 == 0


def _is_plain_blockwise(problem: Problem) -> bool:
    options = problem.dtype, problem.group_k, problem.group_n, problem.bias
    return options == ("fp8", BLOCK, BLOCK, False) and problem.k % BLOCK == 0


def _cutlass_rows(problem: Problem, args: Args, packed: Packed) -> Callable[[], Outputs]:
    from vllm._custom_ops import cutlass_scaled_mm

    scales = args.scale_a[:, None], args.scale_b[:, None]
    return partial(cutlass_scaled_mm, args.a, args.b.T, *scales, args.out.dtype, args.bias)


def _unpadded_scales(problem: Problem, args: Args) -> Packed:
    """CUTLASS reads column-major scales whose columns, unlike ours and DeepGEMM's, have exactly `m` entries."""
    return {"columns": args.scale_a.T.clone(memory_format=torch.contiguous_format)}


def _cutlass_blocks(problem: Problem, args: Args, packed: Packed) -> Callable[[], Outputs]:
    from vllm._custom_ops import cutlass_scaled_mm

    return partial(cutlass_scaled_mm, args.a, args.b.T, packed["columns"].T, args.scale_b.T, args.out.dtype)


def require_deep_gemm() -> None:
    from vllm.utils.deep_gemm import is_deep_gemm_supported

    if not is_deep_gemm_supported():
        raise NotImplementedError(
            "vLLM has turned DeepGEMM off; it needs Hopper or later, nvcc 12.9 or later in CUDA_HOME or PATH, and "
            "VLLM_USE_DEEP_GEMM unset"
        )


def _deep_gemm(problem: Problem, args: Args, packed: Packed) -> Callable[[], Outputs]:
    from vllm.utils.deep_gemm import fp8_gemm_nt

    require_deep_gemm()
    return writing(args.out, fp8_gemm_nt, (args.a, args.scale_a), (args.b, args.scale_b), args.out)


def _fused_a(problem: Problem, args: Args, packed: Packed) -> Callable[[], Outputs]:
    from vllm._custom_ops import dsv3_fused_a_gemm

    return writing(args.out, dsv3_fused_a_gemm, args.out, args.a, args.b.T)


def _router(problem: Problem, args: Args, packed: Packed) -> Callable[[], Outputs]:
    from vllm.model_executor.kernels.linear.cute_dsl import ll_bf16

    if not ll_bf16.is_available():
        raise NotImplementedError("it needs the CuTe DSL, without which vLLM runs torch.mm")
    return partial(ll_bf16.ll_bf16_gemm, args.a, args.b)


PEERS = (
    Peer(name="vLLM CUTLASS", kernel="scaled_mm", applies=_suits_cutlass, bind=_cutlass_rows),
    Peer(
        name="vLLM CUTLASS",
        kernel="blockwise_mm",
        applies=lambda problem: _is_plain_blockwise(problem) and _suits_cutlass(problem),
        repack=_unpadded_scales,
        bind=_cutlass_blocks,
    ),
    Peer(
        name="vLLM DeepGEMM",
        kernel="blockwise_mm",
        applies=lambda problem: _is_plain_blockwise(problem) and problem.out == "bf16" and problem.n % 64 == 0,
        bind=_deep_gemm,
    ),
    Peer(
        name="vLLM dsv3_fused_a_gemm",
        kernel="bf16_mm",
        applies=lambda problem: (
            problem.m <= _FEW_ROWS
            and (problem.n, problem.k, problem.out, problem.bias) == (*FUSED_A_SHAPE, "bf16", False)
        ),
        bind=_fused_a,
    ),
    Peer(
        name="vLLM router",
        kernel="bf16_mm",
        applies=lambda problem: problem.m <= _FEW_ROWS and problem.out == "fp32",
        bind=_router,
    ),
)
