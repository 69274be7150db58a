"""What is particular to vLLM: its compile cache, its MoE options, and the layers that must stay with it."""

import sys
from pathlib import Path

import pytest
import torch
from engine_layers import checkpoints
from engine_layers.checkpoints import FP8, TOLERANCE, error, tokens
from engine_layers.session import chosen_engine

from tilefit.db.store import Store

engine = chosen_engine("vllm")
pytestmark = pytest.mark.usefixtures("serving")


def test_the_families_key_the_compile_cache():
    from vllm import envs

    assert envs.compile_factors()["TILEFIT_ENABLE"] == "products,quantization,grouped,packed"


def test_a_linear_layer_takes_input_that_a_fused_activation_has_quantized():
    from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation, get_input_quant_key

    checkpoint, codes, scales = checkpoints.fp8_block(), tokens(5).to(FP8), torch.rand(2, 5).T
    layer = engine.linear(checkpoint)
    x = QuantizedActivation(codes, scales, torch.bfloat16, codes.shape, get_input_quant_key(layer))
    assert error(layer(x)[0], codes.float() * scales.repeat_interleave(128, 1) @ checkpoint.weight.T) < TOLERANCE


def test_moe_applies_the_routed_scaling_factor_once():
    from vllm.model_executor.layers.fused_moe.layer import RoutedScaleMode

    experts, x, logits = checkpoints.experts(checkpoints.fp8_block), tokens(5), checkpoints.router_logits(5)
    (mode, *_) = [mode for mode in RoutedScaleMode if mode.scales_output]
    result = engine.moe(experts, routed_scaling_factor=2.5, routed_scale_mode=mode)(x, logits)
    assert error(result, 2.5 * checkpoints.moe(experts, x, *checkpoints.routed(logits))) < TOLERANCE


@pytest.mark.parametrize("on_input", [False, True])
def test_moe_follows_the_expert_map_and_weighs_the_input_if_asked(on_input):
    experts, x = checkpoints.experts(checkpoints.fp8_channel), tokens(8)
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
    layer = engine.empty_moe_layer(checkpoints.fp8_block().config, **option)
    assert "Tilefit" not in repr(layer.routed_experts.quant_method.experts_cls)


def test_other_blocks_stay_with_vllm():
    with pytest.raises(ValueError, match="TilefitFp8BlockKernel needs whole blocks"):
        engine.linear(checkpoints.fp8_block(block=64))


def test_weights_saved_in_another_layout_stay_with_vllm(monkeypatch):
    from vllm.config import get_current_vllm_config

    monkeypatch.setattr(get_current_vllm_config().load_config, "load_format", "sharded_state")
    with pytest.raises(ValueError, match="TilefitFp8BlockKernel cannot read weights"):
        engine.linear(checkpoints.fp8_block())


@pytest.mark.parametrize(("value", "is_ours"), [("1", False), ("0", True)])
@pytest.mark.parametrize("variable", ["VLLM_MOE_USE_DEEP_GEMM", "VLLM_USE_DEEP_GEMM"])
def test_a_user_who_asks_for_deepgemm_is_not_overruled(monkeypatch, variable, value, is_ours):
    from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym, kFp8Static128BlockSym

    from tilefit.engines.vllm_experts import TilefitExperts

    config = engine.empty_moe_layer(checkpoints.fp8_block().config).moe_config
    monkeypatch.setenv(variable, value)
    scheme = kFp8Static128BlockSym, kFp8Dynamic128Sym, TilefitExperts.activation_format()
    assert TilefitExperts.is_supported_config(TilefitExperts, config, *scheme)[0] == is_ours


def test_its_autotuned_kernels_are_tuned_in_place_and_then_looked_up(python, database):
    """Without a GPU Triton's own autotuner fails, so the second run shows that nothing was left to it."""
    program = Path(checkpoints.__file__).with_name("vllm_autotuned.py")
    for options in (["--tune"], []):
        python("-m", "tilefit.cli", "run", *options, "--", sys.executable, program, TRITON_INTERPRET="1")
        kernels = [race.kernel.rpartition(".")[2] for race in Store(database).races()]
        assert kernels == ["_chunk_cumsum_fwd_kernel", "chunk_scaled_dot_kkt_fwd_kernel"]
