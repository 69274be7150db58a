"""The projections around each kind of attention."""

from collections.abc import Iterator

from ..families import Family
from ..parts import Absorption, Heads, LatentCache, Linear, Part, Ways, unfused
from ..section import Section


def output(text: Section, module: str, k: int, ways: Ways, heads: str, bias: bool = False) -> Linear:
    """The projection back to the hidden size. `heads` is the field whose split gives `k`."""
    return unfused(module, text.size("hidden_size"), k, bias=bias, field=text.named(heads), ranks=ways.ranks)


def copied_heads(text: Section, heads: int, key: str, ways: Ways) -> int:
    """A rank's share of heads. With fewer heads than ranks, each rank holds a copy of one."""
    return 1 if ways.ranks % heads == 0 else ways.share(heads, text.named(key))


def grouped(text: Section, family: Family, ways: Ways) -> tuple[Linear, Linear]:
    """The fused QKV, and the output projection."""
    hidden, all_heads = text.size("hidden_size"), text.size("num_attention_heads")
    if not text.has("head_dim") and hidden % all_heads:
        raise text.unsupported("hidden_size", f"a multiple of num_attention_heads ({all_heads}) without head_dim")
    head = text.size("head_dim", hidden // all_heads)
    kv_heads = text.size("num_key_value_heads", all_heads if "num_key_value_heads" in text.fields else None)
    if all_heads % kv_heads:
        raise text.unsupported("num_key_value_heads", f"a divisor of num_attention_heads ({all_heads})")

    query = head * ways.of(text, "num_attention_heads")
    key = head * copied_heads(text, kv_heads, "num_key_value_heads", ways)
    gated = family.attention == "hybrid" and text.flag("attn_output_gate", True)
    widths = (2 * query if gated else query, key, key)
    outputs = tuple((f"{family.self_attn}.{name}", width) for name, width in zip(family.qkv, widths, strict=True))
    return (
        Linear(
            "qkv_proj",
            outputs,
            hidden,
            bias=family.biases.qkv,
            after_norm=True,
            heads=Heads(query // head, key // head, head),
        ),
        output(text, f"{family.self_attn}.o_proj", query, ways, "num_attention_heads", family.biases.output),
    )


def latent(text: Section, family: Family, ways: Ways, indexed: bool = False) -> Iterator[Part]:
    hidden, heads, rank = text.size("hidden_size"), ways.of(text, "num_attention_heads"), text.size("kv_lora_rank")
    key, rope, value = text.size("qk_nope_head_dim"), text.size("qk_rope_head_dim"), text.size("v_head_dim")
    query = heads * (key + rope)
    compressed = "self_attn.kv_a_proj_with_mqa", rank + rope
    if "q_lora_rank" not in text.fields:
        raise ValueError(f"{text.named('q_lora_rank')} is missing; it is null if queries are not compressed")
    if query_rank := text.size("q_lora_rank", 0, least=0):
        outputs = ("self_attn.q_a_proj", query_rank), compressed
        yield Linear("fused_qkv_a_proj", outputs, hidden, family.biases.qkv, always_ours=True, after_norm=not indexed)
        yield unfused("self_attn.q_b_proj", query, query_rank)
    else:
        yield unfused("self_attn.q_proj", query, hidden)
        yield unfused(*compressed, hidden, bias=family.biases.qkv)
    if indexed:  # Sparse attention's indexer, which every rank holds whole.
        index_head = text.size("index_head_dim")
        yield unfused("self_attn.indexer.wq_b", text.size("index_n_heads") * index_head, text.size("q_lora_rank"))
        yield unfused("self_attn.indexer.wk", index_head, hidden, role="indexer_key")
    yield LatentCache(rank, rope)
    yield unfused("self_attn.kv_b_proj", heads * (key + value), rank, phase="prefill")
    yield Absorption("self_attn.kv_b_proj", heads, rank, key, value)
    yield output(text, "self_attn.o_proj", heads * value, ways, "num_attention_heads", family.biases.output)


def gated_delta_net(text: Section, ways: Ways) -> Iterator[Part]:
    """Qwen's linear attention. Its two gates, one column a head, are too narrow to be quantized in blocks."""
    hidden = text.size("hidden_size")
    key = ways.of(text, "linear_num_key_heads") * text.size("linear_key_head_dim")
    value = ways.of(text, "linear_num_value_heads") * text.size("linear_value_head_dim")
    if text.get("model_type") == "qwen3_next":
        yield unfused("linear_attn.in_proj_qkvz", 2 * key + 2 * value, hidden)
    else:
        outputs = ("linear_attn.in_proj_qkv", 2 * key + value), ("linear_attn.in_proj_z", value)
        yield Linear("in_proj_qkvz", outputs, hidden)
    yield output(text, "linear_attn.out_proj", value, ways, "linear_num_value_heads")
