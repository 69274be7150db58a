"""vLLM's kernels for experts: its Triton MoE layer, and DeepGEMM's masked product."""

from collections.abc import Callable
from functools import partial

import torch
from triton import cdiv

from tilefit.kernels.core.spec import Args, Problem
from tilefit.kernels.core.tolerance import bits
from tilefit.kernels.formats.fp8 import BLOCK

from ..spec import PRODUCT, QUANTIZED_LAYER, Outputs, Packed, Peer, writing
from .products import require_deep_gemm

_TALLEST_TILE = 256


def global_ids(problem: Problem, args: Args) -> Packed:
    """We mark a choice of another rank's expert with -1. vLLM keeps its id, and has a map that gives -1."""
    if problem.ep == 1:
        return {"topk_ids": args.topk_ids}
    ids = torch.arange(problem.experts * problem.ep, dtype=torch.int32, device=args.x.device)
    return {
        "topk_ids": args.topk_ids.where(args.topk_ids >= 0, problem.experts),
        "global_num_experts": len(ids),
        "expert_map": ids.where(ids < problem.experts, -1),
    }


def _triton_moe(problem: Problem, args: Args, packed: Packed) -> Callable[[], Outputs]:
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    quant = None
    if problem.quant == "fp8-block":
        quant = fp8_w8a8_moe_quant_config(args.w1_scale, args.w2_scale, block_shape=[BLOCK, BLOCK])
    elif problem.quant == "fp8":
        quant = fp8_w8a8_moe_quant_config(args.w1_scale, args.w2_scale, per_act_token_quant=True, per_out_ch_quant=True)
    return partial(fused_experts, args.x, args.w1, args.w2, args.topk_weights, quant_config=quant, **packed)


def _suits_deep_gemm(problem: Problem) -> bool:
    """Its contiguous layout pads each expert's rows to whole tiles, so it cannot read ours."""
    options = problem.masked, problem.ue8m0, problem.out_dtype
    return options == (True, False, "bf16") and problem.n % BLOCK == 0 and problem.k % BLOCK == 0


def _whole_tiles(problem: Problem, args: Args) -> Packed:
    """DeepGEMM stores whole tiles, so an expert with room for fewer rows would overwrite the next one's."""
    experts, rows, k = args.a.shape
    room = cdiv(rows, _TALLEST_TILE) * _TALLEST_TILE
    a = bits(args.a).new_zeros(experts, room, k)
    a[:, :rows] = bits(args.a)
    scales = args.scale_a.new_zeros(experts, k // BLOCK, room)
    scales[..., :rows] = args.scale_a.mT
    return {"a": a.view(args.a.dtype), "scales": scales, "out": args.out.new_empty(experts, room, problem.n)}


def _deep_gemm(problem: Problem, args: Args, packed: Packed) -> Callable[[], Outputs]:
    from vllm.utils.deep_gemm import fp8_m_grouped_gemm_nt_masked

    require_deep_gemm()
    tokens, out = (packed["a"], packed["scales"].mT), packed["out"]
    expected_rows = max(cdiv(problem.m // problem.experts, 16), 1) * 16  # As vLLM's layer estimates them.
    live = out[:, : args.out.shape[1]]
    return writing(live, fp8_m_grouped_gemm_nt_masked, tokens, (args.w, args.scale_w), out, args.sizes, expected_rows)


def _live_rows(got: torch.Tensor, want: torch.Tensor) -> str | None:
    """The reference leaves dead rows as NaN, but DeepGEMM fills those that share a tile with live ones."""
    return PRODUCT(want.where(want.isnan(), got), want)


PEERS = (
    Peer(
        name="vLLM Triton MoE",
        kernel="fused_experts",
        applies=lambda problem: problem.quant != "fp8-block" or problem.k % BLOCK == 0,
        repack=global_ids,
        bind=_triton_moe,
        tolerances=lambda problem: {"out": PRODUCT if problem.quant == "none" else QUANTIZED_LAYER},
    ),
    Peer(
        name="vLLM DeepGEMM",
        kernel="grouped_fp8_blockwise_mm",
        applies=_suits_deep_gemm,
        repack=_whole_tiles,
        bind=_deep_gemm,
        tolerances=lambda problem: {"out": _live_rows},
    ),
)
