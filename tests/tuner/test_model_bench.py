"""The parts of timing a model in an engine that need no engine."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tilefit.kernels.core.dtypes import FP8
from tilefit.tuner.engines.model_bench.batches import TOKENS_PER_STEP, batches_of
from tilefit.tuner.engines.model_bench.config import prepare_model
from tilefit.tuner.engines.model_bench.trace import Event, kernel_times, part_times
from tilefit.tuner.engines.model_bench.weights import seed_weights
from tilefit.tuner.workloads import select
from tilefit.tuner.workloads.models.presets import PRESETS


def test_a_wrapped_model_is_cut_where_its_language_model_is(tmp_path):
    text = PRESETS["qwen3-8b"] | {"vocab_size": 151936, "layer_types": list("ab" * 18), "pad_token_id": 151643}
    text["indexer_types"] = ["full", "shared"] * 18
    config = {"architectures": ["Wrapper"], "text_config": text, "auto_map": {}, "quantization_config": {"bits": 4}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = prepare_model(str(tmp_path), 3, None)
    cut = model.config["text_config"]
    assert (model.name, cut["num_hidden_layers"], cut["layer_types"]) == (tmp_path.name, 3, ["a", "b", "a"])
    assert cut["indexer_types"] == ["full", "shared", "full"]
    assert (cut["vocab_size"], cut["pad_token_id"], "auto_map" in model.config) == (12800, None, False)
    assert model.cache_bytes_per_token == 3 * 2 * 8 * 128 * 2


@pytest.mark.parametrize("quant", ["fp8-block", "fp8", "int8", "awq", "gptq", "mxfp4", "nvfp4"])
def test_a_format_by_name_becomes_a_checkpoint_of_that_format(tmp_path, monkeypatch, quant):
    monkeypatch.setenv("TILEFIT_ENABLE", "1,fp4")
    model = prepare_model("qwen3-8b", None, quant)
    assert model.config["architectures"] == ["Qwen3ForCausalLM"]
    (tmp_path / "config.json").write_text(json.dumps(model.config))
    assert select(model=tmp_path, engine="vllm") == select(model="qwen3-8b", quant=quant, engine="vllm")


@given(st.integers(1, 1024))
def test_a_decode_batch_has_left_its_prefill_within_a_few_steps(size):
    decode, *_ = batches_of([size])
    assert decode.tokens == size
    assert 0 < decode.sequences * decode.length <= 4 * TOKENS_PER_STEP


def test_overlapping_kernels_are_not_charged_twice_nor_for_an_idle_gpu():
    events = [Event("b", 8, 15), Event("a", 0, 10), Event("a", 16, 20), Event("c", 100, 101)]
    assert kernel_times(events) == {"a": 15, "b": 5, "c": 1}


@pytest.mark.parametrize(
    ("kernel", "part"),
    [
        ("void cutlass::device_kernel<flash::enable_sm90_or_later<flash::FlashAttnFwdSm90<", "attention"),
        ("void deep_gemm::sm90_fp8_gemm_1d2d_impl<", "products"),
        ("tilefit_ring_groups_plain", "products"),
        ("_quantize_rows", "quantization"),
        ("triton_red_fused_add_blockwise_linear_cutlass_scaled_mm_0", "norms, activations"),
        ("void vllm::moe::topkGating<", "routing"),
        ("place_kernel", "routing"),
        ("_norm_rope", "norms, activations"),
        ("_cache_heads", "attention"),
        ("Memcpy HtoD", "other"),
    ],
)
def test_kernels_are_sorted_into_parts_by_name(kernel, part):
    assert part_times({kernel: 1.0})[part] == 1


def layer(**tensors):
    module = torch.nn.Module()
    for name, tensor in tensors.items():
        module.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
    return module


@pytest.mark.parametrize("dtype", [FP8, torch.int8])
def test_weights_depend_on_their_names_alone_and_have_a_trained_models_size(dtype):
    def model(*names):
        layers = {
            name: layer(weight=torch.zeros(64, 64, dtype=dtype), weight_scale=torch.zeros(64, 1)) for name in names
        }
        seed_weights(seeded := torch.nn.ModuleDict(layers))
        return {name: each.weight.float() * each.weight_scale for name, each in seeded.items()}

    first, second = model("up", "down"), model("down", "gate", "up")
    assert torch.equal(first["up"], second["up"])
    assert not torch.equal(first["up"], first["down"])
    assert first["up"].std().item() == pytest.approx(0.01, rel=0.1)
