"""The operators that run each part of a layer in its format."""

import logging
from collections import Counter
from collections.abc import Iterator

from tilefit.kernels.formats.fp8 import BLOCK

from .checkpoints import Quantization
from .expert_lowering import cuts_a_block, expert_steps
from .formats import NONE, Format
from .linear_lowering import linear_steps
from .parts import Absorption, Experts, LatentCache, Linear, Part, Router, Unlisted
from .steps import Lowered, Step, lower, step

_logger = logging.getLogger(__name__)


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
                    yield from linear_steps(part, width, weights, quantization)
                elif part.always_ours or not quantization.rules:
                    yield step("dsv3_fused_a_gemm", n=width, k=part.k)
                else:
                    yield "unquantized linear layers"
        case Router():
            yield step("dsv3_router_gemm", n=part.experts, k=part.hidden, out="fp32" if part.fp32 else "bf16")
        case Experts():
            yield from expert_steps(part, quantization.of(layer, part.module), quantization)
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
