"""The operators that our plugin launches for each part of a layer, and the parts that it leaves to the engine."""

import itertools
from collections import Counter
from collections.abc import Iterable

from tilefit.engines import FAMILIES
from tilefit.engines.layers import takes_4bit
from tilefit.engines.unquantized_linear import most_tokens, takes_width
from tilefit.kernels.core.dtypes import DTYPES

from .engine_rules import Rules
from .expert_lowering import cuts_a_block, fused_step
from .formats import NONE, Format
from .layouts import parts_of
from .linear_lowering import linear_steps, require_whole_groups
from .lowering import widths_by_format
from .parts import SILU, Absorption, Experts, LatentCache, Linear, Part, Router, Unlisted
from .source import ModelConfig
from .steps import Lowered, Step, lower, step

NEVER_OURS = "attention kernels", "the output layer"
_UNQUANTIZED_INPUTS = "awq_gemm", "fp4_w4a16_gemm", "linear"


def plugin_steps(rules: Rules, config: ModelConfig) -> Counter[Step | str]:
    """The plugin's launches in one forward pass and at load time, and what stays with the engine."""
    if rules.model_type.startswith(rules.unchecked_types):
        raise ValueError(
            f"what the {rules.name} plugin launches for {rules.model_type} is not known. Record the model's traffic, "
            "or leave out --engine"
        )
    layers = parts_of(config, rules.split(), rules.name.lower())
    if isinstance(first := layers[0][0], Linear):  # No residual comes before it, and only a norm with one is fused.
        layers[0] = [first._replace(after_norm=False), *layers[0][1:]]
    launches = [_layer(parts, layer, rules) for layer, parts in enumerate(layers)]
    found = lower(layers, lambda part, layer: iter(launches[layer][part]))
    if not any(isinstance(each, Step) for each in found):
        if not rules.quantization.rules:
            raise ValueError(
                f"the model is not quantized, so the {rules.name} plugin launches nothing; see --quant, or add linear "
                "to TILEFIT_ENABLE"
            )
        left = ", ".join([*map(str, found), *NEVER_OURS])
        raise ValueError(f"the {rules.name} plugin launches nothing, and leaves to the engine: {left}")
    return found


def _layer(parts: list[Part], layer: int, rules: Rules) -> dict[Part, list[Step | str]]:
    launches = {part: list(_lowered(part, layer, rules)) for part in parts}
    for gate_up, down in itertools.pairwise(parts):
        is_plain_mlp = isinstance(down, Linear) and down.role == "down" and not down.bias
        if is_plain_mlp and (gated := _gated(launches[gate_up], launches[down][0])):
            launches[gate_up][-1], launches[down] = gated, launches[down][1:]
    return launches


def _gated(gate_up: list[Step | str], activation: Step | str) -> Step | None:
    """The launch that stands for a gate and up product and the one after it, if that is our SiLU."""
    product = gate_up[-1]
    if not (isinstance(product, Step) and isinstance(activation, Step)):
        return None
    first, second = dict(product.fields), dict(activation.fields)
    if (product.op, activation.op) == ("awq_gemm", "silu_and_mul") and not first["bias"]:
        return step("gated_awq_gemm", n=second["k"], k=first["k"], group=first["group"], dtype=first["dtype"])
    quant = {"fp8_blockwise_scaled_mm": "fp8-block", "cutlass_scaled_mm": first.get("dtype")}.get(product.op)
    quantizes_itself = all(isinstance(each, Step) for each in gate_up)
    if quantizes_itself and second.get("fused") and quant == second.get("quant", "fp8-block"):
        return step("gated_mm", n=second["k"], k=first["k"], quant=quant, dtype=first["out"])
    return None


def _lowered(part: Part, layer: int, rules: Rules) -> Lowered:
    match part:
        case Linear():
            (weights, n), *others = widths_by_format(part, layer, rules.quantization).items()
            if others:
                modules = ", ".join(module for module, _ in part.outputs)
                raise ValueError(f"layer {layer} has {modules} in different formats, but {rules.name} fuses them")
            launches = list(_linear(part, rules.width(n, weights), weights, rules))
            if any(isinstance(each, Step) and each.op in _UNQUANTIZED_INPUTS for each in launches):
                yield from _in_family("norms", rules.before_unquantized(part), rules)
            yield from launches
            if part.heads:
                yield from _in_family("heads", rules.before_attention(part.heads, layer), rules)
        case Experts():
            yield from _experts(part, rules.experts_format(rules.quantization.of(layer, part.module)), rules)
        case Router():
            yield from _router(part, layer, rules)
        case LatentCache() | Absorption():
            yield "latent attention's cache and weight absorption"
        case Unlisted():
            yield part.name


def _in_family(family: str, launches: Iterable[Step], rules: Rules) -> Lowered:
    if steps := list(launches):
        yield from steps if family in rules.families else [_not_enabled(family)]


def _router(part: Router, layer: int, rules: Rules) -> Lowered:
    yield from _in_family("norms", rules.before_unquantized(part), rules)
    if rules.quantizes_routers and rules.quantization.of(layer, "mlp.gate") != NONE:
        yield from _lowered(Linear(part.name, (("mlp.gate", part.experts),), part.hidden), layer, rules)
    elif rules.offers_router(part):
        yield from _unquantized("routers", part.experts, part.hidden, part.bias, rules)
    else:
        yield "routers"
    if rules.chooses_experts(part):
        choice = step("topk_softmax", experts=part.experts, topk=part.topk, dtype=rules.quantization.dtype)
        yield from _in_family("routing", [choice], rules)


def _linear(part: Linear, n: int, weights: Format, rules: Rules) -> Lowered:
    if weights == NONE and rules.offers_unquantized(part, n):
        yield from _unquantized(FAMILIES["linear"], n, part.k, part.bias, rules)
        return
    if weights == NONE or not weights.has_operators:
        yield f"{_described(weights)} linear layers"
        return
    require_whole_groups(part.k, weights, part.field)
    if weights.kind == "qserve" or not rules.offers_linear(part, weights):
        yield "the indexer's key projection" if part.role == "indexer_key" else f"{_described(weights)} linear layers"
    elif weights.kind in ("awq", "gptq"):
        yield from _packed(part, n, weights, rules)
    elif weights.is_fp4:
        yield from (
            linear_steps(part, n, weights, rules.quantization) if "fp4" in rules.families else [_not_enabled("fp4")]
        )
    else:
        yield from _eight_bit(part, n, weights, rules)


def _unquantized(name: str, n: int, k: int, bias: bool, rules: Rules) -> Lowered:
    if not takes_width(k):
        yield name
    elif "linear" not in rules.families:
        yield _not_enabled("linear", name)
    else:
        yield step("linear", n=n, k=k, out=rules.quantization.dtype, bias=bias)._replace(most_tokens=most_tokens(n))
        yield f"{name} above {most_tokens(n)} tokens"


def _eight_bit(part: Linear, n: int, weights: Format, rules: Rules) -> Lowered:
    if "quantization" not in rules.families:
        yield _not_enabled("quantization")
    else:
        is_down = part.role in ("down", "shared_down")
        which = "the down projection's" if is_down and weights.kind == "fp8-block" else weights.kind
        yield rules.quantizer(part, n, weights) or f"{which} activation quantization"

    dtype = rules.quantization.dtype
    if "products" not in rules.families:
        yield _not_enabled("products")
    elif weights.kind == "fp8-block":
        yield step("fp8_blockwise_scaled_mm", n=n, k=part.k, out=dtype)
    else:
        yield step("cutlass_scaled_mm", n=n, k=part.k, dtype=weights.kind, out=dtype, bias=part.bias)


def _packed(part: Linear, n: int, weights: Format, rules: Rules) -> Lowered:
    k, dtype, group = part.k, rules.quantization.dtype, weights.group or part.k
    plain = weights.bits == 4 and weights.symmetric and not weights.act_order
    if not (plain and takes_4bit(k, n, group, DTYPES[dtype])):
        yield f"{_described(weights)} linear layers"
    elif "packed" not in rules.families:
        yield _not_enabled("packed")
    else:
        if weights.kind in rules.shuffled_kinds:
            yield step("gptq_shuffle", k=k, n=n)._replace(at_load=True)
        yield step("awq_gemm", n=n, k=k, group=group, dtype=dtype, bias=part.bias)


def _experts(part: Experts, weights: Format, rules: Rules) -> Lowered:
    call = fused_step(part, weights, rules.quantization.dtype)
    is_fp8 = weights.kind in ("fp8", "fp8-block")
    family = "packed_experts" if weights.bits == 4 else "tensor_experts" if weights.per_tensor else "grouped"
    if is_fp8 and part.activation != SILU:
        yield f"MoE layers with {part.activation}"
    elif cuts_a_block(part, weights):
        yield f"MoE layers of {part.width} columns a rank, which cuts through a block (--ep keeps experts whole)"
    elif call is None or weights == NONE or (weights.static and not weights.per_tensor):
        yield f"{_described(weights)} MoE layers"
    elif not rules.offers_experts(part, weights):
        yield "MoE layers" if is_fp8 else f"{_described(weights)} MoE layers"
    elif family not in rules.families:
        yield _not_enabled(family)
    else:
        yield step(call.op, **dict(call.fields), mapped=part.local < part.total and rules.maps_experts)
        return
    if "quantization" in rules.families:
        yield from rules.inside_own_experts(part, weights)


def _not_enabled(family: str, name: str = "") -> str:
    return f"{name or FAMILIES[family]} (TILEFIT_ENABLE lacks {family})"


def _described(weights: Format) -> str:
    traits = {
        "static": weights.static,
        "per-tensor": weights.per_tensor,
        "act-order": weights.act_order,
        "asymmetric": not weights.symmetric,
        f"{weights.bits}-bit": weights.kind in ("awq", "gptq"),
        "unquantized" if weights == NONE else weights.kind: True,
    }
    return " ".join(trait for trait, present in traits.items() if present)
