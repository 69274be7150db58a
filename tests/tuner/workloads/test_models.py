"""Expected sizes are worked out from the models' published dimensions, as `(n, k)`."""

import json

import huggingface_hub
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilefit.kernels.core.device import Device
from tilefit.tuner.workloads import select
from tilefit.tuner.workloads.models.presets import PRESETS

LLAMA, DEEPSEEK, QWEN_MOE = (PRESETS[name] for name in ("llama-3.1-8b", "deepseek-v3", "qwen3-30b-a3b-fp8"))
LLAMA_SHAPES = {(6144, 4096): 32, (4096, 4096): 32, (28672, 4096): 32, (4096, 14336): 32}
GROUP_QUANT = "sgl_per_token_group_quant_8bit"


@pytest.fixture
def jobs_of(tmp_path):
    def jobs_of(config, tokens=1, **options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return select(model=tmp_path, batch_sizes=[tokens], **options)

    return jobs_of


def counts(jobs, op, keys="n k"):
    return {tuple(getattr(job.problem, key) for key in keys.split()): job.count for job in jobs if job.op == op}


def quantized(config, **quantization):
    return config | {"quantization_config": quantization}


def compressed(weights, activations, **more):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return quantized(LLAMA, quant_method="compressed-tensors", config_groups={"group_0": group}, **more)


FP8_CHANNEL = {"type": "float", "num_bits": 8, "strategy": "channel"}
FP8_TOKEN = {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True}
INT8_CHANNEL, INT8_TOKEN = FP8_CHANNEL | {"type": "int"}, FP8_TOKEN | {"type": "int"}


def test_deepseek_v3_on_eight_gpus(jobs_of):
    jobs = jobs_of(DEEPSEEK, tokens=4, tp=8)
    attention = {(2112, 7168): 61, (3072, 1536): 61, (4096, 512): 0, (7168, 2048): 61}
    dense, shared = {(4608, 7168): 3, (7168, 2304): 3}, {(512, 7168): 58, (7168, 256): 58}
    assert counts(jobs, "fp8_blockwise_scaled_mm") == attention | dense | shared
    assert counts(jobs, "bmm_fp8", "batch m n k") == {(16, 4, 512, 128): 61, (16, 4, 128, 512): 61}
    assert counts(jobs, "concat_and_cache_mla", "k rope cache") == {(576, 64, "auto"): 61}
    assert counts(jobs, "dsv3_router_gemm") == {(256, 7168): 58}
    assert counts(jobs, "fused_experts", "m n k experts topk quant") == {(4, 256, 7168, 256, 8, "fp8-block"): 58}
    assert counts(jobs, "grouped_fp8_blockwise_mm", "m n k") == {(32, 512, 7168): 0, (32, 7168, 256): 0}
    assert counts(jobs, GROUP_QUANT, "m k fused") == {
        **{(4, k, False): count for k, count in {7168: 122, 1536: 61, 512: 0, 2048: 61, 2304: 3, 256: 58}.items()},
        (32, 256, True): 0,
    }
    assert {job.problem.scales for job in jobs if job.op == GROUP_QUANT} == {"column"}


def test_data_parallel_attention_and_expert_parallelism(jobs_of):
    jobs = jobs_of(DEEPSEEK, tokens=64, tp=16, dp=8, ep=8)
    assert {(12288, 1536), (16384, 512), (7168, 8192), (2304, 7168)} <= counts(jobs, "fp8_blockwise_scaled_mm").keys()
    assert counts(jobs, "fused_experts", "m n experts ep") == {(64, 1024, 32, 8): 58}
    assert counts(jobs, "grouped_fp8_blockwise_mm", "m n k experts masked") == {
        (64, 2048, 7168, 32, True): 0,
        (64, 7168, 1024, 32, True): 0,
    }


def test_latent_attention_without_compressed_queries(jobs_of):
    sizes = {"hidden_size": 2048, "num_attention_heads": 16, "moe_intermediate_size": 1408, "intermediate_size": 10944}
    lite = DEEPSEEK | sizes | {"q_lora_rank": None, "n_shared_experts": 2}
    shapes = counts(jobs_of(lite, quant="fp8"), "fp8_scaled_mm").keys()
    attention = {(3072, 2048), (576, 2048), (4096, 512), (2048, 2048)}
    assert shapes == attention | {(21888, 2048), (2048, 10944), (5632, 2048), (2048, 2816)}


@pytest.mark.parametrize(("tp", "qkv", "o"), [(1, 5120, 4096), (2, 2560, 2048), (4, 1280, 1024), (8, 768, 512)])
def test_explicit_head_size_and_replicated_kv_heads(jobs_of, tp, qkv, o):
    jobs = jobs_of(QWEN_MOE, tp=tp, ep=tp)
    assert counts(jobs, "fp8_blockwise_scaled_mm") == {(qkv, 2048): 48, (2048, o): 48}
    assert counts(jobs, "fused_experts", "n experts") == {(768, 128 // tp): 48}


def test_a_split_through_an_experts_block_is_reported(jobs_of, caplog):
    jobs = jobs_of(QWEN_MOE, tp=4)
    assert "moe_intermediate_size leaves a rank 192 columns" in caplog.text
    assert not counts(jobs, "fused_experts")


@pytest.mark.parametrize(
    ("config", "quant", "product", "activations"),
    [
        (LLAMA, None, "dsv3_fused_a_gemm", None),
        (LLAMA, "FP8", "fp8_scaled_mm", "sgl_per_token_quant_fp8"),
        (LLAMA, "fp8_block", "fp8_blockwise_scaled_mm", GROUP_QUANT),
        (LLAMA, "int8", "int8_scaled_mm", GROUP_QUANT),
        (LLAMA, "gptq", "gptq_gemm", None),
        (LLAMA, "qserve", "qserve_w4a8_per_group_gemm", GROUP_QUANT),
        (LLAMA, "qserve-channel", "qserve_w4a8_per_chn_gemm", GROUP_QUANT),
        (quantized(LLAMA, quant_method="bitsandbytes"), "awq", "awq_gemm", None),
        (quantized(LLAMA, quant_method="awq", bits=4, group_size=128, version="GEMM"), None, "awq_gemm", None),
        (quantized(LLAMA, quant_method="fp8"), None, "fp8_scaled_mm", "sgl_per_token_quant_fp8"),
        (quantized(LLAMA, quant_method="fp8", activation_scheme="static"), None, "cutlass_scaled_mm", None),
        (quantized(LLAMA, quant_algo="FP8"), None, "cutlass_scaled_mm", None),
        (compressed(FP8_CHANNEL, FP8_TOKEN, ignore=["lm_head"]), None, "fp8_scaled_mm", "sgl_per_token_quant_fp8"),
        (compressed(INT8_CHANNEL, INT8_TOKEN), None, "int8_scaled_mm", GROUP_QUANT),
        (compressed({"type": "int", "num_bits": 4, "group_size": 128}, None), None, "gptq_gemm", None),
        (
            compressed(FP8_CHANNEL | {"strategy": "block", "block_structure": [128, 128]}, FP8_TOKEN),
            *(None, "fp8_blockwise_scaled_mm", GROUP_QUANT),
        ),
    ],
)
def test_formats(jobs_of, config, quant, product, activations):
    jobs = jobs_of(config, quant=quant)
    assert {job.op for job in jobs} == {product, activations} - {None}
    assert counts(jobs, product) == LLAMA_SHAPES
    assert counts(jobs, activations, "k") == ({(4096,): 96, (14336,): 32} if activations else {})


@pytest.mark.parametrize(
    ("fields", "stored", "by_vllm", "by_sglang"),
    [
        ({"attention_bias": True}, "qkv o", "qkv o", "qkv o"),
        ({"mlp_bias": True}, "up down", "up down", ""),
        ({"bias": True}, "", "", "qkv o"),
        ({"model_type": "glm4"}, "qkv", "qkv", "qkv"),
        ({"model_type": "glm4", "attention_bias": False}, "", "", ""),
        ({"model_type": "qwen2", "attention_bias": True, "qkv_bias": False}, "qkv", "qkv", "qkv"),
        ({"model_type": "qwen3", "attention_bias": True}, "qkv o", "qkv", "qkv o"),
        ({"model_type": "ernie4_5", "use_bias": True}, "qkv o up down", "qkv o up down", "qkv o"),
        ({"model_type": "granite", "attention_bias": True, "mlp_bias": True}, "qkv o up down", "qkv o up down", ""),
        ({"model_type": "cohere", "attention_bias": True}, "qkv o", "", ""),
        ({"model_type": "mistral", "attention_bias": True}, "", "qkv o", "qkv o"),
        ({"model_type": "phimoe", "num_local_experts": 8, "num_experts_per_tok": 2}, "", "qkv o", ""),
    ],
)
def test_biases(jobs_of, fields, stored, by_vllm, by_sglang):
    names = dict(zip(LLAMA_SHAPES, ("qkv", "o", "up", "down"), strict=True))
    for engine, expected in (None, stored), ("vllm", by_vllm), ("sglang", by_sglang):
        jobs = jobs_of(LLAMA | fields, quant="fp8", engine=engine)
        found = counts(jobs, "cutlass_scaled_mm" if engine else "fp8_scaled_mm", "n k bias")
        assert [names[n, k] for n, k, bias in found if bias] == expected.split(), engine


def test_a_warm_up_for_many_tokens_reaches_the_layers_that_are_ours_at_few(monkeypatch):
    monkeypatch.setenv("TILEFIT_ENABLE", "linear")
    jobs = select(model="qwen2.5-7b", engine="sglang", batch_sizes=[4, 8192])
    qkv = [job for job in jobs if job.problem.bias]
    assert [(job.op, job.problem[:3], job.count) for job in qkv] == [
        ("linear", (4, 4608, 3584), 28),
        ("linear", (64, 4608, 3584), 0),
    ]


def test_gptq_options_and_their_exceptions(jobs_of):
    dynamic = {r"-:.*\.o_proj": {}, r"+:.*\.0\..*down_proj": {"bits": 8, "group_size": -1}}
    jobs = jobs_of(quantized(LLAMA, quant_method="gptq", bits=3, group_size=64, desc_act=True, dynamic=dynamic))
    assert counts(jobs, "gptq_gemm", "n bits group act_order") == {
        (6144, 3, 64, True): 32,
        (28672, 3, 64, True): 32,
        (4096, 3, 64, True): 31,
        (4096, 8, 14336, False): 1,
    }


@pytest.mark.parametrize(
    ("ignore", "changed"),
    [
        (["gate", "model.layers.0.mlp.gate", "re:.*mlp.gate$", "lm_head"], {}),
        (["model.layers.1.mlp.down_proj"], {(4096, 14336): 31}),
        (["model.layers.1"], {}),
        (["re:.*self_attn.*"], {(6144, 4096): 0, (4096, 4096): 0}),
        ([r"re:model.layers.2\d?.self_attn.o_proj"], {(4096, 4096): 21}),
    ],
)
def test_ignored_modules(jobs_of, ignore, changed):
    expected = {shape: count for shape, count in (LLAMA_SHAPES | changed).items() if count}
    assert counts(jobs_of(compressed(FP8_CHANNEL, FP8_TOKEN, ignore=ignore)), "fp8_scaled_mm") == expected


def test_a_wrapped_language_model(jobs_of):
    wrapper = {"model_type": "llava", "hidden_size": 1, "text_config": LLAMA, "torch_dtype": "float16"}
    jobs = jobs_of(quantized(wrapper, quant_method="fp8", ignored_layers=["language_model.model.layers.0"]))
    assert counts(jobs, "fp8_scaled_mm", "n k out") == {(*shape, "fp16"): 31 for shape in LLAMA_SHAPES}


def test_experts_in_other_formats(jobs_of):
    mixtral = PRESETS["mixtral-8x7b"]
    assert counts(jobs_of(mixtral, tp=2), "grouped_mm", "m n k") == {(2, 14336, 4096): 0, (2, 4096, 7168): 0}
    assert counts(jobs_of(mixtral, quant="fp8"), "fused_experts", "n quant") == {(14336, "fp8"): 32}
    int8 = jobs_of(mixtral, tokens=8, quant="int8")
    assert counts(int8, "npu_grouped_matmul", "m n k") == {(16, 28672, 4096): 32, (16, 4096, 14336): 32}
    assert counts(int8, "swiglu_quant", "m k") == {(16, 14336): 32}
    awq = jobs_of(mixtral, tokens=64, quant="awq")
    assert counts(awq, "fused_experts_4bit", "m n k") == {(64, 14336, 4096): 32}
    assert counts(awq, "awq_gemm", "m n k")[16, 28672, 4096] == 0


@pytest.mark.parametrize("preset", PRESETS)
def test_presets_run_at_the_default_batch_sizes(preset):
    jobs = select(model=preset.upper(), tp=2)
    assert {job.problem.m for job in jobs} >= {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192}
    assert len({(job.kernel, job.problem) for job in jobs}) == len(jobs)


@pytest.mark.parametrize(
    "quant", ["none", "fp8", "fp8-block", "fp8-tensor", "int8", "awq", "gptq", "qserve", "qserve-channel"]
)
def test_every_problem_has_a_config_that_an_h100_can_launch(quant):
    h100 = Device("h100", 90, 132)
    for job in select(model="deepseek-v3", tp=8, ep=2, quant=quant, batch_sizes=[1, 8192]):
        portable = job.kernel.heuristics(job.problem, h100)[-1]
        assert job.kernel.validated(job.problem, portable, h100), str(job)


def without(config, key):
    return {name: value for name, value in config.items() if name != key}


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (LLAMA, {"tp": 3}, r"num_attention_heads is 32, which cannot be split 3 ways \(--tp 3\)"),
        (LLAMA | {"num_attention_heads": 48, "head_dim": 64}, {"tp": 3}, "num_key_value_heads is 8"),
        (LLAMA | {"intermediate_size": 14335}, {"tp": 2}, "intermediate_size is 14335"),
        (LLAMA, {"tp": 32, "quant": "awq"}, "intermediate_size leaves a rank 448 inputs"),
        (LLAMA, {"tp": 2, "ep": 2}, "needs routed experts"),
        (LLAMA, {"quant": "fp4"}, "--quant must be one of"),
        (DEEPSEEK, {"tp": 8, "dp": 3}, "--dp 3 must divide --tp 8"),
        (DEEPSEEK, {"tp": 0}, "--tp must be at least 1"),
        (DEEPSEEK | {"n_routed_experts": 252}, {"tp": 8, "ep": 8}, "n_routed_experts is 252"),
        (without(DEEPSEEK, "q_lora_rank"), {}, "q_lora_rank is missing"),
        (without(DEEPSEEK, "first_k_dense_replace"), {}, "first_k_dense_replace is missing"),
        (without(QWEN_MOE, "num_key_value_heads"), {}, "num_key_value_heads is missing"),
        ({"text_config": without(LLAMA, "hidden_size")}, {}, "text_config.hidden_size is missing"),
        (LLAMA | {"hidden_size": "wide"}, {}, "hidden_size must be a whole number"),
        (LLAMA | {"num_hidden_layers": 10**9}, {}, "num_hidden_layers .* limit of 1,024"),
        (LLAMA | {"model_type": "mamba"}, {}, "model_type is 'mamba', whose layout is unknown"),
        (without(LLAMA, "model_type"), {}, "model_type is missing"),
        (LLAMA | {"num_experts": 8}, {}, "num_experts is set"),
        (LLAMA | {"layer_types": ["mamba"] * 32}, {}, "layer_types is"),
        (quantized(LLAMA, quant_method="hqq"), {}, "quantization_config.quant_method is 'hqq'"),
        (quantized(LLAMA, quant_method="fp8", weight_block_size=[64, 64]), {}, "weight_block_size is"),
        (compressed(FP8_CHANNEL, FP8_TOKEN, ignore=["re:("]), {}, "ignore has the bad pattern"),
        (quantized(LLAMA, quant_algo="MXFP8"), {}, "quantization_config gives only MXFP8"),
        (compressed(INT8_CHANNEL, INT8_TOKEN | {"symmetric": False}), {}, "input_activations.symmetric is False"),
        (compressed(FP8_CHANNEL | {"num_bits": 4}, FP8_TOKEN), {}, "weights.num_bits is 4"),
        ([LLAMA], {}, "not a model's config.json"),
    ],
)
def test_refusals_name_the_field(jobs_of, config, options, message):
    with pytest.raises(ValueError, match=message):
        jobs_of(config, **options)


ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 300) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
)


@given(st.sampled_from([*DEEPSEEK, "layer_types", "text_config", "head_dim"]), ANYTHING)
def test_any_value_of_a_field_gives_jobs_or_a_message(jobs_of, key, value):
    for config in (DEEPSEEK, QWEN_MOE):
        try:
            assert any(job.count > 0 for job in jobs_of(config | {"num_hidden_layers": 4, key: value}))
        except ValueError as error:
            assert str(error)


def test_hub_ids(tmp_path, monkeypatch):
    def download(repository, name, revision):
        if (repository, name, revision) != ("lab/model-8B", "config.json", "v2"):
            raise ConnectionError("404 Client Error")
        (tmp_path / name).write_text(json.dumps(LLAMA), encoding="utf-8-sig")
        return str(tmp_path / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert counts(select(model="lab/model-8B@v2", quant="fp8", batch_sizes=[1]), "fp8_scaled_mm") == LLAMA_SHAPES
    with pytest.raises(FileNotFoundError, match=r"lab/other is not a local path, and the hub .* 404"):
        select(model="lab/other")
    for mistyped in ("models/absent.json", "llama-9", "./absent/folder"):
        with pytest.raises(FileNotFoundError, match="or a preset: deepseek-v3"):
            select(model=mistyped)
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        select(model=tmp_path.parent)
