"""Well-known models by name: the sizes and format of each one's published checkpoint."""

from typing import Any


def blockwise_fp8(layers: int) -> dict[str, Any]:
    """Routers stay unquantized. vLLM wants each one's full name."""
    routers = [f"model.layers.{layer}.mlp.gate" for layer in range(layers)]
    scales = {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return {"quantization_config": {"quant_method": "fp8", **scales, "modules_to_not_convert": routers}}


def _decoder(model_type: str, layers: int, hidden: int, mlp: int, heads: int, kv_heads: int) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


def _mixtral(layers: int, hidden: int, mlp: int, heads: int) -> dict[str, Any]:
    return _decoder("mixtral", layers, hidden, mlp, heads, kv_heads=8) | {
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }


def _qwen3_moe(layers: int, hidden: int, expert: int, heads: int) -> dict[str, Any]:
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": expert}
    return _decoder("qwen3_moe", layers, hidden, 8 * expert, heads, kv_heads=4) | experts | {"head_dim": 128}


def _deepseek(heads: int, experts: int, dense_layers: int) -> dict[str, Any]:
    return _decoder("deepseek_v3", 61, 7168, 18432, heads, heads) | {
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": dense_layers,
        "n_routed_experts": experts,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048,
    }


def _gpt_oss(layers: int, experts: int) -> dict[str, Any]:
    unquantized = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return _decoder("gpt_oss", layers, hidden=2880, mlp=2880, heads=64, kv_heads=8) | {
        "head_dim": 64,
        "num_local_experts": experts,
        "num_experts_per_tok": 4,
        "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": unquantized},
    }


def _int4_experts() -> dict[str, Any]:
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
    ignored = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]
    scheme = {"format": "pack-quantized", "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}
    return {"quantization_config": {"quant_method": "compressed-tensors", **scheme, "ignore": ignored}}


PRESETS: dict[str, dict[str, Any]] = {
    "deepseek-v3": _deepseek(heads=128, experts=256, dense_layers=3) | blockwise_fp8(61),
    "deepseek-r1": _deepseek(heads=128, experts=256, dense_layers=3) | blockwise_fp8(61),
    "kimi-k2": _deepseek(heads=64, experts=384, dense_layers=1) | blockwise_fp8(61),
    "kimi-k2.5": _deepseek(heads=64, experts=384, dense_layers=1) | _int4_experts() | {"dtype": "bfloat16"},
    "gpt-oss-20b": _gpt_oss(layers=24, experts=32),
    "gpt-oss-120b": _gpt_oss(layers=36, experts=128),
    "llama-3.1-8b": _decoder("llama", layers=32, hidden=4096, mlp=14336, heads=32, kv_heads=8),
    "llama-3.3-70b": _decoder("llama", layers=80, hidden=8192, mlp=28672, heads=64, kv_heads=8),
    "mixtral-8x7b": _mixtral(layers=32, hidden=4096, mlp=14336, heads=32),
    "mixtral-8x22b": _mixtral(layers=56, hidden=6144, mlp=16384, heads=48),
    "qwen2.5-7b": _decoder("qwen2", layers=28, hidden=3584, mlp=18944, heads=28, kv_heads=4),
    "qwen3-8b": _decoder("qwen3", layers=36, hidden=4096, mlp=12288, heads=32, kv_heads=8),
    "qwen3-30b-a3b": _qwen3_moe(layers=48, hidden=2048, expert=768, heads=32),
    "qwen3-30b-a3b-fp8": _qwen3_moe(layers=48, hidden=2048, expert=768, heads=32) | blockwise_fp8(48),
    "qwen3-235b-a22b": _qwen3_moe(layers=94, hidden=4096, expert=1536, heads=64),
    "qwen3-235b-a22b-fp8": _qwen3_moe(layers=94, hidden=4096, expert=1536, heads=64) | blockwise_fp8(94),
}
