"""Nemotron-H and Nemotron 3: each layer is one block alone, of Mamba-2, attention, an MLP or experts."""

from collections.abc import Iterable, Iterator

from ..families import Family
from ..parts import Part, Split, Ways, unfused
from ..section import Section
from . import attention, feed_forward
from .decoder import MAX_LAYERS

PATTERN_KEYS = "layers_block_type", "hybrid_override_pattern"
_MARKS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}


def pattern_of(text: Section) -> str:
    """A mark for each layer. Engines count the layers by it, whatever `num_hidden_layers` says."""
    if (key := text.spelled(*PATTERN_KEYS)) == "layers_block_type":
        marks = [_MARKS.get(kind, "?") for kind in text.items(key, str)]
    else:
        marks = list(str(text.get(key)))
    if not (0 < len(marks) <= MAX_LAYERS and set(marks) <= set(_MARKS.values())):
        known = _MARKS if key == "layers_block_type" else dict.fromkeys(_MARKS.values())
        raise text.unsupported(key, f"one of {' '.join(known)} for each of 1 to {MAX_LAYERS:,} layers")
    return "".join(marks)


def layers(text: Section, family: Family, split: Split) -> Iterator[list[Part]]:
    return (list(_block(text, family, split, mark)) for mark in pattern_of(text))


def _block(text: Section, family: Family, split: Split, mark: str) -> Iterable[Part]:
    match mark:
        case "M":
            return _mamba(text, split.attention)
        case "*":
            return attention.grouped(text, family, split.attention)
        case "-":
            return feed_forward.dense(text, family, split.dense)
    return feed_forward.mixture(text, family, split)


def _mamba(text: Section, ways: Ways) -> Iterator[Part]:
    heads, bias = ways.of(text, "mamba_num_heads"), text.flag("use_bias")
    inner = heads * text.size("mamba_head_dim")
    key = text.spelled("mamba_n_groups", "n_groups")
    state = text.size("ssm_state_size") * (1 if text.size(key) == 1 else ways.of(text, key))
    # The gate and the input, the state's input and output, and each head's time step.
    yield unfused("mixer.in_proj", 2 * inner + 2 * state + heads, text.size("hidden_size"), bias=bias)
    yield attention.output(text, "mixer.out_proj", inner, ways, "mamba_num_heads", bias)
