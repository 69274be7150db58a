"""The usual decoder: each layer has attention, and then an MLP or experts."""

from collections.abc import Iterable, Iterator

from ..families import Family
from ..parts import Part, Split
from ..section import Section
from . import attention, feed_forward

MAX_LAYERS = 1024
_SOFTMAX_ATTENTION = ("full", "sliding", "chunked", "indexed", "deepseek_sparse")


def layer_count(text: Section) -> int:
    return text.size("num_hidden_layers", most=MAX_LAYERS)


def layers(text: Section, family: Family, split: Split) -> Iterator[list[Part]]:
    return with_feed_forward(text, family, split, _attention(text, family, split))


def with_feed_forward(
    text: Section, family: Family, split: Split, attentions: Iterable[Iterable[Part]]
) -> Iterator[list[Part]]:
    """Completes each layer, given its attention."""
    count = layer_count(text)
    sparse = feed_forward.sparse_layers(text, count) if family.expert_width else [False] * count
    for parts, is_sparse in zip(attentions, sparse, strict=True):
        rest = feed_forward.mixture(text, family, split) if is_sparse else feed_forward.dense(text, family, split.dense)
        yield [*parts, *rest]


def _attention(text: Section, family: Family, split: Split) -> Iterator[Iterable[Part]]:
    count, ways = layer_count(text), split.attention
    if family.attention == "hybrid":
        for is_full in _full_layers(text, count):
            yield attention.grouped(text, family, ways) if is_full else attention.gated_delta_net(text, ways)
        return
    text.per_layer("layer_types", count, [f"{kind}_attention" for kind in _SOFTMAX_ATTENTION])
    if family.attention == "grouped":
        yield from [attention.grouped(text, family, ways)] * count
    else:
        indexed = _indexed_layers(text, count) if text.has("index_n_heads") else [False] * count
        yield from (attention.latent(text, family, ways, each) for each in indexed)


def _full_layers(text: Section, layers: int) -> list[bool]:
    if listed := text.per_layer("layer_types", layers, ["full_attention", "linear_attention"]):
        return [kind == "full_attention" for kind in listed]
    interval = text.size("full_attention_interval")
    return [(layer + 1) % interval == 0 for layer in range(layers)]


def _indexed_layers(text: Section, layers: int) -> list[bool]:
    """Whether each layer runs an indexer of its own. The others reuse an earlier layer's choice of tokens."""
    if listed := text.per_layer("indexer_types", layers, ["full", "shared"]):
        return [kind == "full" for kind in listed]
    if pattern := text.get("index_topk_pattern"):
        marks = pattern if isinstance(pattern, str) else text.items("index_topk_pattern", str)
        return [layer >= len(marks) or marks[layer] not in ("S", "shared") for layer in range(layers)]
    frequency, offset = text.size("index_topk_freq", 1), text.size("index_skip_topk_offset", 2)
    return [max(layer - offset + 1, 0) % frequency == 0 for layer in range(layers)]
