"""MiniMax-M3: most layers have sparse attention, whose indexer's projections join the QKV product."""

from collections.abc import Iterator

from ..families import Family
from ..parts import Linear, Part, Split, Ways
from ..section import Section
from . import attention
from .decoder import layer_count, with_feed_forward


def layers(text: Section, family: Family, split: Split) -> Iterator[list[Part]]:
    text.choice("attention_output_gate", (False,), False)
    qkv, output = attention.grouped(text, family, split.attention)
    attentions = (
        (_with_indexer(text, qkv, split.attention) if is_sparse else qkv, output) for is_sparse in _sparse_layers(text)
    )
    return with_feed_forward(text, family, split, attentions)


def _sparse_layers(text: Section) -> list[bool]:
    count = layer_count(text)
    if listed := text.per_layer("layer_types", count, ["full_attention", "indexed_attention", "minimax_m3_sparse"]):
        return [kind != "full_attention" for kind in listed]
    if not text.has("sparse_attention_config"):
        return [False] * count
    sparse = text.section("sparse_attention_config")
    flags = sparse.per_layer("sparse_attention_freq", count, [0, 1]) or [0] * count
    without_values = sparse.per_layer("sparse_disable_index_value", count, [0, 1]) or flags
    if any(flag > without for flag, without in zip(flags, without_values, strict=True)):
        raise sparse.unsupported("sparse_disable_index_value", "1 for each sparse layer")
    return [bool(flag) for flag in flags]


def _with_indexer(text: Section, qkv: Linear, ways: Ways) -> Linear:
    sizes, heads, head = text, "index_n_heads", "index_head_dim"
    if text.has("sparse_attention_config"):
        sizes, heads, head = text.section("sparse_attention_config"), "sparse_num_index_heads", "sparse_index_dim"
    queries = sizes.size(head) * attention.copied_heads(sizes, sizes.size(heads), heads, ways)
    indexer = ("self_attn.index_q_proj", queries), ("self_attn.index_k_proj", sizes.size(head))
    return qkv._replace(outputs=qkv.outputs + indexer)
