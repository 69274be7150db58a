import torch

from calls import Call
from tilefit.kernels.core.dtypes import FP8
from tilefit.kernels.core.tolerance import Close, exact
from tilefit.kernels.gemm.operands import ROUNDED_ONCE, UNROUNDED
from tilefit.kernels.grouped import blockwise, layer, layer_4bit
from tilefit.kernels.grouped.inputs import draw_counts, draw_ends

BF16 = torch.bfloat16


def by_rows(draw, rows):
    return {
        "mat_a": draw.normal((rows, 72), BF16),
        "mat_b": draw.normal((3, 40, 72), BF16).mT,
        "offs": draw_ends(draw, rows, 3),
    }


def by_depth(draw, rows):
    return {
        "mat_a": draw.normal((rows, 24), torch.float32).T,
        "mat_b": draw.normal((rows, 40), torch.float32),
        "offs": draw_ends(draw, rows, 3),
    }


def by_columns(draw, rows):
    return {
        "mat_a": draw.normal((3, 24, 48), torch.float16),
        "mat_b": draw.normal((rows, 48), torch.float16).T,
        "offs": draw_ends(draw, rows, 3),
    }


def batched(draw, rows):
    return {"mat_a": draw.normal((2, rows, 48), BF16), "mat_b": draw.normal((2, 48, 40), BF16)}


def npu_int8(draw, rows):
    return {
        "x": [draw.normal((rows, 80), torch.int8)],
        "weight": [draw.normal((3, 80, 48), torch.int8)],
        "bias": [draw.integers((3, 48), torch.int32, -9999, 9999)],
        "scale": [draw.uniform((3, 48), BF16, 1e-5, 3e-5)],
        "per_token_scale": [draw.uniform((rows,), torch.float32, 0.5, 1.5)],
        "group_list": draw_counts(draw, rows, 3).long(),
        "group_list_type": 1,
        "act_type": 5,
        "output_dtype": BF16,
    }


def npu_listed(draw, rows):
    return {
        "x": [draw.normal((rows, 48), BF16)],
        "weight": [draw.normal((48, 40), BF16) for _ in range(2)],
        "bias": [draw.normal((40,), torch.float32) for _ in range(2)],
        "group_list": draw_ends(draw, rows, 2).long(),
        "split_item": 3,
    }


def fp8_contiguous(draw, rows):
    args = blockwise.GROUPED_BLOCKWISE.make_args(blockwise.Problem(rows, 40, 144, 3), draw)
    operands = {"mat_a": args.a, "mat_b": args.w.mT, "scales_a": args.scale_a.contiguous(), "scales_b": args.scale_w.mT}
    return operands | {"offs": args.sizes}


def fp8_masked(draw, rows):
    return {
        "mat_a": draw.normal((2, rows, 528), FP8),
        "mat_b": draw.normal((2, 24, 528), FP8).mT,
        "scales_a": draw.integers((2, 2, rows), torch.int32, 0, 3).add_(0x7E7F807D).mT,
        "scales_b": draw.uniform((2, 5, 1), torch.float32, 0.05, 0.15),
        "masked_m": draw.integers((2,), torch.int32, 0, rows + 1),
        "expected_rows": 4,
        "out": draw.empty((2, rows, 24), torch.float16).fill_(7),
    }


def experts(draw, rows, quant, n, ep=1):
    args = layer.make_args(layer.Problem(rows, n, 48, 2, 2, quant, ep), draw)
    given = {name: getattr(args, name) for name in ("w1", "w2", "topk_weights", "topk_ids", "w1_scale", "w2_scale")}
    return given | {"hidden_states": args.x, "use_fp8_w8a8": quant != "none"}


def experts_blockwise(draw, rows):
    return experts(draw, rows, "fp8-block", 128, ep=2) | {"block_shape": [128, 128], "routed_scaling_factor": 2.5}


def experts_mapped(draw, rows):
    expert_map = draw.permutation(3, torch.int32) - 1
    return experts(draw, rows, "none", 24) | {"expert_map": expert_map, "out": draw.empty((rows, 48), BF16).fill_(7)}


def arguments_4bit(problem, args):
    """The keywords of `fused_experts` for what `layer_4bit.make_args` gave."""
    given = {name: each for name, each in args._asdict().items() if torch.is_tensor(each) and name not in ("x", "out")}
    options = {f"use_{problem.quant}_w4a16": True, "activation": problem.activation}
    return {
        "hidden_states": args.x,
        **given,
        **options,
        "block_shape": [0, problem.group] if problem.quant == "int4" else None,
    }


def experts_int4(draw, rows):
    problem = layer_4bit.Problem(rows, 32, 32, 2, 1, "int4", zeros=True, activation="swigluoai", bias=True)
    return arguments_4bit(problem, layer_4bit.make_args(problem, draw)) | {"gemm1_clamp_limit": 1.5}


def choice(draw, rows):
    is_padding = draw.integers((rows,), torch.int32, 0, 4) == 0
    return {"gating_output": draw.normal((rows, 24), BF16), "topk": 3, "is_padding": is_padding}


CALLS = [
    Call("topk_softmax", "padded", choice, tolerances=(Close(1e-5, 1e-5), exact)),
    Call("grouped_mm", "rows", by_rows, tolerances=(ROUNDED_ONCE,)),
    Call("grouped_mm", "depth", by_depth, tolerances=(UNROUNDED,)),
    Call("grouped_mm", "columns", by_columns, tolerances=(ROUNDED_ONCE,)),
    Call("grouped_mm", "batched", batched, tolerances=(ROUNDED_ONCE,)),
    Call("npu_grouped_matmul", "int8", npu_int8, tolerances=(ROUNDED_ONCE,)),
    Call("npu_grouped_matmul", "listed", npu_listed, tolerances=(ROUNDED_ONCE,)),
    Call("grouped_fp8_blockwise_mm", "contiguous", fp8_contiguous, tolerances=(ROUNDED_ONCE,)),
    Call("grouped_fp8_blockwise_mm", "masked", fp8_masked, ("out",), (ROUNDED_ONCE,)),
    Call("fused_experts", "blockwise", experts_blockwise, tolerances=(layer.TOLERANCES["fp8-block"],)),
    Call("fused_experts", "mapped", experts_mapped, ("out",), (layer.TOLERANCES["none"],)),
    Call("fused_experts", "int4", experts_int4, tolerances=(layer_4bit.TOLERANCE,)),
]
