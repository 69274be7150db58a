"""DeepSeek-V4: one KV head that all queries share, a grouped output projection, and experts in every layer."""

from collections.abc import Iterator

from ..families import Family
from ..parts import Linear, Part, Split, Unlisted, Ways, unfused
from ..section import Section
from . import attention, feed_forward
from .decoder import layer_count

# How many tokens each kind of layer compresses into one cache entry.
_RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}


def layers(text: Section, family: Family, split: Split) -> Iterator[list[Part]]:
    count = layer_count(text)
    if (key := text.spelled("compress_ratios", "layer_types")) == "layer_types":
        ratios = [_RATIOS[kind] for kind in text.per_layer(key, count, list(_RATIOS))]
    else:
        ratios = text.per_layer(key, count, list(_RATIOS.values()))
    for ratio in ratios:
        yield [*_attention(text, split.attention, ratio), *feed_forward.mixture(text, family, split)]


def _attention(text: Section, ways: Ways, ratio: int) -> Iterator[Part]:
    hidden, rank, head = text.size("hidden_size"), text.size("q_lora_rank"), text.size("head_dim")
    yield Linear("fused_wqa_wkv", (("attn.wq_a", rank), ("attn.wkv", head)), hidden)
    yield unfused("attn.wq_b", ways.of(text, "num_attention_heads") * head, rank)
    if ratio:
        yield Unlisted("the KV compressors")
    if ratio == _RATIOS["compressed_sparse_attention"]:
        yield unfused("attn.indexer.wq_b", text.size("index_n_heads") * text.size("index_head_dim"), rank)
    yield Unlisted("the grouped output projection")
    yield attention.output(text, "attn.wo_b", ways.of(text, "o_groups") * text.size("o_lora_rank"), ways, "o_groups")
