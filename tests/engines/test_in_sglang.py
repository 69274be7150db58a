"""The paths that SGLang takes on a GPU, entered by hand, and the calls that must stay with it."""

from unittest import mock

import pytest
import torch
from engine_layers import checkpoints
from engine_layers.checkpoints import EXPERTS, FP8, INTERMEDIATE, TOLERANCE, K, N, error, kernels_run, tokens
from engine_layers.session import chosen_engine

engine = chosen_engine("sglang")
pytestmark = pytest.mark.usefixtures("serving")


@pytest.fixture
def deepgemm_linear():
    from sglang.srt.layers.quantization.fp8_utils import deepgemm_w8a8_block_fp8_linear_with_fallback

    return deepgemm_w8a8_block_fp8_linear_with_fallback


def test_the_deepgemm_path_takes_plain_and_quantized_input(deepgemm_linear):
    from sglang.srt.layers.quantization.fp8_utils import sglang_per_token_group_quant_fp8

    checkpoint, x = checkpoints.fp8_block(), tokens(5)
    weight = checkpoint.tensors["weight"], [128, 128], checkpoint.tensors["weight_scale_inv"]
    with kernels_run() as kernels:
        result = deepgemm_linear(x, *weight)
    codes, scales = sglang_per_token_group_quant_fp8(x, 128, column_major_scales=True, scale_tma_aligned=True)
    assert kernels == checkpoint.kernels
    assert scales.stride() == (1, 8)
    assert error(result, checkpoint(x)) < TOLERANCE
    assert torch.equal(deepgemm_linear(codes, *weight, scales), result)


def test_ue8m0_checkpoints_get_power_of_two_activation_scales():
    from sglang.srt.layers.quantization.fp8_utils import triton_w8a8_block_fp8_linear

    checkpoint, x = checkpoints.fp8_block(), tokens(5)
    weight = checkpoint.tensors["weight"], [128, 128], checkpoint.tensors["weight_scale_inv"]
    groups = x.float().unflatten(-1, (-1, 128))
    scales = (groups.abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
    rounded = ((groups / scales).to(FP8).float() * scales).flatten(-2)
    result = triton_w8a8_block_fp8_linear(x, *weight, act_scale_ue8m0=True)
    assert error(result, rounded @ checkpoint.weight.T) < TOLERANCE


def test_a_linear_layer_takes_input_that_a_fused_norm_has_quantized():
    checkpoint, codes, scales = checkpoints.fp8_channel(), tokens(5).to(FP8), torch.rand(5, 1)
    layer = engine.linear(checkpoint)
    result = layer.quant_method.apply(layer, (codes, scales, torch.float16))
    assert result.dtype == torch.float16
    assert error(result, codes.float() * scales @ checkpoint.weight.T) < TOLERANCE


def test_sglangs_own_int8_format_reaches_our_kernels():
    checkpoint, x = checkpoints.int8_channel()._replace(config={"quant_method": "w8a8_int8"}), tokens(5)
    with kernels_run() as kernels:
        result, _ = engine.linear(checkpoint)(x)
    assert kernels == checkpoint.kernels
    assert error(result, checkpoint(x)) < TOLERANCE


@pytest.mark.parametrize(("make", "method"), [(checkpoints.awq, "awq"), (checkpoints.gptq, "gptq_marlin")])
def test_weights_are_repacked_in_place_of_marlin_and_only_once(make, method):
    from sglang.srt.hardware_backend.gpu.quantization.awq_kernels import AWQMarlinLinearKernel
    from sglang.srt.hardware_backend.gpu.quantization.gptq_kernels import GPTQMarlinLinearKernel

    checkpoint, x = make(), tokens(5)
    layer, config = engine.bare_layer(checkpoint), engine.quantization(checkpoint.config | {"quant_method": method})
    marlin = (AWQMarlinLinearKernel if method == "awq" else GPTQMarlinLinearKernel)(config)
    for _ in range(2):
        marlin.process_weights_after_loading(layer)
        with kernels_run() as kernels:
            assert error(marlin.apply(layer, x), checkpoint(x)) < TOLERANCE
        assert kernels == checkpoint.kernels


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("inplace", [True, False], ids=["inplace", "outplace"])
def test_moe_scales_the_sum_skips_remote_experts_and_writes_where_asked(inplace, compiled):
    from sglang.srt.layers.moe.moe_runner import MoeRunnerConfig
    from sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe import fused_experts

    experts, x = checkpoints.experts(checkpoints.fp8_block), tokens(6)
    weights, ids = checkpoints.routed(checkpoints.router_logits(6))
    ids[0], ids[1:3, 0] = -1, -1
    w1, w2 = checkpoints.stacked(experts, "weight")
    w1_scale, w2_scale = checkpoints.stacked(experts, "weight_scale_inv")
    config = MoeRunnerConfig(2 * EXPERTS, EXPERTS, inplace=inplace, routed_scaling_factor=2.5)
    scales = {"w1_scale": w1_scale, "w2_scale": w2_scale, "block_shape": [128, 128]}
    given = x.clone()
    run = torch.compile(fused_experts, fullgraph=True, backend="aot_eager") if compiled else fused_experts
    result = run(given, w1, w2, (weights, ids.int(), None), config, use_fp8_w8a8=True, **scales)
    assert error(result, 2.5 * checkpoints.moe(experts, x, weights, ids)) < TOLERANCE
    assert torch.equal(given, result if inplace else x)


def stays_with_sglang(hooked, *args, **kwargs):
    """Whether the call gets into SGLang's own function, where it fails for want of a GPU."""
    with kernels_run() as kernels, pytest.raises((AssertionError, NotImplementedError)) as raised:
        hooked(*args, **kwargs)
    return not kernels and hooked.__wrapped__.__code__ in [entry.frame.code.raw for entry in raised.traceback]


def test_packed_scales_stay_with_deepgemm():
    from sglang.srt.layers.quantization.fp8_utils import w8a8_block_fp8_matmul_deepgemm

    operands = tokens(4).to(FP8), tokens(N).to(FP8), torch.ones(4, 1).int(), torch.ones(N, 1).int()
    assert stays_with_sglang(w8a8_block_fp8_matmul_deepgemm, *operands, [128, 128], torch.bfloat16)


@pytest.mark.parametrize(
    "option",
    [
        {"activation": "gelu"},
        {"swiglu_limit": 10.0},
        {"no_combine": True},
        {"apply_router_weight_on_input": True},
        {"b2": torch.ones(EXPERTS, K)},
        {"a1_scale": torch.ones(1)},
        {"per_channel_quant": False},
    ],
    ids=lambda option: next(iter(option)),
)
def test_moe_options_that_we_lack_stay_with_sglang(option):
    assert moe_stays_with_sglang(**option)


def test_a_moe_output_that_belongs_in_symmetric_memory_stays_with_sglang(monkeypatch):
    from sglang.srt.distributed.device_communicators import pynccl_allocator

    monkeypatch.setattr(pynccl_allocator, "is_symmetric_memory_enabled", lambda: True)
    assert moe_stays_with_sglang()


@pytest.mark.parametrize(("family", "is_ours"), [("grouped", False), ("tensor_experts", True)])
def test_per_tensor_experts_are_taken_only_by_their_own_family(family, is_ours):
    from tilefit.engines.sglang.plugin import _hooks

    (hook,) = [hook for target, hook in _hooks(family).items() if "outplace" in target]
    weights = checkpoints.stacked(checkpoints.experts(checkpoints.fp8_tensor), "weight")
    scales = {"w1_scale": torch.ones(EXPERTS), "w2_scale": torch.ones(EXPERTS), "a1_scale": torch.ones(1)}
    theirs = mock.Mock()
    hook(theirs, tokens(1), *weights, *checkpoints.routed(checkpoints.router_logits(1)), use_fp8_w8a8=True, **scales)
    assert theirs.called != is_ours


def moe_stays_with_sglang(**option):
    from sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe import outplace_fused_experts

    experts = checkpoints.experts(checkpoints.fp8_channel)
    w1_scale, w2_scale = checkpoints.stacked(experts, "weight_scale")
    options = {"use_fp8_w8a8": True, "per_channel_quant": True, "w1_scale": w1_scale, "w2_scale": w2_scale} | option
    routing = checkpoints.routed(checkpoints.router_logits(3))
    return stays_with_sglang(
        outplace_fused_experts, tokens(3), *checkpoints.stacked(experts, "weight"), *routing, **options
    )


@pytest.mark.parametrize("make", [checkpoints.w4a16, checkpoints.w4a16_with_zeros])
def test_a_repacked_layer_is_marked_so_that_mla_does_not_dequantize_it(make):
    assert engine.linear(make(), None).wna16_repacked is True


def test_gptq_experts_are_taken_in_fp16_which_is_what_sglang_holds_their_scales_in():
    experts, x, logits = checkpoints.experts(checkpoints.gptq), tokens(3).half(), checkpoints.router_logits(3)
    result = engine.moe(experts, dtype=torch.float16)(x, logits)
    assert error(result, checkpoints.moe(experts, x, *checkpoints.routed(logits))) < TOLERANCE


@pytest.mark.parametrize("make", [checkpoints.w4a16, checkpoints.modelopt_nvfp4])
def test_4bit_experts_are_scaled_and_clamped_and_prepared_only_once(make):
    experts, x, logits = checkpoints.experts(make), tokens(3), checkpoints.router_logits(3)
    (layer,) = engine.moe(experts, routed_scaling_factor=2.5, swiglu_limit=1.5).args
    layer.quant_method.process_weights_after_loading(layer)
    expected = 2.5 * checkpoints.moe(experts, x, *checkpoints.routed(logits), checkpoints.clamped)
    assert error(engine.run_moe(layer, x, logits), expected) < TOLERANCE


def test_ungated_4bit_experts_get_squared_relu():
    experts = [{"w1": each["w1"], "w2": each["w2"]} for each in checkpoints.experts(checkpoints.modelopt_nvfp4)]
    x, logits = tokens(3), checkpoints.router_logits(3)
    expected = checkpoints.moe(experts, x, *checkpoints.routed(logits), lambda x: x.relu().square())
    assert error(engine.moe(experts, activation="relu2", is_gated=False)(x, logits), expected) < TOLERANCE


def test_gpt_oss_experts_are_taken_from_the_marlin_runner(monkeypatch):
    from sglang.srt.layers.moe.utils import MoeRunnerBackend
    from sglang.srt.layers.quantization import mxfp4
    from sglang.srt.runtime_context import get_flags

    monkeypatch.setattr(get_flags().moe, "runner_backend", MoeRunnerBackend.MARLIN)
    monkeypatch.setattr(mxfp4, "get_platform", lambda: mock.Mock(is_sm90=True))
    experts, tensors = checkpoints.gpt_oss_experts(INTERMEDIATE)
    layer = engine.empty_moe_layer({"quant_method": "mxfp4"}, gemm1_alpha=1.702, gemm1_clamp_limit=7.0, with_bias=True)
    for name, tensor in tensors.items():
        name = name.replace("bias", "weight_bias")
        layer.weight_loader(getattr(layer, name), tensor, name, None, None)
    layer.quant_method.process_weights_after_loading(layer)
    x, logits = 2 * tokens(3), checkpoints.router_logits(3)
    expected = checkpoints.moe(experts, x, *checkpoints.routed(logits), checkpoints.swiglu_oai)
    assert error(engine.run_moe(layer, x, logits), expected) < TOLERANCE


@pytest.mark.parametrize(
    ("make", "option"),
    [
        (checkpoints.w4a16_with_zeros, {}),
        (checkpoints.w4a16, {"activation": "gelu"}),
        (checkpoints.w4a16, {"apply_router_weight_on_input": True}),
    ],
    ids=["zero points", "gelu", "weighed input"],
)
def test_4bit_experts_that_we_lack_are_left_to_marlin(monkeypatch, make, option):
    from sglang.srt.layers.quantization.compressed_tensors.schemes import compressed_tensors_wNa16_moe

    marlin = mock.Mock(side_effect=InterruptedError)
    monkeypatch.setattr(compressed_tensors_wNa16_moe, "gptq_marlin_moe_repack", marlin, raising=False)
    layer = engine.empty_moe_layer(make().config, **option)
    with pytest.raises(InterruptedError):
        layer.quant_method.process_weights_after_loading(layer)
