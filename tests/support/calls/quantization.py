from functools import partial

import torch

from calls import Call
from tilefit.kernels.core.dtypes import FP8
from tilefit.kernels.core.tolerance import Close, Codes, bits, exact
from tilefit.kernels.formats.scaling import LIMITS
from tilefit.kernels.quantization.group_spec import empty_scales, gates_and_ups


def marked(tensor):
    bits(tensor).fill_(0x33)
    return tensor


def group_quant(draw, rows, quant=FP8, layout="row", group=128, experts=0, **options):
    k, leading = 384, (experts, rows) if experts else (rows,)
    # PyTorch compiles padded and unpadded outputs apart, so column-major scales are padded at every batch size.
    scales = empty_scales(draw, layout, experts or 1, rows + 1, k // group)[:, :rows]
    return dict(
        input=gates_and_ups(draw, (*leading, 2 * k if options.get("fuse_silu_and_mul") else k), torch.bfloat16),
        output_q=marked(draw.empty((*leading, k), quant)),
        output_s=marked(scales if experts else scales[0]),
        group_size=group,
        eps=1e-10,
        fp8_min=LIMITS[quant][0],
        fp8_max=LIMITS[quant][1],
        masked_m=draw.integers((experts,), torch.int32, 0, rows + 1) if experts else None,
        **options,
    )


def per_token(draw, rows):
    return {
        "input": draw.normal((rows, 256), torch.float16),
        "output_q": marked(draw.empty((rows, 256), FP8)),
        "output_s": marked(draw.empty((rows, 1), torch.float32)),
    }


def summands(draw, rows):
    return {
        "input": draw.normal((rows, 256), torch.bfloat16),
        "residual": draw.normal((rows, 256), torch.bfloat16),
        "weight": draw.uniform((256,), torch.bfloat16, 0.5, 1.5),
        "eps": 1e-5,
    }


def normed(draw, rows):
    return summands(draw, rows) | {
        "output_q": marked(draw.empty((rows, 256), FP8)),
        "output_s": marked(draw.empty((rows, 2), torch.float32)),
    }


def scatter(draw, rows):
    experts, topk, m_max = 3, 2, 32
    return {
        "x": draw.normal((rows, 256), torch.bfloat16),
        "gateup_input": marked(draw.empty((experts, m_max, 256), FP8)),
        "gateup_input_scale": marked(draw.empty((experts, 2, m_max), torch.int32)),
        "src2dst": draw.permutation(experts * m_max, torch.int32)[: rows * topk] - 1,
        "topk_ids": draw.integers((rows, topk), torch.int32, -1, experts),
        "topk": topk,
        "m_max": m_max,
        "group_size": 32,
    }


def swiglu(draw, rows, group_list_type, need_quant):
    # The suites compare whole results, so every row is live.
    counts = draw.integers((3,), torch.int64, 0, 3) + torch.tensor([0, rows, 0], device=draw.device)
    return {
        "x": draw.normal((rows, 512), torch.bfloat16),
        "group_list": counts if group_list_type else counts.cumsum(0).int(),
        "group_list_type": group_list_type,
        "need_quant": need_quant,
    }


GROUP_OPTIONS = {
    "fp8": {},
    "int8-v1": {"quant": torch.int8, "layout": "column", "group": 96},
    "fused-masked": {"layout": "packed", "group": 64, "experts": 3, "scale_ue8m0": True, "fuse_silu_and_mul": True},
}

CALLS = [
    *(
        Call(
            "sgl_per_token_group_quant_8bit",
            label,
            partial(group_quant, **options),
            ("output_q", "output_s"),
            (exact, exact),
        )
        for label, options in GROUP_OPTIONS.items()
    ),
    Call("add_rms_norm", "bf16", summands, tolerances=(Close(2e-3, 8e-3), exact)),
    Call(
        "add_rms_norm_quant",
        "groups",
        normed,
        ("residual", "output_q", "output_s"),
        (exact, Codes(0.005), Close(1e-5, 1e-5)),
    ),
    Call("sgl_per_token_quant_fp8", "fp16", per_token, ("output_q", "output_s"), (exact, exact)),
    Call(
        "per_token_quant_fp8_ue8m0",
        "bf16",
        lambda draw, rows: {"x": draw.normal((rows, 256), torch.bfloat16), "group_size": 32},
        tolerances=(exact, exact),
    ),
    Call("per_token_quant_fp8_ue8m0_scatter", "top2", scatter, ("gateup_input", "gateup_input_scale"), (exact, exact)),
    Call(
        "swiglu_quant",
        "counts",
        partial(swiglu, group_list_type=1, need_quant=True),
        tolerances=(Codes(0.005), Close(1e-5, 1e-5)),
    ),
    Call(
        "swiglu_quant",
        "totals-unquantized",
        partial(swiglu, group_list_type=0, need_quant=False),
        tolerances=(Close(2**-9, 2**-7),),
    ),
]
