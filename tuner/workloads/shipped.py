"""The models whose problems the shipped database holds, as keywords of `select`."""

from typing import Any

SHIPPED_MODELS: tuple[dict[str, Any], ...] = (
    {"model": "deepseek-v3", "tp": 8},
    {"model": "deepseek-v3", "tp": 16},
    {"model": "gpt-oss-120b", "tp": 8},
    {"model": "kimi-k2.5", "tp": 8},
    {"model": "qwen3-30b-a3b", "quant": "fp8-block"},
    # vLLM's plugin adds the quantizers that take in a SiLU or a norm, and the launches before attention.
    {"model": "qwen3-30b-a3b", "quant": "fp8-block", "engine": "vllm"},
    {"model": "qwen3-8b", "quant": "fp8-block", "engine": "vllm"},
    {"model": "qwen3-8b", "quant": "fp8", "engine": "vllm"},
    {"model": "qwen3-8b", "quant": "awq", "engine": "vllm"},
    {"model": "qwen3-8b", "quant": "nvfp4", "engine": "vllm"},
    {"model": "gpt-oss-20b", "engine": "vllm"},
    {"model": "gpt-oss-120b", "tp": 8, "engine": "vllm"},
    {"model": "kimi-k2.5", "tp": 8, "engine": "vllm"},
    {"model": "llama-3.1-8b", "engine": "vllm"},
    {"model": "llama-3.1-8b", "quant": "fp8", "engine": "vllm"},
    {"model": "llama-3.1-8b", "quant": "fp8"},
    {"model": "llama-3.1-8b", "quant": "int8"},
    {"model": "llama-3.1-8b", "quant": "gptq"},
)
