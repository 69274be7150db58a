"""The parts of `engine-configs` that need no worker: a model's layers, the reference, the space and the files."""

import json

import pytest
import torch
import triton
from hypothesis import given
from hypothesis import strategies as st

from tilefit.kernels.core.device import Device
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.grouped import layer as our_layer
from tilefit.tuner.engines.moe_configs import layer
from tilefit.tuner.engines.moe_configs.engine import by_product, joined
from tilefit.tuner.engines.moe_configs.files import copy_missing, write_table
from tilefit.tuner.engines.moe_configs.layer import Problem
from tilefit.tuner.engines.moe_configs.search import kernel_of
from tilefit.tuner.engines.moe_configs.sglang import Sglang
from tilefit.tuner.engines.moe_configs.shapes import layers_of
from tilefit.tuner.engines.moe_configs.space import tilings
from tilefit.tuner.measure.inputs import Inputs

QWEN = Problem(1, 768, 2048, 128, 8, "fp8-block", 128)
DEEPSEEK = Problem(1, 256, 7168, 256, 8, "fp8-block", 128)
NEW = {"hidden_size": 512, "moe_intermediate_size": 256, "num_experts": 16, "num_experts_per_tok": 4}
PLAIN = Problem(1, 256, 512, 16, 4)
FORMATS = [
    *((quant, 0) for quant in ("none", "fp8-tensor", "fp8", "int8")),
    *(("fp8-block", 128), ("fp8-block", 32), ("w4a16", 32), ("w4a16-zeros", 128), ("w8a16", 64)),
]


@pytest.fixture
def layers(tmp_path):
    def layers(fields, engine="vllm", tp=1, ep=1):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "brand_new"} | fields))
        return layers_of(engine, tmp_path, tp, ep, None)

    return layers


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("vllm", "qwen3-30b-a3b-fp8", 1, 1, None), QWEN),
        (("vllm", "qwen3-30b-a3b-fp8", 4, 1, None), QWEN._replace(n=192, block=64)),
        (("vllm", "qwen3-30b-a3b-fp8", 64, 64, None), QWEN._replace(experts=2, ep=64)),
        (("sglang", "qwen3-30b-a3b-fp8", 4, 2, None), QWEN._replace(n=384, experts=64, ep=2)),
        (("sglang", "qwen3-30b-a3b", 1, 1, "fp8-tensor"), QWEN._replace(quant="fp8-tensor", block=0)),
        (("sglang", "qwen3-30b-a3b", 4, 1, "awq"), QWEN._replace(n=192, quant="w4a16-zeros", block=64)),
        (("vllm", "deepseek-v3", 8, 1, None), DEEPSEEK),
        (("sglang", "deepseek-v3", 8, 1, None), DEEPSEEK._replace(shared=1)),
        (("sglang", "deepseek-v3", 8, 8, None), DEEPSEEK._replace(n=2048, experts=32, ep=8)),
        (("vllm", "mixtral-8x7b", 2, 1, None), Problem(1, 7168, 4096, 8, 2)),
    ],
)
def test_a_ranks_layer(arguments, expected):
    assert layers_of(*arguments) == [expected]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (NEW | {"intermediate_size": 9000, "n_shared_experts": 1}, [PLAIN]),
        ({"thinker_config": {"text_config": NEW}}, [PLAIN]),
        ({"d_model": 512, "ffn_config": {"ffn_hidden_size": 256, "moe_num_experts": 16, "moe_top_k": 4}}, [PLAIN]),
        (NEW | {"num_experts": [16, 16], "moe_intermediate_size": [256, 64]}, [PLAIN, PLAIN._replace(n=64)]),
        (NEW | {"mlp_hidden_act": "relu2", "moe_latent_size": 128}, [PLAIN._replace(k=128, gated=False)]),
    ],
)
def test_a_model_of_unknown_layout_is_read_by_its_fields(layers, fields, expected):
    assert layers(fields) == expected


@pytest.mark.parametrize("shared", [{"n_shared_experts": 1}, {"shared_expert_intermediate_size": 256}])
def test_sglang_may_or_may_not_fuse_an_unknown_models_shared_expert(layers, shared):
    assert layers(NEW | shared, "sglang") == [PLAIN, PLAIN._replace(shared=1)]


@pytest.mark.parametrize(
    ("checkpoint", "expected"),
    [
        ({"quant_method": "fp8"}, [("fp8-tensor", 0)]),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, [("fp8-tensor", 0)]),
        ({"quant_method": "compressed-tensors", "config_groups": {"FP8_DYNAMIC": ["Linear"]}}, [("fp8", 0)]),
        ({"quant_method": "compressed-tensors", "config_groups": {"W8A8": ["Linear"]}}, [("int8", 0)]),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32}, [("w4a16", 32)]),
        ({"quant_method": "gptq", "bits": 8, "group_size": 128}, [("w8a16", 128)]),
        ({"quant_method": "fp8", "ignored_layers": ["model.layers.0.mlp.experts"]}, [("fp8-tensor", 0), ("none", 0)]),
    ],
)
def test_the_format_is_the_checkpoints(layers, checkpoint, expected):
    found = layers(NEW | {"num_hidden_layers": 3, "quantization_config": checkpoint})
    assert [(each.quant, each.block) for each in found] == expected


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"quantization_config": {"quant_method": "mxfp4"}}, {}, "experts are in MXFP4"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, {}, "NVFP4"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3, "group_size": 128}}, {}, "3-bit gptq"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": -1}}, {}, "without groups"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}}, {}, "act-"),
        (
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
            {"engine": "sglang", "tp": 4},
            "--ep keeps experts whole",
        ),
        ({}, {"tp": 4, "ep": 2}, "--ep must be 1 or 4"),
        ({}, {"tp": 3}, "moe_intermediate_size is 256, which cannot be split 3 ways"),
        ({"num_experts": None}, {}, "no routed experts"),
        ({"num_experts_per_tok": None}, {}, "none of the fields num_experts_per_tok"),
        ({"num_experts_per_tok": 17}, {}, "at most num_experts"),
        ({"num_experts": [4, 4], "moe_intermediate_size": [256]}, {}, "different lengths"),
    ],
)
def test_the_rest_is_refused_by_name(layers, fields, options, message):
    with pytest.raises(ValueError, match=message):
        layers(NEW | fields, **options)


@pytest.mark.parametrize(("quant", "block"), [("none", 0), ("fp8", 0), ("fp8-block", 128)])
def test_the_reference_agrees_with_that_of_our_own_layer(quant, block):
    problem = Problem(9, 128, 256, 3, 2, quant, block, ep=2)
    args = layer.make_args(problem, Draw("cpu"))
    layer.reference(problem, args)
    fields = {name: getattr(args, name) for name in our_layer.Layer._fields if name in args._fields}
    ours = our_layer.Layer(**fields | {"out": torch.empty_like(args.out)})
    our_layer.reference(our_layer.Problem(*problem[:6], ep=2), ours)
    assert layer.outputs(problem)["out"](ours.out, args.out) is None


@given(st.sampled_from(FORMATS), st.integers(1, 3), st.sampled_from([1, 16]), st.booleans(), st.integers(0, 1))
def test_inputs_give_every_rank_a_result_of_ordinary_size(weights, tokens, ep, gated, shared):
    problem = Problem(tokens, 128, 128, 2, 2, *weights, ep, shared, gated)
    inputs = Inputs(kernel_of({}), problem, torch.device("cpu"), 8 << 20)
    assert len(inputs.copies) > 1
    args = inputs.copies[-1]
    layer.reference(problem, args)
    assert 0.02 < args.out[0].float().std() < 5


@given(
    st.sampled_from(FORMATS),
    st.integers(1, 32768),
    st.integers(1, 100),
    st.sampled_from([8, 128, 512]),
    st.sampled_from([Device("h100", 90, 132), Device("l40s", 89, 142)]),
)
def test_there_are_always_configs_and_they_respect_the_scales(weights, tokens, blocks, experts, device):
    problem = Problem(tokens, blocks * (weights[1] or 8), 2048, experts, 8, *weights)
    configs = tilings(problem, device)
    assert configs
    for config in configs:
        assert not problem.block or problem.n % config["BLOCK_SIZE_K"] == 0
        assert problem.quant != "fp8-block" or config["BLOCK_SIZE_K"] == problem.block
    assert by_product(joined(configs[0], configs[-1])) == (configs[0], configs[-1])


def test_shipped_files_are_copied_unless_they_would_outrank_the_users(tmp_path):
    shipped, root = tmp_path / "shipped", tmp_path / "root"
    files = {shipped / name: "shipped" for name in ("triton_3_1_0/a.json", "triton_3_2_0/a.json")}
    files |= {shipped / f"triton_3_2_0/{name}.json": "shipped" for name in ("b", "b_down", "c")}
    users = {"triton_3_1_0/a.json": "shipped", "triton_3_1_0/b.json": "own", "triton_3_2_0/c.json": "edited"}
    for path, content in (files | {root / "configs" / name: content for name, content in users.items()}).items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    copy_missing(Sglang().carried_over(shipped, root))
    found = {str(path.relative_to(root / "configs")): path.read_text() for path in root.rglob("*.json")}
    assert found == users | {"triton_3_2_0/a.json": "shipped"}


def test_sglangs_folder_has_only_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(triton, "__version__", "3.10.0+git1a2b")
    assert Sglang().folder_in(tmp_path) == tmp_path / "configs/triton_3_10_0"


def test_a_link_is_replaced_and_its_target_left_alone(tmp_path):
    target, link = tmp_path / "shipped.json", tmp_path / "link.json"
    target.write_text("shipped")
    link.symlink_to(target)
    backup = write_table(link, {16: {"a": 1}, 2: {"a": 2}})
    assert target.read_text() == backup.read_text() == "shipped"
    assert list(json.loads(link.read_text())) == ["2", "16"]
    assert write_table(link, {16: {"a": 1}, 2: {"a": 2}}) is None
