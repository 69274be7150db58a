"""The formats of a checkpoint from NVIDIA's ModelOpt: one for all modules, or one for each."""

from collections import defaultdict

from ..formats import FP8_BLOCK, MXFP8, NVFP4, STATIC_FP8, Format
from ..section import Section
from .modules import Match, Modules
from .rules import EVERY, Rule

MIXED = "MIXED_PRECISION"
_PER_CHANNEL = Format("fp8")
_FORMATS = {
    "FP8": STATIC_FP8,
    "FP8_PER_CHANNEL_PER_TOKEN": _PER_CHANNEL,
    "FP8_PB_WO": FP8_BLOCK,
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
    "MXFP8": MXFP8,
}


def read(section: Section, engine: str | None) -> list[Rule]:
    weights = _FORMATS[section.choice("quant_algo", _FORMATS)]
    if engine == "sglang" and weights in (_PER_CHANNEL, FP8_BLOCK):
        raise section.unsupported("quant_algo", "FP8 for SGLang")
    return [(EVERY, weights)]


def read_mixed(section: Section, engine: str | None) -> list[Rule]:
    """A module that has no entry is not quantized."""
    layers = section.section("quantized_layers")
    known = {name: each for name, each in _FORMATS.items() if (engine, each) != ("sglang", _PER_CHANNEL)}
    names: dict[Format, list[str]] = defaultdict(list)
    for name in layers.fields:
        entry = layers.section(name)
        weights = known[entry.choice("quant_algo", known)]
        if weights.group:
            entry.choice("group_size", (weights.group,), weights.group)
        names[weights].append(name)
    if not names:
        raise section.unsupported("quantized_layers", "a mapping from modules to their formats")
    return [(Modules(listed, Match.ANY_EXPERT, layers.prefix), weights) for weights, listed in names.items()]
