"""Nemotron-H and Nemotron 3: each layer is one block alone, of Mamba-2, attention, an MLP or experts."""

from collections.abc import Iterable, Iterator

from ..families import Family
from ..parts import Part, Split, Ways, unfused
from ..section import Section
from . import attention, feed_forward
from .decoder import MAX_LAYERS

PATTERN_KEYS = "layers_block_type", "hybrid_override_pattern"
_MARKS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}


def block_types(text: Section) -> list[str]:
    """One for each layer. Engines count the layers by it, whatever `num_hidden_layers` says."""
    key = text.spelled(*PATTERN_KEYS)
    written = text.items(key, str) if key == "layers_block_type" else list(str(text.get(key)))
    if not 0 < len(written) <= MAX_LAYERS:
        raise text.unsupported(key, f"a block type for each of 1 to {MAX_LAYERS:,} layers")
    return written


def layers(text: Section, family: Family, split: Split) -> Iterator[list[Part]]:
    key, written = text.spelled(*PATTERN_KEYS), block_types(text)
    marks = _MARKS if key == "layers_block_type" else {mark: mark for mark in _MARKS.values()}
    if not set(written) <= marks.keys():
        raise text.unsupported(key, f"one of {' '.join(marks)} for each layer")
    return (list(_block(text, family, split, marks[each])) for each in written)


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
    yield unfused("mixer.in_proj", 2 * inner + 2 * state + heads, text.size("hidden_size"), bias=bias, after_norm=True)
    yield attention.output(text, "mixer.out_proj", inner, ways, "mamba_num_heads", bias)
