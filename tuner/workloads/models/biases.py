"""Which projections have a bias. Each family has its own fields for that, and the engines heed different ones."""

from typing import NamedTuple

from .section import Section

_Condition = bool | tuple[str, ...]
"""Always, never, or if any of these fields is true."""


class Biases(NamedTuple):
    qkv: bool = False
    output: bool = False
    mlp: bool = False


class _Rule(NamedTuple):
    qkv: _Condition = False
    output: _Condition = False
    mlp: _Condition = False


_ATTENTION, _EITHER, _MLP = ("attention_bias",), ("attention_bias", "bias"), ("mlp_bias",)
_USE, _QKV = ("use_bias",), ("qkv_bias",)
_LATENT = "deepseek_v3 deepseek_v32 kimi_k2 kimi_linear glm4_moe_lite glm_moe_dsa"
_NEVER_BUILT = f"cohere cohere2 llama4 deepseek deepseek_v2 deepseek_v4 {_LATENT}"

# As `transformers` builds them. The other families have none.
_STORED = {
    "llama granite smollm3 deepseek_v2": _Rule(_ATTENTION, _ATTENTION, _MLP),
    "olmo olmo2 olmo3 olmoe cohere cohere2 gemma gemma2 gemma3 phimoe llama4": _Rule(_ATTENTION, _ATTENTION),
    "qwen3 qwen3_vl qwen3_moe qwen3_vl_moe qwen3_next qwen3_5 qwen3_5_moe": _Rule(_ATTENTION, _ATTENTION),
    f"deepseek gemma4 gpt_oss {_LATENT}": _Rule(_ATTENTION, _ATTENTION),
    "glm glm4 glm4_moe glm4v_moe": _Rule(_ATTENTION),
    "qwen2 qwen2_vl qwen2_5_vl": _Rule(True),
    "deepseek_v4 nemotron_h": _Rule(mlp=_MLP),
    "qwen2_moe": _Rule(_QKV),
    "ernie4_5": _Rule(_USE, _USE, _USE),
}
# Where an engine's own model departs from that.
_BUILT = {
    "vllm": {
        _NEVER_BUILT: _Rule(),
        "granite exaone4": _Rule(_EITHER, _EITHER, _MLP),
        "mistral ministral3": _Rule(_EITHER + _QKV, _EITHER, _MLP),
        "qwen3 qwen3_vl qwen3_moe qwen3_vl_moe minimax_m2": _Rule(_ATTENTION),
        "qwen3_next qwen3_5 qwen3_5_moe": _Rule(_QKV),
        "phimoe gpt_oss": _Rule(True, True),
    },
    "sglang": {
        _NEVER_BUILT: _Rule(),
        "granite gemma olmoe qwen3_next qwen3_5 qwen3_5_moe": _Rule(),
        "llama mistral ministral3 phi3": _Rule(_EITHER, _EITHER),
        "ernie4_5": _Rule(_USE, _USE),
    },
}


def biases_of(model_type: str, text: Section, engine: str | None) -> Biases:
    """Those that the engine gives the model or, without one, those that the checkpoint holds."""
    rules = [*_BUILT.get(engine or "", {}).items(), *_STORED.items()]
    rule = next((rule for names, rule in rules if model_type in names.split()), _Rule())
    return Biases(*(each if isinstance(each, bool) else any(map(text.flag, each)) for each in rule))
