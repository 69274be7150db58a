"""The operators that run a quantized linear layer."""

import math
from collections.abc import Iterator
from typing import Any

from tilefit.engines.layers import round_up_to_fp4_step
from tilefit.kernels.formats.fp8 import BLOCK
from tilefit.kernels.formats.gptq import group_size

from .checkpoints import Quantization
from .formats import Format
from .parts import Linear
from .steps import Step, step


def require_whole_groups(k: int, weights: Format, field: str | None) -> None:
    # An act-order shard carries all the model's groups, so it may end anywhere.
    if weights.group and k % weights.group and not weights.act_order:
        raise ValueError(
            f"{field or 'a layer'} leaves a rank {k} inputs, which is not a multiple of the {weights.group} that share "
            f"a scale in {weights.kind}; choose another --tp or --quant"
        )


def padded_for(weights: Format, k: int) -> int:
    """FP4 products take inputs in multiples of 32, and engines pad a rank's share with zeros to suit theirs."""
    return round_up_to_fp4_step(k) if weights.is_fp4 else k


def linear_steps(part: Linear, n: int, weights: Format, quantization: Quantization) -> Iterator[Step]:
    k, bias, dtype = part.k, part.bias, quantization.dtype
    require_whole_groups(k, weights, part.field)
    if weights.kind in ("fp8", "int8") and weights.static:
        yield step("cutlass_scaled_mm", n=n, k=k, dtype=weights.kind, out=dtype, bias=bias)
    elif weights.kind == "fp8":
        yield step("sgl_per_token_quant_fp8", k=k, dtype=dtype)
        yield step("fp8_scaled_mm", n=n, k=k, out=dtype, bias=bias)
    elif weights.kind == "int8":
        yield int8_rows(k, dtype)
        yield step("int8_scaled_mm", n=n, k=k, out=dtype, bias=bias)
    elif weights.kind == "fp8-block":
        yield fp8_groups(k, dtype)
        yield step("fp8_blockwise_scaled_mm", n=n, k=k, out=dtype)
    elif weights.is_fp4:
        yield step("fp4_w4a16_gemm", n=n, k=padded_for(weights, k), quant=weights.kind, dtype=dtype, bias=bias)
    elif weights.kind == "awq":
        yield step("awq_gemm", n=n, k=k, group=weights.group or k, dtype=dtype, bias=bias)
    elif weights.kind == "gptq":
        yield _gptq(part, n, weights, "bf16" if quantization.stated_dtype == "bf16" else "fp16")
    else:
        yield int8_rows(k, "fp16")
        yield step(f"qserve_w4a8_per_{'group' if weights.group else 'chn'}_gemm", n=n, k=k)


def _gptq(part: Linear, n: int, weights: Format, dtype: str) -> Step:
    k, group = part.k, weights.group or part.k
    # An act-order shard has rows of all the layer's groups, so they cannot be sorted into whole ones.
    shuffled = not weights.act_order or (part.ranks == 1 and k % group == 0)
    if not shuffled:
        group = group_size("scales", math.ceil(k * part.ranks / group), k, equal=False)
    layout = {"bits": weights.bits, "group": group, "shuffled": shuffled, "act_order": weights.act_order}
    return step("gptq_gemm", n=n, k=k, dtype=dtype, **layout)


def fp8_groups(k: int, dtype: str, **options: Any) -> Step:
    """With column-major scales, which the blockwise products read fastest."""
    return step("sgl_per_token_group_quant_8bit", k=k, group=BLOCK, dtype=dtype, scales="column", **options)


def int8_rows(k: int, dtype: str) -> Step:
    """A scale for each token is one group as wide as the row."""
    return step("sgl_per_token_group_quant_8bit", k=k, group=k, quant="int8", dtype=dtype, version=1)
