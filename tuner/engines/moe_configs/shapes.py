"""The MoE layers that one rank of a model holds. Only their sizes matter, so any model's config will do."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ...parsing.values import located
from ...workloads.models.checkpoints import Quantization, quantization_of
from ...workloads.models.engine_rules import rules_of
from ...workloads.models.families import EXPERT_COUNT_KEYS, SHARED_COUNT_KEYS, TOPK_KEYS, known_type_of
from ...workloads.models.formats import Format
from ...workloads.models.layouts import parts_of
from ...workloads.models.layouts.decoder import MAX_LAYERS
from ...workloads.models.parts import Experts, Part, Split, Ways
from ...workloads.models.section import Section
from ...workloads.models.source import ModelConfig, load_config
from .layer import Problem

_WHOLE = Ways(1, "")
_LEAST_BLOCK = 32
_COUNT_KEYS = (*EXPERT_COUNT_KEYS, "moe_num_experts")
_TOPK_KEYS = (*TOPK_KEYS, "moe_topk", "moe_top_k", "moe_k")
_WIDTH_KEYS = (
    *("moe_intermediate_size", "expert_intermediate_size", "expert_ffn_hidden_size"),
    *("intermediate_size", "ffn_hidden_size"),
)
_HIDDEN_KEYS = ("moe_latent_size", "hidden_size", "d_model")
_NESTED_KEYS = ("thinker_config", "text_config", "ffn_config")
# What checkpoints call an expert's first matrix, which their lists of unquantized modules go by.
_MODULES = ("mlp.experts.0.gate_proj", "block_sparse_moe.experts.0.w1", "feed_forward.experts.0.gate_proj")
_UNGATED_MODULE = "mixer.experts.0.up_proj"


def layers_of(engine: str, model: str | Path, tp: int, ep: int, quant: str | None) -> list[Problem]:
    """Each distinct layer with one token, the most frequent first."""
    split = Split.of(tp, ep, 1)._replace(dense=_WHOLE, attention=_WHOLE, shared=_WHOLE)
    if engine == "vllm" and ep not in (1, tp):
        raise ValueError(f"vLLM deals experts out to all GPUs or to none, so --ep must be 1 or {tp}")
    with located(model):
        config = load_config(model, with_format=quant is None)
        quantization = quantization_of(config, quant, engine)
        read = _by_layout if known_type_of(config) else _by_fields
        layers = Counter(read(engine, config, quantization, split))
        if not layers:
            raise ValueError(f"it has no routed experts ({', '.join(_COUNT_KEYS)}), and the files are for MoE layers")
        return list(dict.fromkeys(_in_format(engine, *layer, quantization) for layer, _ in layers.most_common()))


def _by_layout(
    engine: str, config: ModelConfig, quantization: Quantization, split: Split
) -> Iterator[tuple[Problem, Format]]:
    # SGLang runs some models' shared experts among the routed ones, and counts them in the file's name.
    fuses = engine == "sglang" and rules_of(engine)(config, quantization, split, ()).split().shared is None
    fused = parts_of(config, split._replace(shared=None) if fuses else split)
    for layer, (parts, fused_parts) in enumerate(zip(parts_of(config, split), fused, strict=True)):
        for routed, whole in zip(_experts(parts), _experts(fused_parts), strict=True):
            sizes = routed.width, routed.hidden, routed.local, routed.topk
            problem = Problem(1, *sizes, ep=split.experts.ranks, shared=whole.local - routed.local, gated=routed.gated)
            yield problem, quantization.of(layer, routed.module)


def _experts(parts: list[Part]) -> list[Experts]:
    return [part for part in parts if isinstance(part, Experts)]


def _by_fields(
    engine: str, config: ModelConfig, quantization: Quantization, split: Split
) -> Iterator[tuple[Problem, Format]]:
    """Where the config leaves open what the engine will ask for, every answer is tuned."""
    text = config.text
    for key in _NESTED_KEYS:
        if text.has(key):
            text = text.changed(text.section(key).fields)
    if not any(map(text.get, _COUNT_KEYS)):
        return
    if quantization.method == "modelopt_mixed":
        raise ValueError("its layout is unknown, so its experts cannot be found in quantized_layers; see --quant")
    gated = text.get("mlp_hidden_act") != "relu2"
    layers = range(text.size("first_k_dense_replace", 0, least=0), text.size("num_hidden_layers", 1, most=MAX_LAYERS))
    modules = _MODULES if gated else (_UNGATED_MODULE,)
    formats = [quantization.of(layer, module) for layer in layers or [0] for module in modules]
    ep = split.experts.ranks
    may_fuse = engine == "sglang" and gated and ep == 1
    for fields, (count, topk, width, hidden) in _sizes(text):
        if fields.size(topk) > fields.size(count):
            raise fields.unsupported(topk, f"at most {count} ({fields.size(count)})")
        sizes = split.each_expert.of(fields, width), fields.size(hidden), split.experts.of(fields, count)
        for shared in (0, _shared_experts(fields, width) if may_fuse else 0):
            problem = Problem(1, *sizes, fields.size(topk), ep=ep, shared=shared, gated=gated)
            yield from ((problem, each) for each in formats)


def _shared_experts(text: Section, width_key: str) -> int:
    """How many there are of the routed ones' size."""
    if key := next(filter(text.get, SHARED_COUNT_KEYS), None):
        return text.size(key)
    return int(text.get("shared_expert_intermediate_size") == text.get(width_key))


def _sizes(text: Section) -> Iterator[tuple[Section, list[str]]]:
    """The keys of the four sizes. Each may hold a list, with a value for each layer or for each kind of input."""
    keys = []
    for spellings in (_COUNT_KEYS, _TOPK_KEYS, _WIDTH_KEYS, _HIDDEN_KEYS):
        if (key := next(filter(text.get, spellings), None)) is None:
            raise ValueError(f"it has experts, but none of the fields {', '.join(map(text.named, spellings))}")
        keys.append(key)
    lists = {key: text.get(key) for key in keys if isinstance(text.get(key), list)}
    if len({len(values) for values in lists.values()}) > 1:
        raise ValueError(f"{' and '.join(map(text.named, lists))} are lists of different lengths")
    for values in zip(*lists.values(), strict=True) if lists else [()]:
        yield text.changed(dict(zip(lists, values, strict=True))), keys


def _in_format(engine: str, problem: Problem, weights: Format, quantization: Quantization) -> Problem:
    quant = _kernel_format(weights)
    if (engine, quantization.method) == ("vllm", "modelopt") and weights.kind != "none":
        quant = "fp8-tensor"  # Whatever the linear layers have.
    problem = problem._replace(quant=quant, dtype=quantization.dtype)
    if quant != "fp8-block" and not problem.is_weight_only:
        return problem
    # Where the ranks cut through a block, the engines repeat its scale over smaller ones. SGLang does not for fp8.
    block = math.gcd(weights.group, problem.n, problem.k)
    if block < (weights.group if (engine, quant) == ("sglang", "fp8-block") else _LEAST_BLOCK):
        raise ValueError(
            f"a rank's experts are {problem.n} × {problem.k}, which cuts through the {weights.group} weights that "
            "share a scale; --ep keeps experts whole"
        )
    return problem._replace(block=block)


def _kernel_format(weights: Format) -> str:
    """Raises ValueError for a format that the engines run on other kernels."""
    if weights.kind == "fp8":
        return "fp8-tensor" if weights.per_tensor else "fp8"
    if weights.kind in ("none", "fp8-block") or (weights.kind == "int8" and not weights.per_tensor):
        return weights.kind
    if weights.is_fp4 or not weights.has_operators:
        described = weights.kind.upper()
    elif weights.kind == "qserve":
        described = "QServe's format"
    elif weights.kind == "int8":
        described = "int8 with one scale a tensor"
    elif weights.act_order or not weights.group:
        described = f"{weights.kind} {'with act-order' if weights.act_order else 'without groups'}"
    elif weights.bits == 4:
        return "w4a16-zeros" if weights.zeros else "w4a16"
    elif weights.bits == 8:
        return "w8a16"
    else:
        described = f"{weights.bits}-bit {weights.kind}"
    raise ValueError(f"its experts are in {described}, for which the Triton MoE kernel cannot be tuned")
