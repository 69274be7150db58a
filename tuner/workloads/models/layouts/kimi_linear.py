"""Kimi Linear and Kimi K3: layers of Kimi's delta attention between layers of latent attention."""

from collections.abc import Iterator
from dataclasses import replace

from ..families import Family
from ..parts import Activation, Linear, Part, Split, Unlisted, Ways, unfused
from ..section import Section
from . import attention
from .decoder import layer_count, with_feed_forward


def layers(text: Section, family: Family, split: Split) -> Iterator[list[Part]]:
    if text.has("dsa_config"):
        raise text.unsupported("dsa_config", "null, since the layout of its indexer is unknown")
    if text.choice("hidden_act", ("silu", "situ"), "silu") == "situ":
        family = replace(family, activation=Activation("SiTU", None))
    ways = split.attention
    attentions = (_delta(text, ways) if is_delta else _latent(text, family, ways) for is_delta in _delta_layers(text))
    return with_feed_forward(text, family, split, attentions)


def _delta_layers(text: Section) -> list[bool]:
    count = layer_count(text)
    if (key := text.spelled("linear_attn_config", "layer_types")) == "layer_types":
        kinds = text.per_layer(key, count, ["linear_attention", "full_attention"])
        return [kind == "linear_attention" for kind in kinds]
    text.section(key).required("kda_layers")
    numbers = set(text.section(key).items("kda_layers", int))
    return [number in numbers for number in range(1, count + 1)]


def _delta(text: Section, ways: Ways) -> Iterator[Part]:
    delta, heads, head = text, "linear_num_heads", "linear_head_dim"
    if text.has("linear_attn_config"):
        delta, heads, head = text.section("linear_attn_config"), "num_heads", "head_dim"
    width = ways.of(delta, heads) * delta.size(head)
    names = "qkvg" if delta.flag("use_full_rank_gate") else "qkv"
    yield Linear(f"{names}_proj", tuple((f"self_attn.{name}_proj", width) for name in names), text.size("hidden_size"))
    yield Unlisted("linear attention's low-rank gates")
    yield attention.output(text, "self_attn.o_proj", width, ways, heads)._replace(field=delta.named(heads))


def _latent(text: Section, family: Family, ways: Ways) -> Iterator[Part]:
    *inputs, output = attention.latent(text, family, ways)
    yield from inputs
    if text.flag("mla_use_output_gate"):
        width = ways.of(text, "num_attention_heads") * text.size("v_head_dim")
        yield unfused("self_attn.g_proj", width, text.size("hidden_size"))
    yield output
