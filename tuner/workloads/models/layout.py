"""Lays a model's layers out as SGLang and vLLM do."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal

from .families import EXPERT_COUNT_KEYS, Family, family_of
from .parts import Absorption, Experts, LatentCache, Linear, Part, Router, Split, Ways
from .section import Section
from .source import ModelConfig

MAX_LAYERS = 1024
_SOFTMAX_ATTENTION = ("full", "sliding", "chunked", "indexed", "deepseek_sparse")


def parts_of(config: ModelConfig, split: Split, engine: str | None = None) -> list[list[Part]]:
    """Each decoder layer's parts, in the order that they run."""
    family, text = family_of(config, engine)
    if split.experts.ranks > 1 and family.expert_width is None:
        raise ValueError(f"{split.experts.options} needs routed experts (num_experts), and this model has none")
    layers = text.size("num_hidden_layers", most=MAX_LAYERS)
    kinds = zip(_attention_kinds(text, family, layers), _sparse_layers(text, family, layers), strict=True)
    layouts: dict[tuple[str, bool], list[Part]] = {}
    parts = []
    for attention, sparse in kinds:
        if (attention, sparse) not in layouts:
            layouts[attention, sparse] = [
                *_ATTENTION[attention](text, family, split.attention),
                *(_mixture(text, family, split) if sparse else _dense_mlp(text, family, split.dense)),
            ]
        parts.append(layouts[attention, sparse])
    return parts


def _per_layer(text: Section, key: str, layers: int, known: list[str]) -> list[str]:
    """A list with an entry for each layer, which may go on to the speculative layers."""
    values = text.items(key, str)
    if values and (len(values) < layers or not set(values) <= set(known)):
        raise text.unsupported(key, f"one of {', '.join(known)} for each of the {layers} layers")
    return values[:layers]


def _attention_kinds(text: Section, family: Family, layers: int) -> list[str]:
    if family.attention != "hybrid":
        _per_layer(text, "layer_types", layers, [f"{kind}_attention" for kind in _SOFTMAX_ATTENTION])
        if family.attention == "latent" and text.has("index_n_heads"):
            return ["indexed" if indexed else "latent" for indexed in _indexed_layers(text, layers)]
        return [family.attention] * layers
    if listed := _per_layer(text, "layer_types", layers, ["full_attention", "linear_attention"]):
        return ["grouped" if kind == "full_attention" else "linear" for kind in listed]
    interval = text.size("full_attention_interval")
    return ["linear" if (layer + 1) % interval else "grouped" for layer in range(layers)]


def _indexed_layers(text: Section, layers: int) -> list[bool]:
    """Whether each layer runs an indexer of its own. The others reuse an earlier layer's choice of tokens."""
    if listed := _per_layer(text, "indexer_types", layers, ["full", "shared"]):
        return [kind == "full" for kind in listed]
    if pattern := text.get("index_topk_pattern"):
        marks = pattern if isinstance(pattern, str) else text.items("index_topk_pattern", str)
        return [layer >= len(marks) or marks[layer] not in ("S", "shared") for layer in range(layers)]
    frequency, offset = text.size("index_topk_freq", 1), text.size("index_skip_topk_offset", 2)
    return [max(layer - offset + 1, 0) % frequency == 0 for layer in range(layers)]


def _sparse_layers(text: Section, family: Family, layers: int) -> list[bool]:
    """Whether each layer has experts. A family's config uses one of these spellings."""
    if family.expert_width is None:
        return [False] * layers
    if listed := _per_layer(text, "mlp_layer_types", layers, ["dense", "sparse"]):
        return [kind == "sparse" for kind in listed]
    if text.has("moe_layers"):
        sparse = set(text.items("moe_layers", int))
        return [layer in sparse for layer in range(layers)]
    first = text.size("first_k_dense_replace", None if text.has("n_routed_experts") else 0, least=0)
    frequency = text.size("moe_layer_freq", 1)
    step = text.size("decoder_sparse_step", 1) * text.size("interleave_moe_layer_step", 1)
    dense = set(text.items("mlp_only_layers", int))
    return [
        layer >= first and layer % frequency == 0 and (layer + 1) % step == 0 and layer not in dense
        for layer in range(layers)
    ]


def _unfused(module: str, n: int, k: int, **traits: Any) -> Linear:
    return Linear(module.partition(".")[2], ((module, n),), k, **traits)


def _output(text: Section, family: Family, k: int, ways: Ways) -> Linear:
    hidden, field = text.size("hidden_size"), text.named("num_attention_heads")
    return _unfused("self_attn.o_proj", hidden, k, bias=family.biases.output, field=field, ranks=ways.ranks)


def _grouped_attention(text: Section, family: Family, ways: Ways) -> Iterator[Part]:
    hidden, all_heads = text.size("hidden_size"), text.size("num_attention_heads")
    if not text.has("head_dim") and hidden % all_heads:
        raise text.unsupported("hidden_size", f"a multiple of num_attention_heads ({all_heads}) without head_dim")
    head = text.size("head_dim", hidden // all_heads)
    kv_heads = text.size("num_key_value_heads", all_heads if "num_key_value_heads" in text.fields else None)
    if all_heads % kv_heads:
        raise text.unsupported("num_key_value_heads", f"a divisor of num_attention_heads ({all_heads})")

    query = head * ways.of(text, "num_attention_heads")
    # With fewer KV heads than ranks, each rank holds a copy of one.
    key = head if ways.ranks % kv_heads == 0 else head * ways.share(kv_heads, text.named("num_key_value_heads"))
    gated = family.attention == "hybrid" and text.flag("attn_output_gate", True)
    widths = (2 * query if gated else query, key, key)
    outputs = tuple((f"self_attn.{name}", width) for name, width in zip(family.qkv, widths, strict=True))
    yield Linear("qkv_proj", outputs, hidden, bias=family.biases.qkv)
    yield _output(text, family, query, ways)


def _latent_attention(text: Section, family: Family, ways: Ways, indexed: bool = False) -> Iterator[Part]:
    hidden, heads, rank = text.size("hidden_size"), ways.of(text, "num_attention_heads"), text.size("kv_lora_rank")
    key, rope, value = text.size("qk_nope_head_dim"), text.size("qk_rope_head_dim"), text.size("v_head_dim")
    query = heads * (key + rope)
    compressed = "self_attn.kv_a_proj_with_mqa", rank + rope
    if "q_lora_rank" not in text.fields:
        raise ValueError(f"{text.named('q_lora_rank')} is missing; it is null if queries are not compressed")
    if query_rank := text.size("q_lora_rank", 0, least=0):
        outputs = ("self_attn.q_a_proj", query_rank), compressed
        yield Linear("fused_qkv_a_proj", outputs, hidden, bias=family.biases.qkv, always_ours=True)
        yield _unfused("self_attn.q_b_proj", query, query_rank)
    else:
        yield _unfused("self_attn.q_proj", query, hidden)
        yield _unfused(*compressed, hidden, bias=family.biases.qkv)
    if indexed:  # Sparse attention's indexer, which every rank holds whole.
        index_head = text.size("index_head_dim")
        yield _unfused("self_attn.indexer.wq_b", text.size("index_n_heads") * index_head, text.size("q_lora_rank"))
        yield _unfused("self_attn.indexer.wk", index_head, hidden, role="indexer_key")
    yield LatentCache(rank, rope)
    yield _unfused("self_attn.kv_b_proj", heads * (key + value), rank, phase="prefill")
    yield Absorption("self_attn.kv_b_proj", heads, rank, key, value)
    yield _output(text, family, heads * value, ways)


def _linear_attention(text: Section, family: Family, ways: Ways) -> Iterator[Part]:
    """Qwen's gated delta net. Its two gates, one column a head, are too narrow to be quantized in blocks."""
    hidden = text.size("hidden_size")
    key = ways.of(text, "linear_num_key_heads") * text.size("linear_key_head_dim")
    value = ways.of(text, "linear_num_value_heads") * text.size("linear_value_head_dim")
    if text.get("model_type") == "qwen3_next":
        yield _unfused("linear_attn.in_proj_qkvz", 2 * key + 2 * value, hidden)
    else:
        outputs = ("linear_attn.in_proj_qkv", 2 * key + value), ("linear_attn.in_proj_z", value)
        yield Linear("in_proj_qkvz", outputs, hidden)
    field = text.named("linear_num_value_heads")
    yield _unfused("linear_attn.out_proj", hidden, value, field=field, ranks=ways.ranks)


_ATTENTION: dict[str, Callable[[Section, Family, Ways], Iterator[Part]]] = {
    "grouped": _grouped_attention,
    "latent": _latent_attention,
    "indexed": partial(_latent_attention, indexed=True),
    "linear": _linear_attention,
}


def _mlp(text: Section, family: Family, module: str, whole: int, field: str, ways: Ways) -> Iterator[Part]:
    hidden, width = text.size("hidden_size"), ways.share(whole, field)
    gate, up, down = (f"{module}.{name}" for name in family.gate_up_down)
    role: Literal["down", "shared_down"] = "down" if module == family.mlp else "shared_down"
    prefix = "" if role == "down" else "shared_"
    linear = partial(Linear, bias=family.biases.mlp, in_attention=False)
    yield linear(f"{prefix}gate_up_proj", ((gate, width), (up, width)), hidden)
    yield linear(f"{prefix}down_proj", ((down, hidden),), width, field=field, ranks=ways.ranks, role=role)


def _dense_mlp(text: Section, family: Family, ways: Ways) -> Iterator[Part]:
    return _mlp(text, family, family.mlp, text.size(family.dense_width), text.named(family.dense_width), ways)


def _mixture(text: Section, family: Family, split: Split) -> Iterator[Part]:
    count_key = next((key for key in EXPERT_COUNT_KEYS if text.has(key)), None)
    if count_key is None or family.expert_width is None:
        raise ValueError(f"{' or '.join(map(text.named, EXPERT_COUNT_KEYS))} is missing")
    hidden, total = text.size("hidden_size"), text.size(count_key)
    if (topk := text.size("num_experts_per_tok")) > total:
        raise text.unsupported("num_experts_per_tok", f"at most {count_key} ({total})")
    yield Router(total, hidden, family.fp32_router)
    routed = Experts(
        module=f"{family.mlp}.experts.0.{family.gate_up_down[0]}",
        local=split.experts.of(text, count_key),
        total=total,
        topk=topk,
        hidden=hidden,
        width=split.each_expert.of(text, family.expert_width),
        field=text.named(family.expert_width),
        ranks=split.each_expert.ranks,
    )

    if family.shared_width:
        field, width = text.named(family.shared_width), text.size(family.shared_width, least=0)
    else:
        field = f"{text.named(family.expert_width)} × n_shared_experts"
        width = text.size(family.expert_width) * text.size("n_shared_experts", 0, least=0)
    if split.shared is None:
        more = width // text.size(family.expert_width)  # Every rank holds them all.
        yield routed._replace(local=routed.local + more, total=total + more * split.experts.ranks, topk=topk + more)
        return
    yield routed
    if width:
        yield from _mlp(text, family, f"{family.mlp}.{family.shared}", width, field, split.shared)
