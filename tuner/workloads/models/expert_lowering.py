"""The operators that run a layer's routed experts."""

from collections.abc import Iterator
from typing import Any

from tilefit.engines.packed_experts import takes_experts
from tilefit.kernels.formats.fp8 import BLOCK

from .checkpoints import Quantization
from .formats import NONE, NVFP4, Format
from .linear_lowering import fp8_groups, int8_rows, linear_steps, padded_for, require_whole_groups
from .parts import SILU, Experts, Linear
from .steps import Lowered, Step, step

_FUSED_KINDS = ("none", "fp8", "fp8-block")


def expert_steps(part: Experts, weights: Format, quantization: Quantization) -> Lowered:
    """One fused call where there is one, with the grouped products as its alternative."""
    is_silu = part.activation == SILU
    if not weights.has_operators:
        yield f"{weights.kind} MoE layers"
        return
    if weights.kind == "fp8" and not is_silu:
        yield f"fp8 MoE layers with {part.activation}"
        return
    if weights == NVFP4:  # Engines deal MXFP4's experts out in whole groups, however many ranks there are.
        require_whole_groups(part.width, weights, part.field)
    if fused := fused_step(part, weights, quantization.dtype):
        yield fused
    else:
        yield "moving tokens to their experts and back"
        if not is_silu:
            yield f"the experts' {part.activation}"
    if not (fused and weights.is_fp4):
        yield from (each._replace(alternative=bool(fused)) for each in _expert_products(part, weights, quantization))


def _layer_fields(part: Experts, weights: Format, dtype: str) -> dict[str, Any]:
    """What the problems of `fused_experts` have in every format."""
    n, k = padded_for(weights, part.width), padded_for(weights, part.hidden)
    return {"n": n, "k": k, "experts": part.local, "topk": part.topk, "ep": part.total // part.local, "dtype": dtype}


def fused_step(part: Experts, weights: Format, dtype: str) -> Step | None:
    """The call of `fused_experts`, if that takes these experts."""
    layer = _layer_fields(part, weights, dtype)
    if weights.kind in _FUSED_KINDS:
        fits = part.activation == SILU and not cuts_a_block(part, weights)
        return step("fused_experts", **layer, quant=weights.kind) if fits else None
    if (activation := part.activation.in_4bit) is None:
        return None
    layer |= {"activation": activation, "bias": part.bias}
    if weights.is_fp4:
        return step("fused_experts_4bit", **layer, quant=weights.kind)
    is_int4 = weights.kind in ("awq", "gptq") and weights.bits == 4 and not weights.act_order
    if is_int4 and takes_experts(weights.group, part.width, part.hidden):
        return step("fused_experts_4bit", **layer, quant="int4", group=weights.group, zeros=weights.zeros)
    return None


def _expert_products(part: Experts, weights: Format, quantization: Quantization) -> Iterator[Step]:
    ep, dtype = part.total // part.local, quantization.dtype

    def routed(op: str, **fields: Any) -> Step:
        return step(op, **fields)._replace(routed=part)

    is_silu = part.activation == SILU
    up, down = {"n": (1 + part.gated) * part.width, "k": part.hidden}, {"n": part.hidden, "k": part.width}
    if weights == NONE:
        yield from (routed("grouped_mm", **sizes, experts=part.local, dtype=dtype) for sizes in (up, down))
    elif weights.kind == "fp8-block":
        # Expert parallelism delivers each expert's rows in a slab of their own.
        slabs = {"masked": True, "experts": part.local} if ep > 1 else {}
        product = {"experts": part.local, "masked": ep > 1, "out_dtype": dtype}
        yield fp8_groups(part.hidden, dtype)
        yield routed("grouped_fp8_blockwise_mm", **up, **product)
        if not cuts_a_block(part, weights):
            second = fp8_groups(part.width, dtype, fused=True, **slabs) if is_silu else fp8_groups(part.width, dtype)
            yield second._replace(routed=part)
        yield routed("grouped_fp8_blockwise_mm", **down, **product)
    elif weights.kind == "int8":
        yield int8_rows(part.hidden, dtype)
        yield routed("npu_grouped_matmul", **up, experts=part.local, dtype="int8")
        second = step("swiglu_quant", k=part.width, dtype=dtype) if is_silu else int8_rows(part.width, dtype)
        yield second._replace(routed=part)
        yield routed("npu_grouped_matmul", **down, experts=part.local, dtype="int8")
    elif weights.kind not in _FUSED_KINDS:  # No grouped product takes packed weights.
        linears = Linear("", (), part.hidden), Linear("", (), part.width, field=part.field, ranks=part.ranks)
        for linear, sizes in zip(linears, (up, down), strict=True):
            steps = linear_steps(linear, sizes["n"], weights, quantization)
            yield from (each._replace(routed=part, per_expert=True) for each in steps)


def cuts_a_block(part: Experts, weights: Format) -> bool:
    return weights.kind == "fp8-block" and part.width % BLOCK != 0
