"""The config.json of small models, and one step through what an engine has built from one."""

from engine_layers import checkpoints

_DENSE = {
    "num_hidden_layers": 2,
    "hidden_size": 512,
    "intermediate_size": 640,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "hidden_act": "silu",
    "vocab_size": 256,
    "max_position_embeddings": 256,
    "torch_dtype": "bfloat16",
}
_QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_DEEPSEEK_EXPERTS = {
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 128,
    "n_group": 8,
    "topk_group": 4,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
_LATENT = {
    "num_key_value_heads": 8,
    "head_dim": 64,
    "q_lora_rank": 384,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_NEMOTRON = {
    "num_hidden_layers": 4,
    "hybrid_override_pattern": "M*-E",
    "mlp_hidden_act": "relu2",
    "mamba_num_heads": 128,
    "mamba_head_dim": 8,
    "n_groups": 2,
    "ssm_state_size": 128,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "moe_shared_expert_intermediate_size": 384,
}
_GEMMA = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 256,
    "hidden_size_per_layer_input": 0,
}
_GEMMA_EXPERTS = {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": 128,
}
_GEMMA_SMALL = {
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 128,
    "vocab_size_per_layer_input": 256,
}
_GPT_OSS = {"num_local_experts": 8, "num_experts_per_tok": 2, "head_dim": 64}


def _model(model_type, architecture, checkpoint, **fields):
    names = {"model_type": model_type, "architectures": [f"{architecture}ForCausalLM"]}
    return _DENSE | names | fields | {"quantization_config": checkpoint}


_BLOCK = checkpoints.fp8_block().config
_ROUTERS = {"ignore": ["lm_head", "re:.*gate$"]}
_CHANNEL = checkpoints.fp8_channel().config | _ROUTERS
_NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": ["lm_head", "*.gate"]}
_MIXED = {
    "quant_method": "modelopt",
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {
        f"backbone.layers.{name}": {"quant_algo": "FP8"}
        for name in ("0.mixer.in_proj", "1.mixer.o_proj", "2.mixer.up_proj", "3.mixer.shared_experts.down_proj")
    },
}

MODELS = {
    "qwen3-block": _model("qwen3", "Qwen3", _BLOCK),
    "qwen3-block-fp16": _model("qwen3", "Qwen3", _BLOCK, torch_dtype="float16"),
    "llama-ue8m0": _model("llama", "Llama", _BLOCK | {"scale_fmt": "ue8m0"}),
    "qwen2-block": _model("qwen2", "Qwen2", _BLOCK, head_dim=64),
    "qwen2-channel": _model("qwen2", "Qwen2", _CHANNEL, head_dim=64),
    "llama-int8": _model("llama", "Llama", checkpoints.int8_channel().config),
    "qwen3-awq": _model("qwen3", "Qwen3", checkpoints.awq().config, torch_dtype="float16"),
    "qwen2-gptq": _model("qwen2", "Qwen2", checkpoints.gptq().config, head_dim=64),
    "llama-w4a16": _model("llama", "Llama", checkpoints.w4a16_with_zeros().config),
    "qwen3-moe-block": _model("qwen3_moe", "Qwen3Moe", _BLOCK, **_QWEN_EXPERTS),
    "qwen3-moe-channel": _model("qwen3_moe", "Qwen3Moe", _CHANNEL, **_QWEN_EXPERTS),
    "qwen3-moe-tensor": _model("qwen3_moe", "Qwen3Moe", checkpoints.fp8_tensor_static().config, **_QWEN_EXPERTS),
    "qwen3-moe-w4a16": _model("qwen3_moe", "Qwen3Moe", checkpoints.w4a16(group=32).config | _ROUTERS, **_QWEN_EXPERTS),
    "qwen3-moe-nvfp4": _model("qwen3_moe", "Qwen3Moe", checkpoints.nvfp4().config | _ROUTERS, **_QWEN_EXPERTS),
    "qwen3-bf16": _model("qwen3", "Qwen3", None),
    "qwen2-fp16": _model("qwen2", "Qwen2", None, head_dim=64, torch_dtype="float16"),
    "deepseek-v3": _model("deepseek_v3", "DeepseekV3", _BLOCK, **_LATENT, **_DEEPSEEK_EXPERTS),
    "glm4-moe": _model("glm4_moe", "Glm4Moe", _CHANNEL, **_DEEPSEEK_EXPERTS | {"n_routed_experts": 64}),
}
# `--engine sglang` refuses these layouts, or they show only what our compiler pass leaves.
ONLY_VLLM = {
    "nemotron-block": _model("nemotron_h", "NemotronH", _BLOCK, **_NEMOTRON),
    "nemotron-latent": _model("nemotron_h", "NemotronH", _CHANNEL, **_NEMOTRON, moe_latent_size=256),
    "nemotron-mixed": _model("nemotron_h", "NemotronH", _MIXED, **_NEMOTRON),
    "gemma4-moe": _model("gemma4_text", "Gemma4", _BLOCK, **_GEMMA, **_GEMMA_EXPERTS),
    "gemma4-small": _model("gemma4_text", "Gemma4", _CHANNEL, **_GEMMA | _GEMMA_SMALL),
    "phi3-channel": _model("phi3", "Phi3", _CHANNEL, head_dim=64, pad_token_id=0),
    "glm4-moe-norms": _model("glm4_moe", "Glm4Moe", _CHANNEL, **_DEEPSEEK_EXPERTS, use_qk_norm=True),
    "exaone4-channel": _model("exaone4", "Exaone4", _CHANNEL, layer_types=["full_attention"] * 2),
    "exaone4-sliding": _model("exaone4", "Exaone4", _CHANNEL, sliding_window=64, sliding_window_pattern=2),
    "smollm3": _model("smollm3", "SmolLM3", _CHANNEL, no_rope_layer_interval=2, pad_token_id=0),
    "mistral": _model("mistral", "Mistral", _CHANNEL),
    "gemma2": _model("gemma2", "Gemma2", _CHANNEL, hidden_act="gelu_pytorch_tanh"),
    "olmo2-channel": _model("olmo2", "Olmo2", _CHANNEL),
    "gpt-oss": _model("gpt_oss", "GptOss", _CHANNEL | {"ignore": ["lm_head", "re:.*mlp.*"]}, **_GPT_OSS),
    "gpt-oss-mxfp4": _model("gpt_oss", "GptOss", {"quant_method": "mxfp4"}, **_GPT_OSS, hidden_size=352),
    "llama-nvfp4": _model("llama", "Llama", _NVFP4),
    "mixtral": _model("mixtral", "Mixtral", _CHANNEL, num_local_experts=8, num_experts_per_tok=2),
    "olmoe": _model("olmoe", "Olmoe", _CHANNEL, num_experts=8, num_experts_per_tok=2, head_dim=64),
    "nemotron-nvfp4": _model("nemotron_h", "NemotronH", _NVFP4, **_NEMOTRON),
    "gemma4-nvfp4": _model("gemma4_text", "Gemma4", _NVFP4, **_GEMMA, **_GEMMA_EXPERTS),
    "qwen3-moe-awq": _model("qwen3_moe", "Qwen3Moe", checkpoints.awq().config, **_QWEN_EXPERTS),
    "qwen3-moe-mxfp4": _model("qwen3_moe", "Qwen3Moe", checkpoints.mxfp4().config | _ROUTERS, **_QWEN_EXPERTS),
}


def finish_loading(model):
    for parameter in model.parameters():
        parameter.data.fill_(1)
    for module in model.modules():
        if method := getattr(module, "quant_method", None):
            method.process_weights_after_loading(module)


def run_layers(model, linear_class, x):
    """Runs each MLP or MoE block whole, and each other linear layer alone, since attention needs a server."""
    done = set()
    for name, module in model.named_modules():
        if module in done:
            continue
        is_mixer = name.endswith(".mixer") and (hasattr(module, "up_proj") or hasattr(module, "experts"))
        if is_mixer or name.endswith((".mlp", ".feed_forward", ".block_sparse_moe")):
            module(x.clone())
            done.update(module.modules())
        elif isinstance(module, linear_class) and not name.endswith(".conv1d"):  # Mamba keeps a convolution in one.
            module(x.new_ones(len(x), module.input_size))
