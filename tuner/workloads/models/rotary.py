"""Which layers of vLLM's models rotate their heads in a way that our plugin joins with the write to the cache."""

from typing import Any

from .layouts.decoder import layer_count
from .section import Section

_NORMED = "qwen3", "qwen3_moe", "exaone4"  # Each head has a plain RMSNorm first.
_BY_POSITION = (
    *(*_NORMED, "glm4_moe", "gpt_oss", "granite", "gemma2", "gemma3", "llama4"),
    *("mistral", "ministral3", "mixtral", "phimoe", "minimax_m2", "deepseek"),
)
# These are `transformers`' own, which work out each token's angles once for all layers.
_BY_TOKEN = "llama", "ministral", "smollm3", "gemma", "olmoe", "qwen2", "qwen2_moe"


def rotation_fields(model_type: str, text: Section, width: int, layer: int) -> dict[str, Any] | None:
    """Those of `rope_and_cache_kv` for heads of this width, or None if the rotation, if any, stays with vLLM."""
    if model_type not in _BY_POSITION + _BY_TOKEN or not _rotates_last(model_type, text, layer):
        return None
    if model_type in _BY_TOKEN:
        return {"rope": width, "norm": False, "positions": False}
    norm = model_type in _NORMED or (model_type == "glm4_moe" and text.flag("use_qk_norm"))
    return {"rope": _rotated_columns(model_type, text, width), "norm": norm, "fp32_table": model_type == "gpt_oss"}


def _parameters(text: Section) -> Section:
    return next((text.section(key) for key in ("rope_parameters", "rope_scaling") if text.has(key)), text)


def _rotates_last(model_type: str, text: Section, layer: int) -> bool:
    """Whether attention directly follows a rotation by one table."""
    if model_type == "llama4" and text.flag("use_qk_norm", True):
        return False
    if model_type in ("llama4", "smollm3"):
        listed = text.per_layer("no_rope_layers", layer_count(text), [0, 1])
        return bool(listed[layer] if listed else (layer + 1) % text.size("no_rope_layer_interval", 4))
    if model_type == "exaone4":  # Among layers with a sliding window, the others have no rotation.
        if kinds := text.per_layer("layer_types", layer_count(text), ["sliding_attention", "full_attention"]):
            return kinds[layer] == "sliding_attention" or "sliding_attention" not in kinds
        pattern = text.get("sliding_window_pattern", 4)
        period = len(pattern) if isinstance(pattern, str) else text.size("sliding_window_pattern", 4, least=0)
        return period < 2 or (layer + 1) % period != 0
    parameters = _parameters(text)
    has_two_tables = model_type in _BY_POSITION and "longrope" in (parameters.get("rope_type"), parameters.get("type"))
    return not (has_two_tables or text.has("llama_4_scaling"))


def _rotated_columns(model_type: str, text: Section, width: int) -> int:
    key, parameters = "partial_rotary_factor", _parameters(text)
    holder = parameters if parameters.has(key) else text
    if model_type == "minimax_m2" and not holder.has(key):
        return text.size("rotary_dim", width, most=width)
    share = holder.get(key, 0.5 if model_type == "glm4_moe" else 1)
    if not (isinstance(share, int | float) and 0 < share <= 1):
        raise holder.unsupported(key, "a number above 0, and at most 1")
    return int(width * share)
