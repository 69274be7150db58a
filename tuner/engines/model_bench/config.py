"""The config.json that the engine is given: the model's own, cut short and in the format that was asked for."""

import copy
from pathlib import Path
from typing import Any, NamedTuple

from tilefit.kernels.formats import fp4

from ...parsing.values import located
from ...workloads.models.formats import named_format
from ...workloads.models.presets import blockwise_fp8
from ...workloads.models.section import Section
from ...workloads.models.source import load_config
from .cut import cut

_QUANTIZATION_KEYS = "quantization_config", "compression_config"
_LEAST_POSITIONS = 4096


def _per_channel(kind: str) -> dict[str, Any]:
    tensors = {"num_bits": 8, "type": kind, "symmetric": True}
    return _compressed(
        f"{kind}-quantized",
        weights=tensors | {"strategy": "channel", "dynamic": False},
        input_activations=tensors | {"strategy": "token", "dynamic": True},
    )


def _fp4(kind: str, strategy: str) -> dict[str, Any]:
    weights = {"num_bits": 4, "type": "float", "symmetric": True, "strategy": strategy, "group_size": fp4.GROUP[kind]}
    return _compressed(f"{kind}-pack-quantized", weights=weights)


def _compressed(storage: str, **tensors: dict[str, Any]) -> dict[str, Any]:
    return {
        "quant_method": "compressed-tensors",
        "format": storage,
        "config_groups": {"group_0": {"targets": ["Linear"], **tensors}},
        "ignore": ["lm_head", "re:.*gate$"],
    }


def _checkpoint_formats(layers: int) -> dict[str, dict[str, Any]]:
    four_bit = {"bits": 4, "group_size": 128}
    return {
        "fp8-block": blockwise_fp8(layers)["quantization_config"],
        "fp8": _per_channel("float"),
        "int8": _per_channel("int"),
        "awq": {"quant_method": "awq", **four_bit, "zero_point": True, "version": "gemm"},
        "gptq": {"quant_method": "gptq", **four_bit, "sym": True, "desc_act": False},
        "mxfp4": _fp4("mxfp4", "group"),
        "nvfp4": _fp4("nvfp4", "tensor_group"),
    }


class Model(NamedTuple):
    name: str
    config: dict[str, Any]
    layers: int
    vocabulary: int
    cache_bytes_per_token: int


def prepare_model(model: str, layers: int | None, quant: str | None) -> Model:
    with located(model):
        source = load_config(model, with_format=quant is None)
        config = text = copy.deepcopy(dict(source.whole.fields))
        for key in source.text.prefix.split(".")[:-1]:
            text = text[key]
        text |= cut(source.text, layers)
        kept = text["num_hidden_layers"]
        for fields in (config, text):
            _drop_tokenizer_and_code(fields)
        if quant is not None:
            _set_format(config, text, quant)
        _complete(config, text)
        cache_bytes = kept * _cache_bytes(source.text)
    return Model(stored_name(model, quant), config, kept, text["vocab_size"], cache_bytes)


def stored_name(model: str, quant: str | None) -> str:
    """Without its folder, so that runs on two machines can be compared."""
    path = Path(model).expanduser()
    if path.exists():
        path = path.resolve()
        model = path.parent.name if path.name == "config.json" else path.name.removesuffix(".json")
    return model if quant is None else f"{model}:{named_format(quant).kind}"


def _drop_tokenizer_and_code(fields: dict[str, Any]) -> None:
    """Special tokens may lie beyond the cut vocabulary, and the model's own Python files are not at hand."""
    fields.pop("auto_map", None)
    fields |= dict.fromkeys(key for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in fields)


def _set_format(config: dict[str, Any], text: dict[str, Any], quant: str) -> None:
    formats = _checkpoint_formats(text["num_hidden_layers"])
    if (kind := named_format(quant).kind) not in formats:
        raise ValueError(f"the vLLM plugin launches nothing for --quant {quant}; use {', '.join(formats)}")
    for fields in (config, text):
        for key in _QUANTIZATION_KEYS:
            fields.pop(key, None)
    config["quantization_config"] = formats[kind]


def _complete(config: dict[str, Any], text: dict[str, Any]) -> None:
    """Adds what presets leave out, since listing shapes does not need it."""
    text["max_position_embeddings"] = max(Section(text).size("max_position_embeddings", 1), _LEAST_POSITIONS)
    if not any(fields.get(key) for fields in (config, text) for key in ("dtype", "torch_dtype")):
        config["torch_dtype"] = "bfloat16"
    if not config.get("architectures"):
        words = str(Section(config).required("model_type")).split("_")
        config["architectures"] = ["".join(map(str.capitalize, words)) + "ForCausalLM"]


def _cache_bytes(text: Section) -> int:
    """What one token takes in one layer's KV cache."""
    if text.has("kv_lora_rank"):
        return 2 * (text.size("kv_lora_rank") + text.size("qk_rope_head_dim") + text.size("index_head_dim", 0, least=0))
    heads = text.size("num_attention_heads")
    head = text.size("head_dim", max(text.size("hidden_size") // heads, 128))
    return 4 * text.size("num_key_value_heads", heads) * head
