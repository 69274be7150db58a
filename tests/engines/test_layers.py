"""The steps that both adapters share, on checkpoints that were packed without our packers."""

from unittest import mock

import pytest
import torch
from engine_layers import checkpoints
from engine_layers.checkpoints import FP8, TOLERANCE, K, N, error, tokens

from tilefit import kernels
from tilefit.engines import direct_calls, layers
from tilefit.engines.sglang.support import runs_on
from tilefit.kernels.core.choice import deterministic

pytestmark = pytest.mark.kernel


def test_rows_are_quantized_and_multiplied_with_their_leading_axes(device):
    checkpoint, x, bias = checkpoints.fp8_channel(), tokens(2, 3), torch.randn(N).bfloat16()
    codes, scales = layers.quantize_rows(x.view(-1, K).to(device))
    weight, weight_scales = (tensor.to(device) for tensor in checkpoint.tensors.values())
    result = layers.scaled_linear(codes.view(x.shape), scales, weight.T, weight_scales, x.dtype, bias.to(device))
    assert error(result.cpu(), checkpoint(x) + bias) < TOLERANCE


@pytest.mark.parametrize("symmetric", [True, False])
def test_4bit_weights_are_repacked_without_touching_the_original(device, symmetric):
    checkpoint, x, bias = checkpoints.w4a16(symmetric=symmetric), tokens(2, 3), torch.randn(N).bfloat16()
    stored = {name: tensor.T.contiguous().to(device) for name, tensor in checkpoint.tensors.items()}
    qweight, scales = layers.shuffled_4bit(stored["weight_packed"]), stored["weight_scale"]
    zeros = layers.zeros_4bit(scales, stored.get("weight_zero_point"))
    result = layers.linear_4bit(x.to(device), qweight, scales, zeros, bias.to(device))
    assert error(result.cpu(), checkpoint(x) + bias) < TOLERANCE
    assert torch.equal(stored["weight_packed"].cpu(), checkpoint.tensors["weight_packed"].T)


def test_only_devices_that_run_our_kernels_are_taken(device):
    assert runs_on(device, torch.int8)
    assert runs_on(torch.device("cpu"), FP8) == (device.type == "cpu")
    assert not runs_on(torch.device("meta"), FP8)


def test_the_device_check_traces_to_a_constant(device):
    negated = torch.compile(lambda x: -x if runs_on(x.device, torch.int8) else x, fullgraph=True, backend="eager")
    assert negated(torch.ones(1, device=device)).item() == -1


def test_an_engines_batch_invariant_mode_turns_ours_on(monkeypatch):
    monkeypatch.setenv("TILEFIT_DETERMINISTIC", "0")
    layers.become_batch_invariant()
    assert deterministic()


@pytest.mark.parametrize(
    ("release", "arch", "waits"), [("3.8.0", 90, False), ("3.99.0", 89, False), ("3.99.0", 90, True)]
)
def test_layers_that_would_be_slow_wait_for_proof(triton_release, recwarn, request, release, arch, waits):
    triton_release(release)
    layers.unproven_kernels.cache_clear()
    request.addfinalizer(layers.unproven_kernels.cache_clear)
    names = layers.BLOCKWISE_KERNEL, layers.FOUR_BIT_KERNEL, layers.UNQUANTIZED_KERNEL, "scaled_mm"
    assert [layers.awaits_proof(name, arch) for name in names] == [waits, waits, waits, False]
    assert sum("tilefit tune --suite" in str(each.message) for each in recwarn) == waits


@pytest.mark.filterwarnings("ignore:dynamo_pgo")
def test_generated_code_passes_a_4bit_layers_bias_or_leaves_it_out(device):
    checkpoint, x, bias = checkpoints.w4a16(symmetric=True), tokens(3), torch.randn(N).bfloat16()
    words, scales = (checkpoint.tensors[name].T.contiguous().to(device) for name in ("weight_packed", "weight_scale"))
    operands = layers.shuffled_4bit(words), scales, layers.zeros_4bit(scales, None)

    def both(x, bias):
        return layers.linear_4bit(x, *operands, bias), layers.linear_4bit(x, *operands, None)

    torch.compiler.reset()
    with mock.patch.dict(direct_calls.CUSTOM_EXTERN_KERNEL_CODEGEN), kernels.record() as recording:
        direct_calls.call_directly("awq_gemm")
        compiled = torch.compile(both, fullgraph=True, options={"fx_graph_cache": False})
        biased, plain = compiled(x.to(device), bias.to(device))
    assert error(biased.cpu(), checkpoint(x) + bias) < TOLERANCE and error(plain.cpu(), checkpoint(x)) < TOLERANCE
    assert sorted(each["problem"]["bias"] for each in recording.problems) == [False, True]
