"""The layouts that are known. Equal field names mean different things elsewhere, so nothing else is accepted."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ...parsing.values import shown
from .biases import Biases, biases_of
from .section import Section
from .source import ModelConfig

EXPERT_COUNT_KEYS = ("n_routed_experts", "num_experts", "num_local_experts")


@dataclass(frozen=True, kw_only=True)
class Family:
    attention: Literal["grouped", "latent", "hybrid"] = "grouped"
    biases: Biases = field(default_factory=Biases)
    """Those of one config, which `family_of` fills in."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What `transformers` takes for fields that published configs leave out."""

    expert_width: str | None = None
    """The field that gives a routed expert's intermediate size. None for a dense family."""
    shared_width: str | None = None
    """The field that gives the shared expert's, unless `n_shared_experts` counts them."""
    dense_width: str = "intermediate_size"
    fp32_router: bool = False

    # What the checkpoint calls its modules, which lists of unquantized modules go by.
    mlp: str = "mlp"
    shared: str = "shared_experts"
    qkv: tuple[str, str, str] = ("q_proj", "k_proj", "v_proj")
    gate_up_down: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")


_FUSED_MLP = "gate_up_proj", "gate_up_proj", "down_proj"
_LLAMA = Family(defaults={"num_key_value_heads": None})
_WIDE_HEADS = Family(defaults={"head_dim": 128})
_MIXTRAL = Family(expert_width="intermediate_size", mlp="block_sparse_moe", gate_up_down=("w1", "w3", "w2"))
_FINE_GRAINED = Family(expert_width="moe_intermediate_size")
_QWEN_SHARED = replace(_FINE_GRAINED, shared_width="shared_expert_intermediate_size", shared="shared_expert")
_QWEN_NEXT = replace(_QWEN_SHARED, attention="hybrid", defaults={"head_dim": 256})
_DEEPSEEK = replace(_FINE_GRAINED, attention="latent", fp32_router=True)

_GROUPS = {
    "llama granite olmo olmo2 olmo3 cohere cohere2": _LLAMA,
    "mistral ministral smollm3 exaone4 qwen2 qwen2_vl qwen2_5_vl": Family(),
    "qwen3 qwen3_vl ministral3 ernie4_5": _WIDE_HEADS,
    "glm glm4": Family(defaults={"head_dim": 128, "attention_bias": True}, gate_up_down=_FUSED_MLP),
    "gemma gemma2": Family(defaults={"head_dim": 256}),
    "gemma3": Family(defaults={"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4}),
    "phi3": replace(_LLAMA, qkv=("qkv_proj",) * 3, gate_up_down=_FUSED_MLP),
    "mixtral phimoe": _MIXTRAL,
    "minimax_m2": replace(_MIXTRAL, defaults={"head_dim": 128}, fp32_router=True),
    "olmoe": replace(_LLAMA, expert_width="intermediate_size"),
    "qwen2_moe": replace(_QWEN_SHARED, defaults={"qkv_bias": True}),
    "qwen3_moe qwen3_vl_moe deepseek": _FINE_GRAINED,
    "qwen3_next qwen3_5_moe": _QWEN_NEXT,
    "qwen3_5": Family(attention="hybrid", defaults={"head_dim": 256}),
    "glm4_moe": replace(_FINE_GRAINED, fp32_router=True),
    "glm4v_moe": replace(_FINE_GRAINED, defaults={"attention_bias": True}, fp32_router=True),
    "deepseek_v2 deepseek_v3 deepseek_v32 kimi_k2 glm4_moe_lite glm_moe_dsa": _DEEPSEEK,
    "llama4": Family(
        defaults={"head_dim": 128},
        expert_width="intermediate_size",
        shared_width="intermediate_size",
        dense_width="intermediate_size_mlp",
        mlp="feed_forward",
        shared="shared_expert",
    ),
}
FAMILIES = {model_type: family for names, family in _GROUPS.items() for model_type in names.split()}


def model_type_of(config: ModelConfig) -> str:
    """The language model's key in `FAMILIES`."""
    section, key = config.holder("model_type", "architectures") or (config.text, "model_type")
    if key == "model_type":
        name = str(section.required(key)).strip().lower().removesuffix("_text")
    else:
        name = re.sub("For[A-Z].*", "", "".join(section.items(key, str)[:1])).lower()
    model_type = next((known for known in FAMILIES if name in (known, known.replace("_", ""))), None)
    if model_type is None:
        raise ValueError(
            f"{section.named(key)} is {shown(section.get(key))}, whose layout is unknown. Record the model's traffic "
            f"or list its shapes for --workload instead. The known types are {', '.join(sorted(FAMILIES))}"
        )
    return model_type


def family_of(config: ModelConfig, engine: str | None = None) -> tuple[Family, Section]:
    """The language model's family, and its fields with the family's defaults filled in."""
    name = model_type_of(config)
    family = FAMILIES[name]
    text = Section({**family.defaults, **config.text.fields}, config.text.prefix)
    foreign = [] if family.expert_width else [*EXPERT_COUNT_KEYS, "moe_intermediate_size"]
    foreign += [] if family.attention == "latent" else ["kv_lora_rank", "q_lora_rank"]
    for key in [*foreign, "block_configs", "cross_attention_layers"]:
        if text.get(key):
            raise ValueError(f"{text.named(key)} is set, but the known layout of {name} has no such thing")
    return replace(family, biases=biases_of(name, text, engine)), text
