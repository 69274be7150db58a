"""Models whose layers differ from each other, in kind or in format."""

import json

import pytest

from tilefit.tuner.engines.model_bench.config import prepare_model
from tilefit.tuner.workloads import select
from tilefit.tuner.workloads.models.layouts import parts_of
from tilefit.tuner.workloads.models.parts import Experts, Linear, Split
from tilefit.tuner.workloads.models.source import load_config

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
COMMON = {
    "num_hidden_layers": 4,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 512,
    "quantization_config": FP8,
}
LATENT = {"q_lora_rank": 256, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
OWN_FIELDS = {
    "deepseek_v4": {
        "q_lora_rank": 256,
        "head_dim": 512,
        "compress_ratios": [0, 4, 128, 4, 0],
        "index_n_heads": 6,
        "index_head_dim": 128,
        "o_groups": 8,
        "o_lora_rank": 384,
        "n_shared_experts": 1,
        "expert_dtype": "fp8",
    },
    "gemma4": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "per_layer_config": {"1": {"head_dim": 256}, "3": {"head_dim": 256}},
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 0,
    },
    "gpt_oss": {},
    "kimi_linear": {
        **LATENT,
        "linear_attn_config": {"kda_layers": [1, 2, 4], "full_attn_layers": [3], "num_heads": 8, "head_dim": 128},
        "routed_expert_hidden_size": 256,
    },
    "minimax_m3": {
        "dense_intermediate_size": 4096,
        "moe_layer_freq": [0, 1, 1, 1],
        "sparse_attention_config": {
            "sparse_attention_freq": [0, 1, 1, 1],
            "sparse_num_index_heads": 2,
            "sparse_index_dim": 128,
        },
    },
    "nemotron_h": {
        "num_hidden_layers": None,
        "hybrid_override_pattern": "M*-E",
        "mamba_num_heads": 32,
        "mamba_head_dim": 64,
        "n_groups": 8,
        "ssm_state_size": 128,
        "moe_shared_expert_intermediate_size": 1536,
    },
}


@pytest.fixture
def saved(tmp_path):
    def saved(model_type, **fields):
        config = COMMON | OWN_FIELDS[model_type] | {"model_type": model_type} | fields
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    return saved


def layers_of(folder, tp=1):
    return parts_of(load_config(folder), Split.of(tp, 1, 1))


def linears(parts):
    return {part.name: (sum(n for _, n in part.outputs), part.k) for part in parts if isinstance(part, Linear)}


def products(folder):
    jobs = select(model=folder, batch_sizes=[1])
    return {(job.op, job.problem.n, job.problem.k): job.count for job in jobs if job.op.endswith("_mm")}


@pytest.mark.parametrize(
    ("model_type", "layer", "expected"),
    [
        ("deepseek_v4", 1, {"fused_wqa_wkv": (768, 1024), "wq_b": (2048, 256), "wo_b": (1024, 768)}),
        ("deepseek_v4", 1, {"indexer.wq_b": (768, 256), "shared_down_proj": (1024, 128)}),
        ("gemma4", 0, {"qkv_proj": (768, 1024), "o_proj": (1024, 512)}),
        ("gemma4", 3, {"q_proj": (1024, 1024), "o_proj": (1024, 1024)}),
        ("kimi_linear", 0, {"qkv_proj": (768, 1024), "o_proj": (1024, 256), "routed_expert_up_proj": (1024, 256)}),
        ("kimi_linear", 2, {"q_b_proj": (768, 256), "o_proj": (1024, 512)}),
        ("minimax_m3", 0, {"qkv_proj": (768, 1024), "gate_up_proj": (2048, 1024)}),
        ("minimax_m3", 1, {"qkv_proj": (1024, 1024), "shared_gate_up_proj": (1024, 1024)}),
        ("nemotron_h", 0, {"in_proj": (1544, 1024), "out_proj": (1024, 512)}),
        ("nemotron_h", 2, {"up_proj": (512, 1024), "down_proj": (1024, 512)}),
    ],
)
def test_what_one_of_four_ranks_holds(saved, model_type, layer, expected):
    found = linears(layers_of(saved(model_type), tp=4)[layer])
    assert {name: found[name] for name in expected} == expected


def test_experts_in_fewer_dimensions_than_the_model(saved):
    (experts,) = (part for part in layers_of(saved("kimi_linear"), tp=4)[0] if isinstance(part, Experts))
    assert (experts.hidden, experts.width) == (256, 128)


def test_ungated_experts_have_half_the_first_product_and_no_fused_call(saved):
    jobs = select(model=saved("nemotron_h"), batch_sizes=[1])
    grouped = {(job.problem.n, job.problem.k): job.count for job in jobs if job.op.startswith("grouped")}
    assert grouped == {(512, 1024): 1, (1024, 512): 1}
    assert "fused_experts" not in {job.op for job in jobs}


def mixed(**algorithms):
    layers = {
        f"backbone.layers.{name}": {"quant_algo": algorithm}
        for algorithm, names in algorithms.items()
        for name in names
    }
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def test_mixed_precision_gives_each_module_its_own_format(saved, caplog):
    formats = mixed(FP8=["0.mixer.out_proj"], FP8_PB_WO=["2.mixer.up_proj"], MXFP8=["3.mixer.experts.0.up_proj"])
    assert products(saved("nemotron_h", quantization_config=formats)) == {
        ("cutlass_scaled_mm", 1024, 2048): 1,
        ("fp8_blockwise_scaled_mm", 2048, 1024): 1,
    }
    assert "the modules in MXFP8 are left out" in caplog.text


def test_deepseek_v4s_experts_have_a_format_of_their_own(saved):
    with_experts = products(saved("deepseek_v4"))
    assert with_experts["grouped_fp8_blockwise_mm", 1024, 512] == 4
    dense = {key: count for key, count in with_experts.items() if not key[0].startswith("grouped")}
    in_fp4 = saved("deepseek_v4", expert_dtype="fp4")
    assert products(in_fp4) == dense
    assert [(job.problem.quant, job.count) for job in four_bit_experts(in_fp4)] == [("mxfp4", 4)]


def four_bit_experts(folder, **options):
    return [job for job in select(model=folder, batch_sizes=[1], **options) if job.op == "fused_experts_4bit"]


@pytest.mark.parametrize(
    ("model_type", "fields", "activation"),
    [
        ("gpt_oss", {}, "swigluoai"),
        ("deepseek_v4", {}, "silu"),
        ("minimax_m3", {}, "swigluoai_uninterleave"),
        ("nemotron_h", {}, "relu2_no_mul"),
        ("gemma4", {"enable_moe_block": True}, "gelu_tanh"),
    ],
)
def test_4bit_experts_have_their_familys_activation_and_bias(saved, model_type, fields, activation):
    (job,) = four_bit_experts(saved(model_type, **fields), quant="nvfp4")
    assert (job.problem.activation, job.problem.bias) == (activation, model_type == "gpt_oss")


def test_fp4_experts_with_an_activation_that_we_lack_run_one_product_each(saved):
    folder = saved("kimi_linear", hidden_act="situ", quantization_config={"format": "mxfp4-pack-quantized"})
    assert not four_bit_experts(folder)
    jobs = select("fp4_w4a16_gemm", model=folder, batch_sizes=[1])
    assert {(job.problem.n, job.problem.k): job.count for job in jobs} == {(1024, 256): 4 * 2, (256, 512): 4 * 2}


@pytest.mark.parametrize(
    ("model_type", "fields", "message"),
    [
        ("deepseek_v4", {"expert_dtype": None}, "expert_dtype is missing, and may be fp4 or fp8"),
        ("deepseek_v4", {"compress_ratios": [0, 4, 8, 4]}, "compress_ratios is"),
        ("nemotron_h", {"hybrid_override_pattern": "M*X"}, "hybrid_override_pattern is"),
        ("nemotron_h", {"layers_block_type": []}, "a block type for each of 1 to"),
        ("nemotron_h", {"layers_block_type": ["mamba", "hybrid"]}, "layers_block_type is"),
        ("nemotron_h", {"quantization_config": mixed()}, "quantized_layers is"),
        ("nemotron_h", {"quantization_config": mixed(W4A8_AWQ=["0.mixer.in_proj"])}, "quant_algo is 'W4A8_AWQ'"),
    ],
)
def test_what_is_refused(saved, model_type, fields, message):
    with pytest.raises(ValueError, match=message):
        select(model=saved(model_type, **fields))


@pytest.mark.parametrize(
    ("model_type", "engine"), [("deepseek_v4", "vllm"), ("kimi_linear", "vllm"), ("gemma4", "sglang")]
)
def test_a_plugins_launches_are_not_guessed(saved, model_type, engine):
    with pytest.raises(ValueError, match=f"launches for {model_type} is not known"):
        select(model=saved(model_type), engine=engine)


@pytest.mark.parametrize("kept", [1, 2, 3, 4])
@pytest.mark.parametrize("model_type", OWN_FIELDS)
def test_a_cut_model_has_the_first_layers(saved, model_type, kept):
    folder = saved(model_type)
    whole = layers_of(folder)
    (folder / "config.json").write_text(json.dumps(prepare_model(str(folder), kept, None).config))
    assert layers_of(folder) == whole[:kept]


def test_another_familys_block_types_are_cut_but_not_read(tmp_path):
    config = COMMON | {"model_type": "zamba2", "layers_block_type": ["mamba", "hybrid", "mamba", "hybrid"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = prepare_model(str(tmp_path), 2, None)
    assert (model.layers, model.config["layers_block_type"]) == (2, ["mamba", "hybrid"])
