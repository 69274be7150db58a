"""The operators that run each part of a layer in its format."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tilefit.kernels.core.registry import find
from tilefit.kernels.formats.fp8 import BLOCK
from tilefit.kernels.formats.gptq import group_size

from ..jobs import Job, crossed
from .checkpoints import Quantization
from .formats import NONE, Format
from .parts import SILU, Absorption, Experts, LatentCache, Linear, Part, Phase, Router, Unlisted

_FUSED_KINDS = ("none", "fp8", "fp8-block")

_logger = logging.getLogger(__name__)


class Step(NamedTuple):
    """A call whose problem is known but for the number of tokens."""

    op: str
    fields: tuple[tuple[str, Any], ...]
    routed: Experts | None = None
    """If set, its rows are those that this rank's experts receive, not the tokens."""
    per_expert: bool = False
    """Whether it runs once for each expert that has rows."""
    at_load: bool = False
    """Whether it runs only while the weights are loaded, and so has no batch size."""
    alternative: bool = False
    """Whether it is another way to run its layer, which engines do not take by default."""
    layer: str = ""
    phase: Phase | None = None
    """The only phase that runs it."""
    in_attention: bool = False

    def runs_in(self, phase: Phase) -> bool:
        return not self.alternative and self.phase in (None, phase)

    def jobs(self, tokens: int, count: int) -> list[Job]:
        rows = tokens
        if self.routed:
            rows = -(-tokens * self.routed.topk * self.routed.local // self.routed.total)
            if self.per_expert:
                busy = min(rows, self.routed.local)
                rows, count = -(-rows // busy), count * busy
        return crossed(find(self.op), ({} if self.at_load else {"m": rows}) | dict(self.fields), count)


Lowered = Iterator[Step | str]
"""Launches, and the names of what none of our operators runs."""


def step(op: str, **fields: Any) -> Step:
    return Step(op, tuple(fields.items()))


def lower(layers: list[list[Part]], lowered: Callable[[Part, int], Lowered]) -> Counter[Step | str]:
    """Counts what `lowered` gives for each part and its layer's number, and tells each step where it belongs."""
    found: Counter[Step | str] = Counter()
    for layer, parts in enumerate(layers):
        for part in parts:
            phase = part.phase if isinstance(part, Linear) else "decode" if isinstance(part, Absorption) else None
            in_attention = part.in_attention if isinstance(part, Linear) else isinstance(part, Absorption | LatentCache)
            for each in lowered(part, layer):
                if isinstance(each, Step):
                    each = each._replace(layer=part.name, phase=phase, in_attention=in_attention)
                found[each] += 1
    return found


def steps_of(layers: list[list[Part]], quantization: Quantization) -> Counter[Step | str]:
    """All that our operators could run in one forward pass."""
    if not quantization.rules:
        _logger.warning("the model is not quantized, so its products are listed in bf16; --quant chooses a format")
    else:
        _require_operators(set(_formats(layers, quantization)) - {NONE}, quantization.origin)
    steps = lower(layers, lambda part, layer: _lowered(part, layer, quantization))
    cut = {
        part
        for layer, parts in enumerate(layers)
        for part in parts
        if isinstance(part, Experts) and cuts_a_block(part, quantization.of(layer, part.module))
    }
    for part in cut:
        _logger.warning(
            f"{part.field} leaves a rank {part.width} columns of each expert, which cuts through a block of {BLOCK}. "
            "Engines may refuse that, and fused_experts is left out; --ep keeps experts whole"
        )
    return steps


def _require_operators(formats: set[Format], origin: str) -> None:
    if not formats:
        raise ValueError(f"{origin} leaves every module out; --quant replaces it")
    lacking = " and ".join(sorted(each.kind.upper() for each in formats if not each.has_operators))
    if not any(each.has_operators for each in formats):
        raise ValueError(f"{origin} gives only {lacking}, for which tilefit has no operators; --quant replaces it")
    if lacking:
        _logger.warning(f"the modules in {lacking} are left out, since tilefit has no operators for them")


def _formats(layers: list[list[Part]], quantization: Quantization) -> Iterator[Format]:
    for layer, parts in enumerate(layers):
        for part in parts:
            if isinstance(part, Linear):
                yield from widths_by_format(part, layer, quantization)
            elif isinstance(part, Experts):
                yield quantization.of(layer, part.module)


def _lowered(part: Part, layer: int, quantization: Quantization) -> Lowered:
    dtype = quantization.dtype
    match part:
        case Linear():
            for weights, width in widths_by_format(part, layer, quantization).items():
                if not weights.has_operators:
                    yield f"{weights.kind} linear layers"
                elif weights != NONE:
                    yield from _product(part, width, weights, quantization)
                elif part.always_ours or not quantization.rules:
                    yield step("dsv3_fused_a_gemm", n=width, k=part.k)
                else:
                    yield "unquantized linear layers"
        case Router():
            yield step("dsv3_router_gemm", n=part.experts, k=part.hidden, out="fp32" if part.fp32 else "bf16")
        case Experts():
            yield from _experts(part, quantization.of(layer, part.module), quantization)
        case LatentCache():
            cache = "fp8" if quantization.fp8_cache else "auto"
            yield step("concat_and_cache_mla", k=part.rank + part.rope, rope=part.rope, cache=cache, dtype=dtype)
        case Absorption() if quantization.of(layer, part.module).kind in ("fp8", "fp8-block"):
            yield step("bmm_fp8", batch=part.heads, n=part.rank, k=part.key, out=dtype)
            yield step("bmm_fp8", batch=part.heads, n=part.value, k=part.rank, out=dtype)
        case Absorption():
            yield "latent attention's weight absorption"
        case Unlisted():
            yield part.name


def widths_by_format(part: Linear, layer: int, quantization: Quantization) -> Counter[Format]:
    """Only modules of one format can share a product."""
    widths: Counter[Format] = Counter()
    for module, width in part.outputs:
        widths[quantization.of(layer if part.in_layer else None, module, fused=len(part.outputs) > 1)] += width
    return widths


def require_whole_groups(k: int, weights: Format, field: str | None) -> None:
    # An act-order shard carries all the model's groups, so it may end anywhere.
    if weights.group and k % weights.group and not weights.act_order:
        raise ValueError(
            f"{field or 'a layer'} leaves a rank {k} inputs, which is not a multiple of the {weights.group} that share "
            f"a scale in {weights.kind}; choose another --tp or --quant"
        )


def _product(part: Linear, n: int, weights: Format, quantization: Quantization) -> Iterator[Step]:
    k, bias, dtype = part.k, part.bias, quantization.dtype
    require_whole_groups(k, weights, part.field)
    if weights.kind in ("fp8", "int8") and weights.static:
        yield step("cutlass_scaled_mm", n=n, k=k, dtype=weights.kind, out=dtype, bias=bias)
    elif weights.kind == "fp8":
        yield step("sgl_per_token_quant_fp8", k=k, dtype=dtype)
        yield step("fp8_scaled_mm", n=n, k=k, out=dtype, bias=bias)
    elif weights.kind == "int8":
        yield _int8_rows(k, dtype)
        yield step("int8_scaled_mm", n=n, k=k, out=dtype, bias=bias)
    elif weights.kind == "fp8-block":
        yield _fp8_groups(k, dtype)
        yield step("fp8_blockwise_scaled_mm", n=n, k=k, out=dtype)
    elif weights.kind == "awq":
        yield step("awq_gemm", n=n, k=k, group=weights.group or k, dtype=dtype)
    elif weights.kind == "gptq":
        yield _gptq(part, n, weights, "bf16" if quantization.stated_dtype == "bf16" else "fp16")
    else:
        yield _int8_rows(k, "fp16")
        yield step(f"qserve_w4a8_per_{'group' if weights.group else 'chn'}_gemm", n=n, k=k)


def _gptq(part: Linear, n: int, weights: Format, dtype: str) -> Step:
    k, group = part.k, weights.group or part.k
    # An act-order shard has rows of all the layer's groups, so they cannot be sorted into whole ones.
    shuffled = not weights.act_order or (part.ranks == 1 and k % group == 0)
    if not shuffled:
        group = group_size("scales", math.ceil(k * part.ranks / group), k, equal=False)
    layout = {"bits": weights.bits, "group": group, "shuffled": shuffled, "act_order": weights.act_order}
    return step("gptq_gemm", n=n, k=k, dtype=dtype, **layout)


def _fp8_groups(k: int, dtype: str, **options: Any) -> Step:
    """With column-major scales, which the blockwise products read fastest."""
    return step("sgl_per_token_group_quant_8bit", k=k, group=BLOCK, dtype=dtype, scales="column", **options)


def _int8_rows(k: int, dtype: str) -> Step:
    """A scale for each token is one group as wide as the row."""
    return step("sgl_per_token_group_quant_8bit", k=k, group=k, quant="int8", dtype=dtype, version=1)


def _experts(part: Experts, weights: Format, quantization: Quantization) -> Lowered:
    """One fused call where there is one, with the grouped products as its alternative."""
    is_silu, dtype = part.activation == SILU, quantization.dtype
    if not weights.has_operators:
        yield f"{weights.kind} MoE layers"
        return
    if weights.kind == "fp8" and not is_silu:
        yield f"fp8 MoE layers with {part.activation}"
        return
    is_fused = is_silu and weights.kind in _FUSED_KINDS and not cuts_a_block(part, weights)
    if is_fused:
        routing = {"experts": part.local, "topk": part.topk, "ep": part.total // part.local}
        yield step("fused_experts", n=part.width, k=part.hidden, **routing, quant=weights.kind, dtype=dtype)
    else:
        yield "moving tokens to their experts and back"
    if not is_silu:
        yield f"the experts' {part.activation}"
    yield from (each._replace(alternative=is_fused) for each in _expert_products(part, weights, quantization))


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
        yield _fp8_groups(part.hidden, dtype)
        yield routed("grouped_fp8_blockwise_mm", **up, **product)
        if not cuts_a_block(part, weights):
            second = _fp8_groups(part.width, dtype, fused=True, **slabs) if is_silu else _fp8_groups(part.width, dtype)
            yield second._replace(routed=part)
        yield routed("grouped_fp8_blockwise_mm", **down, **product)
    elif weights.kind == "int8":
        yield _int8_rows(part.hidden, dtype)
        yield routed("npu_grouped_matmul", **up, experts=part.local, dtype="int8")
        second = step("swiglu_quant", k=part.width, dtype=dtype) if is_silu else _int8_rows(part.width, dtype)
        yield second._replace(routed=part)
        yield routed("npu_grouped_matmul", **down, experts=part.local, dtype="int8")
    elif weights.kind not in _FUSED_KINDS:  # No grouped product takes packed weights.
        linears = Linear("", (), part.hidden), Linear("", (), part.width, field=part.field, ranks=part.ranks)
        for linear, sizes in zip(linears, (up, down), strict=True):
            steps = _product(linear, sizes["n"], weights, quantization)
            yield from (each._replace(routed=part, per_expert=True) for each in steps)


def cuts_a_block(part: Experts, weights: Format) -> bool:
    return weights.kind == "fp8-block" and part.width % BLOCK != 0
