"""Each family's layout, against the modules that `transformers` builds from the same config."""

import json
import re
from collections import Counter

import pytest
import torch

from tilefit.tuner.workloads.models.families import FAMILIES
from tilefit.tuner.workloads.models.layouts import parts_of
from tilefit.tuner.workloads.models.parts import Experts, Linear, Split
from tilefit.tuner.workloads.models.source import load_config

transformers = pytest.importorskip("transformers")

NOT_QUANTIZED = re.compile(r"(^|\.)(router(\.proj)?|gate|shared_expert_gate|in_proj_(a|b|ba)|weights_proj)$")
# Products of transformers that a listing names among what it leaves out.
UNLISTED = re.compile(r"compressor\.(indexer\.)?(kv|gate)_proj$|\.(o_a|[fg]_[ab]|b)_proj$")
# transformers renames these modules when it loads a checkpoint.
RENAMED = {
    "deepseek_v4": {
        "attn.indexer.wq_b": "attn.compressor.indexer.q_b_proj",
        r"w([qo])_([ab])": r"\1_\2_proj",
        "wkv": "kv_proj",
        "w1": "gate_proj",
        "w3": "up_proj",
        "w2": "down_proj",
        "attn": "self_attn",
        "ffn": "mlp",
    },
    "kimi_linear": {"block_sparse_moe": "mlp"},
    "minimax_m3_vl": {"block_sparse_moe": "mlp", "(gate|up)_proj": "gate_up_proj", "index_([qk])": r"indexer.\1"},
}
OPTIONS = {
    "gemma4": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 2,
        "moe_intermediate_size": 704,
    },
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "minimax_m3_vl": {
        "layer_types": ["full_attention", "minimax_m3_sparse"] * 2,
        "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    },
    "nemotron_h": {"moe_latent_size": 1024},
    "llama4": {"interleave_moe_layer_step": 2},
    "qwen2_moe": {"decoder_sparse_step": 2, "mlp_only_layers": [3]},
    "deepseek_v2": {"q_lora_rank": None, "first_k_dense_replace": 1, "num_experts_per_tok": 6},
    "ministral": {"head_dim": 128},
    "glm4_moe": {"head_dim": 128},
    "glm4v_moe": {"head_dim": 128},
    "exaone4": {"sliding_window_pattern": 2},
}
BIAS_FIELDS = "attention_bias", "mlp_bias", "qkv_bias", "use_bias", "bias"
BIASES = [{}, dict.fromkeys(BIAS_FIELDS, False), *({key: True} for key in BIAS_FIELDS)]


@pytest.mark.parametrize("biases", BIASES, ids=["default", "none", *BIAS_FIELDS])
@pytest.mark.parametrize("model_type", sorted(FAMILIES.keys() - {"deepseek", "kimi_k2"}))
def test_layers_have_the_weights_that_transformers_gives_them(model_type, biases, tmp_path):
    names = [name for name in (f"{model_type}_text", model_type) if name in transformers.CONFIG_MAPPING]
    if not names:
        pytest.skip("this release of transformers lacks the model")
    config = transformers.AutoConfig.for_model(names[0], num_hidden_layers=4, **OPTIONS.get(model_type, {}), **biases)
    written = {key: value for key, value in config.to_dict().items() if key not in BIAS_FIELDS} | biases
    (tmp_path / "config.json").write_text(json.dumps(written))
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)

    for layer, parts in zip(model.layers, parts_of(load_config(tmp_path), Split.of(1, 1, 1)), strict=True):
        ours = Counter()
        for part in parts:
            for module, width in part.outputs if isinstance(part, Linear) and part.in_layer else ():
                for stored, loaded in RENAMED.get(model_type, {}).items():
                    module = re.sub(stored, loaded, module)
                ours[module, part.k, part.bias] += width
        linears = {name: each for name, each in layer.named_modules() if isinstance(each, torch.nn.Linear)}
        theirs = {(name, each.in_features, each.bias is not None): each.out_features for name, each in linears.items()}
        listed = [key for key in theirs if not (NOT_QUANTIZED.search(key[0]) or UNLISTED.search(key[0]))]
        assert ours == {key: theirs[key] for key in listed}
        stacked = [
            each.numel() for name, each in layer.named_parameters() if re.search(r"\bexperts\..*(?<!bias)$", name)
        ]
        routed = [part for part in parts if isinstance(part, Experts)]
        assert sum(stacked) == sum((2 + each.gated) * each.total * each.width * each.hidden for each in routed)
