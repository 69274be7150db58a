"""Formats and lists of unquantized modules, as vLLM 0.35 and SGLang 0.5 read them."""

import json
from collections import Counter

import huggingface_hub
import pytest
import torch
from huggingface_hub.utils import EntryNotFoundError, LocalEntryNotFoundError

from tilefit import kernels
from tilefit.tuner.engines.model_bench.config import prepare_model
from tilefit.tuner.workloads import select
from tilefit.tuner.workloads.models.presets import PRESETS

DENSE = PRESETS["llama-3.1-8b"] | {"num_hidden_layers": 12}
SPARSE = PRESETS["qwen3-30b-a3b"] | {"num_hidden_layers": 12}
LATENT = PRESETS["deepseek-v3"] | {"num_hidden_layers": 12}
QKV, OUT, GATE_UP, DOWN = SHAPES = (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8"}


def compressed(**groups):
    return {"quant_method": "compressed-tensors", "config_groups": groups}


def modelopt_file(algorithm, **more):
    return {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm, **more}}


CHANNEL, INT4 = compressed(FP8_DYNAMIC=["Linear"]), compressed(W4A16=["Linear"])
ZEROS = {"format": "dense", "sparsity_structure": "unstructured", "targets": ["Linear"]}
TWO_OF_FOUR = ZEROS | {"sparsity_structure": "2:4"}


@pytest.fixture
def listed(tmp_path):
    def listed(config, quantization=None, **options):
        more = {"quantization_config": quantization} if quantization else {}
        (tmp_path / "config.json").write_text(json.dumps(config | more))
        return select(model=tmp_path, batch_sizes=[1], **options)

    return listed


def products(jobs):
    """The calls on each shape of weights. A gated product has two channels for each column of its output."""
    counts = Counter()
    for job in (job for job in jobs if job.op.endswith(("_mm", "_gemm"))):
        counts[job.problem.n * (2 if job.op.startswith("gated_") else 1), job.problem.k] += job.count
    return counts


def ops(jobs):
    return {job.op for job in jobs if "quant" not in job.op}


@pytest.mark.parametrize(
    ("quantization", "op"),
    [
        (MODELOPT | {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, "fp8_scaled_mm"),
        (MODELOPT | {"quant_algo": "fp8_pb_wo"}, "fp8_blockwise_scaled_mm"),
        (modelopt_file("FP8"), "cutlass_scaled_mm"),
        (modelopt_file(None, kv_cache_quant_algo="FP8"), "dsv3_fused_a_gemm"),
        (CHANNEL, "fp8_scaled_mm"),
        (compressed(FP8=["Linear"]), "cutlass_scaled_mm"),
        (compressed(FP8_BLOCK=["Linear"]), "fp8_blockwise_scaled_mm"),
        (compressed(W8A8=["Linear"]), "int8_scaled_mm"),
        (compressed(W4A16=["Linear"], cache={"targets": ["LlamaAttention"]}), "gptq_gemm"),
        (CHANNEL | {"quant_method": "compressed_tensors"}, "fp8_scaled_mm"),
        ({"quant_method": "w8a8_int8"}, "int8_scaled_mm"),
        ({"quant_method": "w8a8_fp8"}, "fp8_scaled_mm"),
        (compressed(MXFP4=["Linear"]), "fp4_w4a16_gemm"),
        (MODELOPT | {"quant_algo": "NVFP4"}, "fp4_w4a16_gemm"),
        (GPTQ | {"checkpoint_format": "gptq_v2"}, "gptq_gemm"),
        (AWQ | {"quant_method": "awq_marlin"}, "awq_gemm"),
    ],
)
def test_formats(listed, quantization, op):
    jobs = listed(DENSE, quantization)
    assert (ops(jobs), products(jobs)) == ({op}, dict.fromkeys(SHAPES, 12))


@pytest.mark.parametrize(
    ("quantization", "expected"),
    [
        ({"quant_method": "mxfp4"}, ("mxfp4", 32, False)),
        (compressed(NVFP4=["Linear"]), ("nvfp4", 32, False)),
        (INT4, ("int4", 128, False)),
        (compressed(own={"weights": {"num_bits": 4, "group_size": 32, "symmetric": False}}), ("int4", 32, True)),
        (AWQ, ("int4", 128, True)),
        (GPTQ | {"group_size": 64, "sym": False}, ("int4", 64, True)),
        (GPTQ | {"desc_act": True}, None),
        (GPTQ | {"group_size": -1}, None),
        (GPTQ | {"bits": 8}, None),
    ],
)
def test_which_4bit_experts_are_one_call(listed, quantization, expected):
    jobs = listed(SPARSE, quantization)
    fused = [job.problem for job in jobs if "experts" in job.op]
    assert [(each.quant, each.group, each.zeros) for each in fused] == ([expected] if expected else [])
    assert all((each.n, each.k, each.experts, each.topk) == (768, 2048, 128, 8) for each in fused)
    assert products(jobs).get((2048, 768), 0) == (0 if expected else 12 * 8)


def test_a_ranks_share_of_fp4_experts_is_padded(listed):
    wide = SPARSE | {"moe_intermediate_size": 2880}
    assert [job.problem.n for job in listed(wide, quant="mxfp4", tp=8) if "experts" in job.op] == [384]
    assert [job.problem.n for job in listed(wide, quant="nvfp4", tp=4) if "experts" in job.op] == [736]
    with pytest.raises(ValueError, match="moe_intermediate_size leaves a rank 360 inputs"):
        listed(wide, quant="nvfp4", tp=8)


@pytest.mark.parametrize(
    ("quantization", "engine", "message"),
    [
        (compressed(W4A8=["Linear"]), None, "config_groups.W4A8 is not one of the presets"),
        (compressed(MXFP8=["Linear"]), None, "quantization_config gives only MXFP8"),
        (FP8 | {"store_dtype": "mxfp4"}, None, "store_dtype is 'mxfp4'"),
        (GPTQ | {"is_marlin_format": True}, None, "is_marlin_format is True"),
        (GPTQ | {"format": "marlin"}, None, "format is 'marlin'"),
        (INT4 | {"format": "marlin-24"}, None, "quantization_config.format is 'marlin-24'"),
        (compressed(own={"format": "marlin-24", "weights": {"num_bits": 4}}), None, "own.format is 'marlin-24'"),
        (INT4 | {"sparsity_config": {"format": "sparse-24-bitmask"}}, None, "format is 'sparse-24-bitmask'"),
        (CHANNEL | {"sparsity_config": ZEROS | {"format": "sparse-bitmask"}}, "sglang", "format is 'sparse-bitmask'"),
        (CHANNEL | {"sparsity_config": TWO_OF_FOUR}, None, "sparsity_structure is 2:4"),
        (CHANNEL | {"sparsity_config": ZEROS}, "vllm", "sparsity_config.targets is .* empty for vLLM"),
        (compressed(FP8=["re:vision.*"]), None, "leaves every module out"),
        ({"quant_method": "w8a8_int8"}, "vllm", "w8a8_int8, which vllm does not load"),
        (modelopt_file("FP8_PB_WO"), "sglang", "must be FP8 for SGLang"),
        (CHANNEL | {"ignore": ["re:.*k_proj"]}, "vllm", "layer 0 has .* in different formats, but vLLM fuses them"),
    ],
)
def test_refusals(listed, quantization, engine, message):
    with pytest.raises(ValueError, match=message):
        listed(SPARSE, quantization, engine=engine)


def test_a_model_with_no_layer_in_the_enabled_families_is_refused(listed, monkeypatch):
    monkeypatch.setenv("TILEFIT_ENABLE", "products")
    with pytest.raises(ValueError, match=r"launches nothing, .*: MXFP4 and NVFP4 linear layers .*lacks fp4"):
        listed(SPARSE, compressed(NVFP4=["Linear"]), engine="sglang")


@pytest.mark.parametrize(
    ("quantization", "sparsity", "engines"),
    [
        (CHANNEL | {"format": "float-quantized"}, {}, (None, "vllm", "sglang")),
        (CHANNEL, None, (None, "vllm", "sglang")),
        (CHANNEL, TWO_OF_FOUR | {"targets": []}, (None, "vllm", "sglang")),
        (CHANNEL, ZEROS, (None, "sglang")),
        (INT4 | {"format": "pack-quantized"}, TWO_OF_FOUR, (None, "sglang")),
    ],
)
def test_zeros_among_dense_weights_change_nothing(listed, quantization, sparsity, engines):
    for engine in engines:
        jobs = listed(DENSE, quantization | {"sparsity_config": sparsity}, engine=engine)
        assert products(jobs) == dict.fromkeys(SHAPES, 12)


LAYER = dict.fromkeys(SHAPES, 1)


@pytest.mark.parametrize(
    ("quantization", "by_vllm", "by_sglang"),
    [
        (FP8 | {"ignored_layers": ["model.layers.1"]}, {}, LAYER),
        (FP8 | {"modules_to_not_convert": ["o_proj", "mlp.gate", "re:.*"]}, {}, {OUT: 12}),
        (FP8 | {"ignored_layers": ["model.layers.1.mlp.down_proj"], "ignore": ["mlp"]}, {DOWN: 1}, {DOWN: 1}),
        (CHANNEL | {"ignore": ["model.layers.1", "model.layers.2.mlp", "*o_proj", "Linear"]}, {}, {}),
        (CHANNEL | {"ignore": ["down_proj"]}, {}, {DOWN: 12}),
        (CHANNEL | {"ignore": ["model.layers.0.self_attn.qkv_proj"]}, {QKV: 1}, {QKV: 1}),
        (MODELOPT | {"ignore": ["model.layers.1"]}, dict.fromkeys(SHAPES, 3), LAYER),
        (modelopt_file("FP8", exclude_modules=["*.0.mlp*"]), {GATE_UP: 1, DOWN: 1}, {GATE_UP: 1, DOWN: 1}),
        (AWQ | {"modules_to_not_convert": ["gate"]}, {GATE_UP: 12}, {GATE_UP: 12}),
        (GPTQ | {"dynamic": {"-:.*qkv_proj": {}}}, {QKV: 12}, {QKV: 12}),
        (GPTQ | {"dynamic": {r"-:.*\.(q|k|v)_proj": {}}}, {QKV: 12}, {}),
        (GPTQ | {"dynamic": {r"-:.*\.(gate|up|down)_proj": {}}}, {GATE_UP: 12, DOWN: 12}, {DOWN: 12}),
        (GPTQ | {"modules_in_block_to_quantize": [["self_attn", "mlp.down_proj"]]}, {GATE_UP: 12}, {}),
    ],
)
def test_each_engine_reads_the_list_of_unquantized_modules_its_own_way(listed, quantization, by_vllm, by_sglang):
    by_either = {shape: max(by_vllm.get(shape, 0), by_sglang.get(shape, 0)) for shape in SHAPES}
    for engine, skipped in ("vllm", by_vllm), ("sglang", by_sglang), (None, by_either):
        found = products(listed(DENSE, quantization, engine=engine))
        assert {shape: 12 - found.get(shape, 0) for shape in SHAPES} == dict.fromkeys(SHAPES, 0) | skipped, engine


@pytest.mark.parametrize(
    ("quantization", "unquantized"),
    [
        (CHANNEL | {"ignore": ["model.layers.0.mlp.experts", "model.layers.0.mlp.experts.0"]}, 0),
        (CHANNEL | {"ignore": [r"re:.*\.0\.mlp\.experts\.\d+\.\w+_proj"]}, 1),
        (compressed(FP8_DYNAMIC=["Linear"], UNQUANTIZED=["RoutedExperts"]), 12),
        (FP8 | {"ignored_layers": ["model.layers.0.mlp.experts.7.down_proj"]}, 1),
        (AWQ | {"modules_to_not_convert": ["gate"]}, 0),
        (GPTQ | {"modules_in_block_to_quantize": [["self_attn.o_proj"]]}, 0),
        (GPTQ | {"modules_in_block_to_quantize": ["model.layers.3.mlp.experts.5.up_proj"]}, 11),
    ],
)
def test_which_layers_have_unquantized_experts(listed, quantization, unquantized):
    jobs = listed(SPARSE, quantization)
    assert sum(job.count for job in jobs if job.op == "fused_experts" and job.problem.quant == "none") == unquantized


@pytest.mark.parametrize("engine", [None, "vllm", "sglang"])
@pytest.mark.parametrize(
    "quantization",
    [
        CHANNEL | {"ignore": ["re:.*down_proj"]},
        CHANNEL | {"ignore": [r"re:.*\.up_proj"]},
        compressed(W4A16=["re:.*experts.*down_proj"], FP8_DYNAMIC=["Linear"]),
    ],
)
def test_an_experts_matrices_need_one_format(listed, quantization, engine):
    with pytest.raises(ValueError, match=r"layer 0 has .*experts\.0\.down_proj in different formats"):
        listed(SPARSE, quantization, engine=engine)


def test_only_vllm_knows_mixtrals_names_for_them(listed):
    mixtral, quantization = PRESETS["mixtral-8x7b"], CHANNEL | {"ignore": ["re:.*w2"]}
    assert "fused_experts" in ops(listed(mixtral, quantization, engine="sglang"))
    with pytest.raises(ValueError, match=r"experts\.0\.w2 in different formats"):
        listed(mixtral, quantization, engine="vllm")


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_gptqs_other_settings_go_by_the_name_in_the_engine(listed, engine):
    def groups(config, pattern):
        jobs = listed(config, GPTQ | {"dynamic": {pattern: {"group_size": 64}}}, engine=engine)
        return {(job.problem.n, job.problem.k) for job in jobs if job.op == "awq_gemm" and job.problem.group == 64}

    assert groups(DENSE, r"+:.*\.qkv_proj") == {QKV}
    assert groups(DENSE, r"+:.*\.(q|k|v)_proj") == set()
    assert groups(LATENT | {"q_lora_rank": None}, r"+:.*\.q_proj") == {(24576, 7168)}


@pytest.mark.parametrize(("engine", "described"), [("vllm", "unquantized"), ("sglang", "4-bit gptq")])
def test_sglang_makes_no_exception_for_gptq_experts(listed, caplog, engine, described):
    listed(SPARSE, GPTQ | {"dynamic": {"-:.*experts": {}}}, engine=engine)
    assert f"{described} MoE layers" in caplog.text


HYBRID = {"full_attention_interval": 1, "head_dim": 128}


@pytest.mark.parametrize(
    ("config", "quantized"),
    [
        (DENSE | {"model_type": "qwen2_vl"}, 11),
        (DENSE | {"model_type": "qwen2_5_vl"}, 11),
        ({"model_type": "qwen2_5_vl", "text_config": DENSE | {"model_type": "qwen2_5_vl_text"}}, 11),
        (DENSE | HYBRID | {"model_type": "qwen3_5_text"}, 11),
        (DENSE | {"model_type": "qwen2"}, 12),
    ],
)
def test_a_flat_config_may_have_a_wrappers_names(listed, config, quantized):
    quantization = CHANNEL | {"ignore": ["model.language_model.layers.0.mlp.down_proj"]}
    for engine in (None, "vllm"):
        assert products(listed(config, quantization, engine=engine))[DOWN] == quantized


def test_vllm_pads_modelopts_blocks_and_keeps_its_experts(listed):
    jobs = listed(LATENT, modelopt_file("FP8_PB_WO"), engine="vllm")
    assert products(jobs)[2176, 7168] == 12
    assert "fused_experts" not in ops(jobs)


def test_an_act_order_shard_is_listed_as_the_operator_sees_it(listed, device):
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 2, "num_key_value_heads": 2}
    jobs = listed(DENSE | sizes | {"dtype": "bfloat16"}, GPTQ | {"desc_act": True}, tp=2)
    assert {job.problem.k: job.problem.shuffled for job in jobs} == {128: True, 64: False, 192: False}

    a, scales = (torch.ones(shape, dtype=torch.bfloat16, device=device) for shape in ((1, 192), (3, 128)))
    weight, zeros, g_idx = (torch.zeros(each, dtype=torch.int32, device=device) for each in ((24, 128), (3, 16), 192))
    with kernels.record() as recording:
        kernels.gptq_gemm(a, weight, zeros, scales, g_idx, False, 4)
    assert recording.problems[0]["problem"] == jobs[-1].problem._asdict()


@pytest.mark.parametrize(
    ("fields", "indexers"),
    [
        ({}, 12),
        ({"indexer_types": ["full", "shared", "shared"] * 4}, 4),
        ({"index_topk_pattern": "FSFSSS"}, 8),
        ({"index_topk_freq": 4, "index_skip_topk_offset": 3}, 5),
    ],
)
def test_only_some_layers_run_an_indexer(listed, fields, indexers):
    config = LATENT | {"model_type": "glm_moe_dsa", "index_n_heads": 32, "index_head_dim": 128} | fields
    found = products(listed(config))
    assert (found[4096, 1536], found[128, 7168]) == (indexers, indexers)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the files of `tmp_path`."""

    def download(repository, name, revision):
        assert (repository, revision) == ("lab/model", "v2")
        if not (tmp_path / name).exists():
            raise EntryNotFoundError(name)
        return str(tmp_path / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    (tmp_path / "config.json").write_text(json.dumps(DENSE))
    return "lab/model@v2"


@pytest.mark.parametrize(
    ("name", "content", "op"),
    [
        ("hf_quant_config.json", modelopt_file("FP8", exclude_modules=["lm_head"]), "cutlass_scaled_mm"),
        ("quantize_config.json", {"bits": 4, "group_size": 128, "desc_act": False}, "gptq_gemm"),
        ("quantize_config.json", {"bits": 4, "group_size": 128, "zero_point": True}, "awq_gemm"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 128, "version": "GEMM"}, "awq_gemm"),
        ("quantization_config.json", FP8, "fp8_blockwise_scaled_mm"),
        ("generation_config.json", {"bits": 4}, "dsv3_fused_a_gemm"),
    ],
)
def test_a_format_in_a_file_of_its_own(tmp_path, hub, name, content, op):
    (tmp_path / name).write_text(json.dumps(content))
    for model in (tmp_path, tmp_path / "config.json", hub):
        assert ops(select(model=model, batch_sizes=[1])) == {op}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("hf_quant_config.json", json.dumps(modelopt_file("MXFP8")), "gives only MXFP8"),
        ("hf_quant_config.json", json.dumps(modelopt_file("W4A8_AWQ")), "quantization.quant_algo is 'W4A8_AWQ'"),
        ("hf_quant_config.json", "{", "it is not valid JSON"),
        ("quantization_config.json", '{"quant_method": "auto-round"}', "quant_method is 'auto-round'"),
        ("quant_model_description.json", "{}", "quant_method is 'modelslim'"),
    ],
)
def test_such_a_file_is_never_passed_over(tmp_path, hub, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=f"{name}:? {message}"):
        select(model=hub)
    assert ops(select(model=hub, quant="awq", batch_sizes=[1])) == {"awq_gemm"}


def test_whose_file_it_is(tmp_path, listed):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(modelopt_file("FP8")))
    assert ops(listed(DENSE, AWQ)) == {"awq_gemm"}
    assert ops(listed(DENSE)) == {"cutlass_scaled_mm"}
    assert prepare_model(str(tmp_path), 1, None).config["quantization_config"]["quantization"] == {"quant_algo": "FP8"}
    other = (tmp_path / "config.json").rename(tmp_path / "other.json")
    assert ops(select(model=other, batch_sizes=[1])) == {"dsv3_fused_a_gemm"}


@pytest.mark.parametrize("failure", [ConnectionError, LocalEntryNotFoundError])
def test_a_hub_that_gives_only_the_config(tmp_path, hub, monkeypatch, caplog, failure):
    def download(repository, name, revision):
        if name != "config.json":
            raise failure("no answer")
        return str(tmp_path / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    with pytest.raises(FileNotFoundError, match=r"did not give its hf_quant_config\.json: no answer"):
        select(model=hub)
    if failure is LocalEntryNotFoundError:
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        assert ops(select(model=hub, batch_sizes=[1])) == {"dsv3_fused_a_gemm"}
        assert "HF_HUB_OFFLINE is set" in caplog.text
