"""The layouts that are known. Equal field names mean different things elsewhere, so nothing else is accepted."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from ...parsing.values import shown
from .biases import Biases, biases_of
from .parts import SILU, Activation
from .section import Section
from .source import ModelConfig

EXPERT_COUNT_KEYS = ("n_routed_experts", "num_experts", "num_local_experts")
TOPK_KEYS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts")
SHARED_COUNT_KEYS = ("n_shared_experts", "num_shared_experts")


class LatentExperts(NamedTuple):
    """Routed experts that work in fewer dimensions than the model, if the field `width` is set."""

    width: str
    down: str
    up: str


@dataclass(frozen=True, kw_only=True)
class Family:
    layout: str = "decoder"
    """The module of `layouts` that arranges its layers."""
    attention: Literal["grouped", "latent", "hybrid"] = "grouped"
    activation: Activation = SILU
    """Of its MLPs and experts."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What `transformers` takes for fields that published configs leave out."""

    expert_width: str | None = None
    """The field that gives a routed expert's intermediate size. None for a dense family."""
    shared_width: str | None = None
    """The field that gives a shared expert's, if it is not the same."""
    dense_width: str = "intermediate_size"
    latent: LatentExperts | None = None
    fp32_router: bool = False
    expert_bias: bool = False
    """Whether the experts have biases, and their router too."""

    # What the checkpoint calls its modules, which lists of unquantized modules go by.
    self_attn: str = "self_attn"
    qkv: tuple[str, str, str] = ("q_proj", "k_proj", "v_proj")
    mlp: str = "mlp"
    matrices: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    """Those of an MLP or a shared expert."""
    moe: str = "mlp"
    shared: str = "shared_experts"
    expert_matrix: str = "gate_proj"
    """A routed expert's first."""

    biases: Biases = field(default_factory=Biases)
    """`family_of` fills these in."""

    @property
    def gated(self) -> bool:
        return len(self.matrices) == 3


_FUSED_MLP = "gate_up_proj", "gate_up_proj", "down_proj"
_CLAMPED = "clamped SwiGLU"
_GELU = Activation("GELU", "gelu_tanh")
_LLAMA = Family(defaults={"num_key_value_heads": None})
_WIDE_HEADS = Family(defaults={"head_dim": 128})
_GEMMA = Family(activation=_GELU, defaults={"head_dim": 256})
_MIXTRAL = Family(expert_width="intermediate_size", moe="block_sparse_moe", expert_matrix="w1")
_FINE_GRAINED = Family(expert_width="moe_intermediate_size")
_QWEN_SHARED = replace(_FINE_GRAINED, shared_width="shared_expert_intermediate_size", shared="shared_expert")
_QWEN_NEXT = replace(_QWEN_SHARED, attention="hybrid", defaults={"head_dim": 256})
_DEEPSEEK = replace(_FINE_GRAINED, attention="latent", fp32_router=True)

_GROUPS = {
    "llama granite olmo olmo2 olmo3 cohere cohere2": _LLAMA,
    "mistral ministral smollm3 exaone4 qwen2 qwen2_vl qwen2_5_vl": Family(),
    "qwen3 qwen3_vl ministral3 ernie4_5": _WIDE_HEADS,
    "glm glm4": Family(defaults={"head_dim": 128, "attention_bias": True}, matrices=_FUSED_MLP),
    "gemma gemma2": _GEMMA,
    "gemma3": replace(_GEMMA, defaults={"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4}),
    "phi3": replace(_LLAMA, qkv=("qkv_proj",) * 3, matrices=_FUSED_MLP),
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
        moe="feed_forward",
        shared="shared_expert",
    ),
    "gpt_oss": Family(
        activation=Activation(_CLAMPED, "swigluoai"),
        defaults={"attention_bias": True},
        expert_width="intermediate_size",
        expert_bias=True,
    ),
    "deepseek_v4": replace(
        _FINE_GRAINED,
        layout="deepseek_v4",
        attention="latent",
        activation=Activation(_CLAMPED, "silu"),
        fp32_router=True,
        matrices=("w1", "w3", "w2"),
        moe="ffn",
        expert_matrix="w1",
    ),
    "gemma4": replace(
        _FINE_GRAINED,
        layout="gemma4",
        activation=_GELU,
        defaults={"head_dim": 256, "hidden_size_per_layer_input": 256},
        fp32_router=True,
        moe="",
    ),
    "kimi_linear": replace(
        _DEEPSEEK,
        layout="kimi_linear",
        latent=LatentExperts("routed_expert_hidden_size", "routed_expert_down_proj", "routed_expert_up_proj"),
        moe="block_sparse_moe",
        expert_matrix="w1",
    ),
    "minimax_m3 minimax_m3_vl minimax_m3_sparse": replace(
        _MIXTRAL,
        layout="minimax_m3",
        activation=Activation(_CLAMPED, "swigluoai_uninterleave"),
        defaults={"n_shared_experts": 1},
        dense_width="dense_intermediate_size",
        fp32_router=True,
    ),
    "nemotron_h": replace(
        _FINE_GRAINED,
        layout="nemotron_h",
        activation=Activation("squared ReLU", "relu2_no_mul"),
        defaults={"head_dim": 128},
        shared_width="moe_shared_expert_intermediate_size",
        latent=LatentExperts("moe_latent_size", "fc1_latent_proj", "fc2_latent_proj"),
        fp32_router=True,
        self_attn="mixer",
        mlp="mixer",
        matrices=("up_proj", "down_proj"),
        moe="mixer",
        expert_matrix="up_proj",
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


def known_type_of(config: ModelConfig) -> str | None:
    try:
        return model_type_of(config)
    except ValueError:
        return None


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
