"""Gemma 4: global layers have heads of another size, and experts run beside the MLP rather than in its place."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ....parsing.values import whole_number
from ..families import Family
from ..parts import Linear, Part, Split, Ways, unfused
from ..section import Section
from . import attention, feed_forward
from .decoder import layer_count


def layers(text: Section, family: Family, split: Split) -> Iterator[list[Part]]:
    count = layer_count(text)
    text.required("layer_types")
    kinds = text.per_layer("layer_types", count, ["sliding_attention", "full_attention"])
    own_fields = _fields_by_layer(text, kinds)
    first_reusing = count - text.size("num_kv_shared_layers", 0, least=0, most=count - 1)
    for index, kind in enumerate(kinds):
        layer, reuses_cache = text.changed(own_fields.get(index, {})), index >= first_reusing
        if reuses_cache and text.flag("use_double_wide_mlp"):
            layer = layer.changed({family.dense_width: 2 * layer.size(family.dense_width)})
        yield [
            *_attention(layer, family, split.attention, kind == "full_attention", reuses_cache),
            *feed_forward.dense(layer, family, split.dense),
            *(feed_forward.mixture(layer, family, split) if text.flag("enable_moe_block") else ()),
            *_per_layer_inputs(text, is_first=index == 0),
        ]


def _fields_by_layer(text: Section, kinds: list[str]) -> dict[int, Mapping[str, Any]]:
    if text.has("per_layer_config"):
        listed = text.section("per_layer_config")
        return {whole_number(listed.named(key), key): listed.section(key).fields for key in listed.fields}
    heads = {"head_dim": text.size("global_head_dim", 512)}
    if text.flag("attention_k_eq_v") and text.has("num_global_key_value_heads"):
        heads["num_key_value_heads"] = text.size("num_global_key_value_heads")
    return {index: heads for index, kind in enumerate(kinds) if kind == "full_attention"}


def _attention(text: Section, family: Family, ways: Ways, is_global: bool, reuses_cache: bool) -> list[Linear]:
    if is_global and text.flag("attention_k_eq_v"):  # Engines load the keys' weight a second time.
        family = replace(family, qkv=("q_proj", "k_proj", "k_proj"))
    qkv, output = attention.grouped(text, family, ways)
    if reuses_cache:
        qkv = qkv._replace(name="q_proj", outputs=qkv.outputs[:1])
    return [qkv._replace(after_norm=False), output]  # The layer before has scaled its sum.


def _per_layer_inputs(text: Section, is_first: bool) -> Iterator[Part]:
    """The small models give each layer an embedding of its own. One product projects those of all layers."""
    hidden, size = text.size("hidden_size"), text.size("hidden_size_per_layer_input", 0, least=0)
    if size:
        yield unfused("per_layer_input_gate", size, hidden)
        yield unfused("per_layer_projection", hidden, size)
    if size and is_first:
        yield unfused("per_layer_model_projection", layer_count(text) * size, hidden, in_layer=False)
