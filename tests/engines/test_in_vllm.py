"""What is particular to vLLM: its compile cache, its MoE options, and the layers that must stay with it."""

import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from engine_layers import checkpoints
from engine_layers.checkpoints import EXPERTS, FP8, INTERMEDIATE, TOLERANCE, K, error, tokens
from engine_layers.session import chosen_engine

from tilefit import kernels
from tilefit.db.store import Store
from tilefit.engines import FAMILIES
from tilefit.tuner.engines.model_bench.weights import seed_weights

engine = chosen_engine("vllm")
pytestmark = pytest.mark.usefixtures("serving")


def is_ours(layer):
    return "Tilefit" in repr(layer.routed_experts.quant_method.experts_cls)


def test_the_families_key_the_compile_cache():
    from vllm import envs

    assert envs.compile_factors()["TILEFIT_ENABLE"] == ",".join(FAMILIES)


def test_a_linear_layer_takes_input_that_a_fused_activation_has_quantized():
    from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation, get_input_quant_key

    checkpoint, codes, scales = checkpoints.fp8_block(), tokens(5).to(FP8), torch.rand(2, 5).T
    layer = engine.linear(checkpoint)
    x = QuantizedActivation(codes, scales, torch.bfloat16, codes.shape, get_input_quant_key(layer))
    assert error(layer(x)[0], codes.float() * scales.repeat_interleave(128, 1) @ checkpoint.weight.T) < TOLERANCE


@pytest.mark.parametrize("rotated", [64, 32])
def test_the_heads_are_normed_and_rotated_as_by_vllms_own_operators(rotated):
    from vllm import ir

    query, key, gains = (torch.randn(shape).bfloat16() for shape in ((5, 4 * 64), (5, 2 * 64), (2, 64)))
    positions, table = torch.randint(40, (5,)), torch.randn(40, rotated)
    normed = (
        ir.ops.rms_norm(x.float().view(5, -1, 64), g.float(), 0.1) for x, g in zip((query, key), gains, strict=True)
    )
    wanted = ir.ops.rotary_embedding(positions, *(each.flatten(1) for each in normed), 64, table, True)
    for got, want in zip(kernels.qk_norm_rope(query, key, *gains, 0.1, positions, table), wanted, strict=True):
        torch.testing.assert_close(got, want.bfloat16())


@pytest.mark.parametrize("renormalize", [False, True])
def test_the_choice_of_experts_is_that_of_vllms_own_router_less_any_padding(renormalize):
    from vllm.config import get_current_vllm_config
    from vllm.forward_context import get_forward_context, set_forward_context
    from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter

    ours, theirs = (
        each(top_k=3, global_num_experts=12, renormalize=renormalize) for each in (FusedTopKRouter, CPURouter)
    )
    x, logits = tokens(5), torch.randn(5, 12)
    wanted = theirs.select_experts(x, logits)
    with set_forward_context(None, get_current_vllm_config(), num_tokens=5):
        get_forward_context().is_padding = torch.arange(8) >= 4
        weights, ids = ours.select_experts(x, logits)
    order = wanted[0].argsort(1, descending=True)
    torch.testing.assert_close(weights, wanted[0].gather(1, order))
    assert ids.tolist() == [*wanted[1].gather(1, order)[:4].tolist(), [-1] * 3]


def test_moe_applies_the_routed_scaling_factor_once():
    from vllm.model_executor.layers.fused_moe.layer import RoutedScaleMode

    experts, x, logits = checkpoints.experts(checkpoints.fp8_block), tokens(5), checkpoints.router_logits(5)
    (mode, *_) = [mode for mode in RoutedScaleMode if mode.scales_output]
    result = engine.moe(experts, routed_scaling_factor=2.5, routed_scale_mode=mode)(x, logits)
    assert error(result, 2.5 * checkpoints.moe(experts, x, *checkpoints.routed(logits))) < TOLERANCE


@pytest.mark.parametrize("on_input", [False, True])
@pytest.mark.parametrize("make", [checkpoints.fp8_channel, checkpoints.w4a16])
def test_moe_follows_the_expert_map_and_weighs_the_input_if_asked(make, on_input):
    experts, x = checkpoints.experts(make), tokens(8)
    layer = engine.moe_layer(experts).routed_experts
    expert_map = torch.tensor([-1, 3, -1, 0, 2, -1, 1, -1], dtype=torch.int32)
    weights, ids = 0.2 + torch.rand(8, 1), torch.arange(8, dtype=torch.int32)[:, None]
    arguments = x, layer.w13_weight, layer.w2_weight, weights, ids, layer.activation, 8, expert_map, on_input
    result = layer.quant_method.moe_kernel.apply(*arguments)
    if on_input:
        x, weights = x * weights.bfloat16(), torch.ones_like(weights)
    assert error(result, checkpoints.moe(experts, x, weights, expert_map[ids])) < TOLERANCE


@pytest.mark.parametrize(
    "option",
    [{"activation": "gelu"}, {"swiglu_limit": 10.0}, {"has_bias": True}],
    ids=lambda option: next(iter(option)),
)
def test_moe_options_that_we_lack_stay_with_vllm(option):
    assert not is_ours(engine.empty_moe_layer(checkpoints.fp8_block().config, **option))


OAI = {"activation": "swigluoai_uninterleave", "swiglu_limit": 1.5, "swiglu_alpha": 1.702, "swiglu_beta": 1.0}


@pytest.mark.parametrize(
    ("options", "activation"),
    [
        ({"swiglu_limit": 1.5}, checkpoints.clamped),
        ({"activation": "gelu_tanh"}, lambda gate, up: F.gelu(gate, approximate="tanh") * up),
        (OAI, lambda gate, up: checkpoints.swiglu_oai(gate, up, 1.5)),
        ({"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)}, lambda x: x.relu().square()),
    ],
    ids=["clamped", "gelu", "oai", "ungated"],
)
def test_4bit_experts_get_the_layers_activation(options, activation):
    experts, x, logits = checkpoints.experts(checkpoints.modelopt_nvfp4), tokens(3), checkpoints.router_logits(3)
    if "ckpt_names" in options:
        experts = [{"w1": expert["w1"], "w2": expert["w2"]} for expert in experts]
    expected = checkpoints.moe(experts, x, *checkpoints.routed(logits), activation)
    assert error(engine.moe(experts, **options)(x, logits), expected) < TOLERANCE


def test_a_gate_and_an_up_projection_keep_their_own_global_scales():
    experts, x, logits = checkpoints.experts(checkpoints.nvfp4), tokens(3), checkpoints.router_logits(3)
    for expert in experts:
        expert["w3"] = checkpoints.nvfp4(INTERMEDIATE, K)
    assert error(engine.moe(experts)(x, logits), checkpoints.moe(experts, x, *checkpoints.routed(logits))) < TOLERANCE


def test_gpt_oss_experts_are_interleaved_biased_and_padded_to_whole_groups():
    """The loader gives a rank whole groups, so its 72 columns need room for 96. This one is the last, and gets 64."""
    experts, tensors = checkpoints.gpt_oss_experts(64)
    layer = engine.empty_moe_layer({"quant_method": "gpt_oss_mxfp4"}, K, 72, activation="swigluoai", has_bias=True)
    routed, x, logits = layer.routed_experts, 2 * tokens(3), checkpoints.router_logits(3)
    for name, tensor in tensors.items():
        routed.weight_loader(getattr(routed, name), tensor, name, None, None)
    routed.quant_method.process_weights_after_loading(routed)
    assert routed.w2_weight.shape == (EXPERTS, K, 96 // 2)
    expected = checkpoints.moe(experts, x, *checkpoints.routed(logits), checkpoints.swiglu_oai)
    assert error(engine.run_moe(layer, x, logits), expected) < TOLERANCE


@pytest.mark.parametrize("make", [checkpoints.awq, checkpoints.gptq, checkpoints.w4a16, checkpoints.nvfp4])
def test_4bit_experts_stay_in_the_memory_that_they_were_loaded_into(make):
    experts = checkpoints.experts(make)
    layer = engine.empty_moe_layer(experts[0]["w1"].config).routed_experts
    before = {parameter.data_ptr() for parameter in layer.parameters()}
    checkpoints.load_experts(layer, experts)
    assert {parameter.data_ptr() for parameter in layer.parameters()} == before


def test_vllms_warm_up_passes_over_4bit_experts_whatever_backend_it_had_chosen():
    from vllm.model_executor.layers.fused_moe.oracle.mxfp4 import Mxfp4MoeBackend
    from vllm.model_executor.warmup.deep_gemm_warmup import _fused_moe_grouped_gemm_may_use_deep_gemm

    layer = engine.moe_layer(checkpoints.experts(checkpoints.native_mxfp4))
    layer.routed_experts.quant_method.mxfp4_backend = Mxfp4MoeBackend.TRITON
    assert not _fused_moe_grouped_gemm_may_use_deep_gemm(layer)


@pytest.mark.parametrize(
    ("make", "option"),
    [
        (checkpoints.nvfp4, {"intermediate": INTERMEDIATE + 16}),
        (checkpoints.w4a16, OAI | {"swiglu_alpha": 1.0}),
        (checkpoints.w4a16, {"activation": "swiglustep"}),
        (checkpoints.w4a16, {"activation": "gelu", "swiglu_limit": 7.0}),
    ],
    ids=["half a step", "another alpha", "another activation", "clamped gelu"],
)
def test_4bit_experts_that_we_lack_stay_with_vllm(make, option):
    assert not is_ours(engine.empty_moe_layer(make().config, **option))


def test_a_named_moe_backend_keeps_4bit_experts(monkeypatch):
    from vllm.config import get_current_vllm_config

    monkeypatch.setattr(get_current_vllm_config().kernel_config, "moe_backend", "marlin")
    assert not is_ours(engine.empty_moe_layer(checkpoints.w4a16().config))


@pytest.mark.parametrize(("arch", "takes_fp4"), [(90, True), (100, False), (120, False)])
def test_fp4_layers_stay_with_vllm_on_a_gpu_that_multiplies_fp4(monkeypatch, arch, takes_fp4):
    from vllm.platforms.interface import DeviceCapability

    from tilefit.engines.vllm import fp4, support

    card = mock.Mock(is_cuda=lambda: True, get_device_capability=lambda: DeviceCapability(*divmod(arch, 10)))
    monkeypatch.setattr(support, "current_platform", card)
    assert fp4.TilefitNvfp4Kernel.is_supported()[0] == fp4.TilefitMxfp4Kernel.is_supported()[0] == takes_fp4
    for make in checkpoints.nvfp4, checkpoints.native_mxfp4:
        assert is_ours(engine.empty_moe_layer(make().config)) == takes_fp4
    assert is_ours(engine.empty_moe_layer(checkpoints.w4a16().config))


@pytest.mark.parametrize("make", [checkpoints.mxfp4, checkpoints.nvfp4, checkpoints.modelopt_nvfp4])
def test_the_benchmarks_fp4_weights_have_a_trained_models_size(make):
    layer = engine.empty_linear(make().config, K, K)
    seed_weights(layer)
    layer.quant_method.process_weights_after_loading(layer)
    assert layer(torch.eye(K).bfloat16())[0].std().item() == pytest.approx(0.01, rel=0.15)


@pytest.mark.parametrize("activation", ["swigluoai", "silu"])
def test_the_benchmarks_experts_are_the_same_however_a_backend_pads_them(monkeypatch, activation):
    from vllm.config import get_current_vllm_config

    def seeded(backend):
        monkeypatch.setattr(get_current_vllm_config().kernel_config, "moe_backend", backend)
        layer = engine.empty_moe_layer({"quant_method": "mxfp4"}, 160, 96, activation=activation, has_bias=True)
        seed_weights(layer)
        return dict(layer.routed_experts.named_parameters())

    ours, marlins = seeded("auto"), seeded("marlin")
    assert (ours["w2_weight"].shape, marlins["w2_weight"].shape) == ((EXPERTS, 160, 48), (EXPERTS, 256, 64))
    for name, parameter in ours.items():
        halves = 2 if activation == "silu" and name.startswith("w13") else 1
        exact, padded = (each.data.unflatten(1, (halves, -1)) for each in (parameter, marlins[name]))
        assert torch.equal(padded[tuple(map(slice, exact.shape))], exact)
        assert padded.count_nonzero() == exact.count_nonzero() > 0


def test_a_strict_user_keeps_stored_activation_scales(monkeypatch):
    monkeypatch.setenv("VLLM_STRICT_QUANT_SCHEME", "1")
    assert not is_ours(engine.empty_moe_layer(checkpoints.fp8_tensor_static().config))


def test_other_blocks_stay_with_vllm():
    with pytest.raises(ValueError, match="TilefitFp8BlockKernel needs whole blocks"):
        engine.linear(checkpoints.fp8_block(block=64))


def test_weights_saved_in_another_layout_stay_with_vllm(monkeypatch):
    from vllm.config import get_current_vllm_config

    monkeypatch.setattr(get_current_vllm_config().load_config, "load_format", "sharded_state")
    with pytest.raises(ValueError, match="TilefitFp8BlockKernel cannot read weights"):
        engine.linear(checkpoints.fp8_block())


@pytest.mark.parametrize(("value", "taken"), [("1", False), ("0", True)])
@pytest.mark.parametrize("variable", ["VLLM_MOE_USE_DEEP_GEMM", "VLLM_USE_DEEP_GEMM"])
def test_a_user_who_asks_for_deepgemm_is_not_overruled(monkeypatch, variable, value, taken):
    from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym, kFp8Static128BlockSym

    from tilefit.engines.vllm.experts import TilefitExperts

    config = engine.empty_moe_layer(checkpoints.fp8_block().config).moe_config
    monkeypatch.setenv(variable, value)
    scheme = kFp8Static128BlockSym, kFp8Dynamic128Sym, TilefitExperts.activation_format()
    assert TilefitExperts.is_supported_config(TilefitExperts, config, *scheme)[0] == taken


def test_its_autotuned_kernels_are_tuned_in_place_and_then_looked_up(python, database):
    """Without a GPU Triton's own autotuner fails, so the second run shows that nothing was left to it."""
    program = Path(checkpoints.__file__).with_name("vllm_autotuned.py")
    for options in (["--tune"], []):
        python("-m", "tilefit.cli", "run", *options, "--", sys.executable, program, TRITON_INTERPRET="1")
        kernels = [race.kernel.rpartition(".")[2] for race in Store(database).races()]
        assert kernels == ["_chunk_cumsum_fwd_kernel", "chunk_scaled_dot_kkt_fwd_kernel"]
