import torch

from calls import Call
from tilefit.kernels.core.dtypes import FP8
from tilefit.kernels.gemm.operands import ROUNDED_ONCE, SHORT_ACCUMULATOR, UNROUNDED, draw_scales

BF16 = torch.bfloat16


def scaled(dtype):
    return lambda draw, rows: {
        "mat_a": draw.normal((rows, 256), dtype),
        "mat_b": draw.normal((72, 256), dtype).T,
        "scales_a": draw_scales(draw, (rows, 1), dtype),
        "scales_b": draw_scales(draw, (72, 1), dtype),
        "out_dtype": BF16,
        "bias": draw.normal((72,), BF16),
    }


def blockwise(draw, rows):
    return {
        "mat_a": draw.normal((rows, 272), FP8),
        "mat_b": draw.normal((576, 272), FP8).T,
        "scales_a": draw_scales(draw, (3, rows), FP8).T,
        "scales_b": draw_scales(draw, (5, 3), FP8).T,
        "out_dtype": torch.float16,
    }


def broadcast(dtype, scale_a, scale_b):
    return lambda draw, rows: {
        "a": draw.normal((rows, 192), dtype),
        "b": draw.normal((48, 192), dtype).T,
        "scale_a": draw_scales(draw, scale_a(rows), dtype),
        "scale_b": draw_scales(draw, scale_b, dtype),
        "out_dtype": BF16,
        "bias": draw.normal((48,), BF16),
    }


def batched(draw, rows):
    return {
        "A": draw.normal((3, rows, 128), FP8),
        "B": draw.normal((3, 40, 128), torch.float8_e5m2).mT,
        "A_scale": draw_scales(draw, (1,), FP8),
        "B_scale": draw_scales(draw, (), FP8),
        "dtype": BF16,
    }


def batched_out(draw, rows):
    return batched(draw, rows) | {"out": draw.empty((3, rows, 40), torch.float16).fill_(7)}


def fused_a(draw, rows):
    return {"mat_a": draw.normal((rows, 136), BF16), "mat_b": draw.normal((40, 136), BF16).T}


def fused_a_out(draw, rows):
    return fused_a(draw, rows) | {"output": draw.empty((rows, 40), BF16).fill_(7)}


def router(draw, rows):
    return {
        "hidden_states": draw.normal((rows, 520), BF16),
        "router_weights": draw.normal((6, 520), BF16),
        "out_dtype": torch.float32,
    }


def linear(draw, rows):
    shapes = {"input": (rows, 136), "weight": (40, 136), "bias": (40,)}
    return {name: draw.normal(shape, torch.float16) for name, shape in shapes.items()}


CALLS = [
    Call("fp8_scaled_mm", "bias", scaled(FP8), tolerances=(SHORT_ACCUMULATOR,)),
    Call("int8_scaled_mm", "bias", scaled(torch.int8), tolerances=(ROUNDED_ONCE,)),
    Call("fp8_blockwise_scaled_mm", "ragged", blockwise, tolerances=(ROUNDED_ONCE,)),
    Call("cutlass_scaled_mm", "tensor", broadcast(torch.int8, lambda rows: (), (48, 1)), tolerances=(ROUNDED_ONCE,)),
    Call(
        "cutlass_scaled_mm_vacc", "groups", broadcast(FP8, lambda rows: (rows, 3), (2, 4)), tolerances=(ROUNDED_ONCE,)
    ),
    Call("bmm_fp8", "mixed", batched, tolerances=(SHORT_ACCUMULATOR,)),
    Call("bmm_fp8", "out", batched_out, ("out",), (SHORT_ACCUMULATOR,)),
    Call("dsv3_fused_a_gemm", "plain", fused_a, tolerances=(ROUNDED_ONCE,)),
    Call("dsv3_fused_a_gemm", "out", fused_a_out, ("output",), (ROUNDED_ONCE,)),
    Call("linear", "bias", linear, tolerances=(ROUNDED_ONCE,)),
    Call("dsv3_router_gemm", "fp32", router, tolerances=(UNROUNDED,)),
]
