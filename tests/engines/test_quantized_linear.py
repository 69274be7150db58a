"""The operators that quantize and multiply in one call, and the compiler pass that gives them the SiLU."""

from unittest import mock

import pytest
import torch
from engine_layers import checkpoints
from engine_layers.checkpoints import K, N, error, tokens

from tilefit import kernels
from tilefit.engines import direct_calls, silu_fusion
from tilefit.engines.quantized_linear import blockwise_linear, per_token_linear

pytestmark = pytest.mark.kernel

QUANTIZATION_ERROR = 0.05


def silu_and_mul(x):
    return torch.nn.functional.silu(x[..., :K]) * x[..., K:]


def layer_of(kind, device):
    """A function of the input and `gated`, and what it should give in full precision."""
    checkpoint = checkpoints.fp8_block() if kind == "block" else checkpoints.fp8_channel()
    weight, scales = (tensor.to(device) for tensor in checkpoint.tensors.values())
    bias = torch.randn(N).bfloat16() if kind == "bias" else None
    if kind == "block":
        return lambda x, gated: blockwise_linear(x, weight, scales, gated), lambda x: x.float() @ checkpoint.weight.T
    operands = weight.T, scales, None if bias is None else bias.to(device)
    return (
        lambda x, gated: per_token_linear(x, *operands, gated),
        lambda x: x.float() @ checkpoint.weight.T + (0 if bias is None else bias),
    )


@pytest.mark.parametrize(
    ("kind", "ops"),
    [
        ("block", ["sgl_per_token_group_quant_8bit", "fp8_blockwise_scaled_mm"]),
        ("bias", ["sgl_per_token_quant_fp8", "cutlass_scaled_mm"]),
    ],
)
def test_one_call_is_recorded_as_the_two_that_it_makes(device, kind, ops):
    (layer, reference), x = layer_of(kind, device), tokens(2, 3)
    with kernels.record() as recording:
        result = layer(x.to(device), False)
    assert error(result.cpu(), reference(x).view(6, N)) < QUANTIZATION_ERROR
    assert {each["op"] for each in recording.problems} == set(ops)


def compiled_with_fusion(function, *inputs):
    """The results, and whether each quantizer that ran was a fused one."""
    silu_fusion.patterns()
    torch._dynamo.reset()
    options = {"post_grad_custom_post_pass": silu_fusion.patterns().apply, "fx_graph_cache": False}
    compiled = torch.compile(function, fullgraph=True, options=options)
    torch._dynamo.mark_dynamic(inputs[0], inputs[0].dim() - 2)
    with kernels.record() as recording, torch.no_grad():
        results = [compiled(x) for x in inputs]
    return results, {each["problem"]["fused"] for each in recording.problems if "fused" in each["problem"]}


@pytest.mark.filterwarnings("ignore:dynamo_pgo")
@pytest.mark.parametrize(("kind", "leading"), [("block", ()), ("channel", (1,)), ("bias", ())])
def test_the_silu_before_a_layer_moves_into_its_quantizer(device, kind, leading):
    layer, reference = layer_of(kind, device)
    inputs = [torch.randn(*leading, rows, 2 * K).bfloat16() for rows in (5, 3)]
    results, fused = compiled_with_fusion(lambda x: layer(silu_and_mul(x), False), *(x.to(device) for x in inputs))
    assert fused == {True}
    for x, result in zip(inputs, results, strict=True):
        assert error(result.cpu(), reference(silu_and_mul(x.float())).view(-1, N)) < QUANTIZATION_ERROR


@pytest.mark.filterwarnings("ignore:dynamo_pgo")
def test_halves_in_the_other_order_stay_unfused(device):
    (layer, reference), x = layer_of("block", device), torch.randn(5, 2 * K).bfloat16()

    def activation(x):
        return torch.nn.functional.silu(x[..., K:]) * x[..., :K]

    (result,), fused = compiled_with_fusion(lambda x: layer(activation(x), False), x.to(device))
    assert fused == {False}
    assert error(result.cpu(), reference(activation(x.float()))) < QUANTIZATION_ERROR


@pytest.mark.filterwarnings("ignore:dynamo_pgo")
def test_compiled_code_skips_the_dispatcher(device):
    (layer, _), x = layer_of("bias", device), tokens(5).to(device)
    operator = per_token_linear.op
    with (
        mock.patch.dict(direct_calls.CUSTOM_EXTERN_KERNEL_CODEGEN),
        mock.patch.object(operator, "undispatched", wraps=operator.undispatched) as direct,
    ):
        direct_calls.call_directly("per_token_linear")
        (result,), _ = compiled_with_fusion(lambda x: layer(x, False), x)
    assert direct.call_count == 1
    assert torch.equal(result, layer(x, False))
