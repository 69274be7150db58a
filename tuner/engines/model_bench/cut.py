"""Cuts a language model's config down to its first layers."""

from typing import Any

from ...parsing.values import whole_number
from ...workloads.models.layouts.nemotron_h import PATTERN_KEYS, block_types
from ...workloads.models.section import Section

_DEFAULT_VOCABULARY, _VOCABULARY_STEP = 32768, 256
_PER_LAYER = *PATTERN_KEYS, "indexer_types", "compress_ratios", "sparse_attention_freq", "sparse_disable_index_value"


def cut(text: Section, layers: int | None) -> dict[str, Any]:
    """The fields that change. The vocabulary shrinks too, so that the output layer keeps its share of a step."""
    whole = len(block_types(text)) if any(map(text.has, PATTERN_KEYS)) else text.size("num_hidden_layers")
    if layers is not None and layers > whole:
        raise ValueError(f"--layers is {layers}, but the model has {whole}")
    kept, vocabulary = layers or whole, text.size("vocab_size", _DEFAULT_VOCABULARY)
    if kept < whole:
        vocabulary = -(-vocabulary * kept // (whole * _VOCABULARY_STEP)) * _VOCABULARY_STEP
    return _shortened(text, whole, kept) | {"num_hidden_layers": kept, "vocab_size": vocabulary}


def _shortened(text: Section, whole: int, kept: int) -> dict[str, Any]:
    changed: dict[str, Any] = {}
    for key in filter(text.get, text.fields):
        value = text.get(key)
        if key in ("linear_attn_config", "sparse_attention_config"):
            changed[key] = {**text.section(key).fields, **_shortened(text.section(key), whole, kept)}
        elif key in ("kda_layers", "full_attn_layers"):  # Numbered from 1.
            changed[key] = [number for number in text.items(key, int) if number <= kept]
        elif key == "per_layer_config":
            own = text.section(key)
            changed[key] = {each: value[each] for each in own.fields if whole_number(own.named(each), each) < kept}
        elif key == "num_kv_shared_layers":  # They are the last ones.
            changed[key] = max(text.size(key) - (whole - kept), 0)
        elif isinstance(value, str | list) and (key in _PER_LAYER or _has_each_layer(key, value, whole)):
            changed[key] = value[:kept]
    return changed


def _has_each_layer(key: str, value: str | list[Any], layers: int) -> bool:
    return "layer" in key and isinstance(value, list) and len(value) == layers
