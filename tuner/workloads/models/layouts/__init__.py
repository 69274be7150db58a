"""Lays a model's layers out as SGLang and vLLM do."""

from ..families import family_of
from ..parts import Experts, Part, Split
from ..source import ModelConfig
from . import decoder, deepseek_v4, gemma4, kimi_linear, minimax_m3, nemotron_h

_LAYOUTS = {
    "decoder": decoder.layers,
    "deepseek_v4": deepseek_v4.layers,
    "gemma4": gemma4.layers,
    "kimi_linear": kimi_linear.layers,
    "minimax_m3": minimax_m3.layers,
    "nemotron_h": nemotron_h.layers,
}


def parts_of(config: ModelConfig, split: Split, engine: str | None = None) -> list[list[Part]]:
    """Each decoder layer's parts, in the order that they run."""
    family, text = family_of(config, engine)
    layers = list(_LAYOUTS[family.layout](text, family, split))
    if split.experts.ranks > 1 and not any(isinstance(part, Experts) for parts in layers for part in parts):
        raise ValueError(f"{split.experts.options} needs routed experts (num_experts), and this model has none")
    return layers
