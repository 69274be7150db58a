"""The operators that quantize and multiply in one call, and the pass that gives them the SiLU or the norm."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from engine_layers import checkpoints
from engine_layers.checkpoints import K, N, error, tokens
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from tilefit import kernels
from tilefit.engines import direct_calls, fusion
from tilefit.engines.norm_fusion import NormOps
from tilefit.engines.quantized_linear import blockwise_linear, normed_per_token_linear, per_token_linear
from tilefit.engines.unquantized_linear import linear as few_tokens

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


@torch.library.custom_op("tilefit_tests::add_norm", mutates_args=())
def add_norm(x: Tensor, residual: Tensor, gains: Tensor, eps: float, width: int | None = None) -> tuple[Tensor, Tensor]:
    """Stands in for an engine's operator."""
    total = x.float() + residual.float()
    return (total / (total[..., :width].square().mean(-1, True) + eps).sqrt() * gains).to(x.dtype), total.to(x.dtype)


add_norm.register_fake(lambda x, *others: (torch.empty_like(x), torch.empty_like(x)))


@torch.library.custom_op("tilefit_tests::norm", mutates_args=())
def norm(x: Tensor, gains: Tensor, eps: float) -> Tensor:
    return add_norm(x, torch.zeros_like(x), gains, eps)[0]


norm.register_fake(lambda x, *others: torch.empty_like(x))


NORMS = NormOps(torch.ops.tilefit_tests.norm.default, torch.ops.tilefit_tests.add_norm.default)


def fuse(graph):
    fusion.fuse(graph, NORMS)


def compiled_with_fusion(function, *inputs):
    """The results, and whether each quantizer that ran was a fused one, or else the norm's."""
    fusion.prepare()
    torch._dynamo.reset()
    options = {"post_grad_custom_post_pass": fuse, "fx_graph_cache": False}
    compiled = torch.compile(function, fullgraph=True, options=options)
    torch._dynamo.mark_dynamic(inputs[0], inputs[0].dim() - 2)
    with kernels.record() as recording, torch.no_grad():
        results = [compiled(x) for x in inputs]
    quantizers = [each for each in recording.problems if "quant" in each["op"]]
    return results, {each["problem"].get("fused", "norm") for each in quantizers}


@pytest.mark.filterwarnings("ignore:dynamo_pgo")
@pytest.mark.parametrize(("kind", "leading"), [("block", ()), ("channel", (1,)), ("bias", (1,))])
def test_the_silu_before_a_layer_moves_into_its_quantizer(device, kind, leading):
    layer, reference = layer_of(kind, device)
    inputs = [torch.randn(*leading, rows, 2 * K).bfloat16() for rows in (5, 3)]
    merged = (lambda y: y.view(-1, K)) if kind == "channel" else lambda y: y
    on_device = (x.to(device) for x in inputs)
    results, fused = compiled_with_fusion(lambda x: layer(merged(silu_and_mul(x)), False), *on_device)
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
@pytest.mark.parametrize(("kind", "adds_apart"), [("block", False), ("bias", True)])
def test_the_norm_before_a_layer_moves_into_its_quantizer(device, kind, adds_apart):
    (layer, reference), gains = layer_of(kind, device), (torch.rand(K) + 0.5).bfloat16()
    inputs, on_device = [torch.randn(rows, 2 * K).bfloat16() for rows in (5, 3)], gains.to(device)

    def block(x):
        if adds_apart:  # As the models of `transformers` do, which also have a batch axis.
            total = x[None, :, :K].contiguous() + x[None, :, K:].contiguous()
            normed = norm(total, on_device, 0.5).view(-1, K)
        else:
            normed, total = add_norm(x[:, :K], x[:, K:], on_device, 0.5)
        doubled = 2 * total  # A reader of the sum, ahead of the layer.
        return layer(normed, False), doubled.view(-1, K)

    with mock.patch.dict(direct_calls.CUSTOM_EXTERN_KERNEL_CODEGEN):
        direct_calls.call_directly(normed_per_token_linear.name)
        results, fused = compiled_with_fusion(block, *(x.to(device, copy=True) for x in inputs))
    assert fused == {"norm"}
    for x, (result, doubled) in zip(inputs, results, strict=True):
        normed, total = add_norm(x[:, :K], x[:, K:], gains, 0.5)
        assert error(result.cpu(), reference(normed)) < QUANTIZATION_ERROR
        assert torch.equal(doubled.cpu(), 2 * total)


@pytest.mark.parametrize("difference", ["a second reader", "fp32 gains", "a narrower variance"])
def test_a_norm_that_our_kernel_cannot_replace_stays(device, difference):
    layer, _ = layer_of("block", device)

    def block(x, gains):
        normed, total = add_norm(x, x, gains, 0.5, 8 if difference == "a narrower variance" else None)
        return layer(normed, False), normed if difference == "a second reader" else total

    gains = torch.ones(K, device=device, dtype=torch.float32 if difference == "fp32 gains" else torch.bfloat16)
    graph = make_fx(block, tracing_mode="fake", _allow_non_fake_inputs=True)(tokens(5).to(device), gains).graph
    fuse(graph)
    assert "add_norm" in str(graph) and "normed_" not in str(graph)


@pytest.mark.filterwarnings("ignore:dynamo_pgo")
@pytest.mark.parametrize(
    ("linear", "ours"), [(few_tokens, {"add_rms_norm", "silu_and_mul", "linear"}), (F.linear, set())]
)
def test_a_norm_and_a_silu_are_ours_only_before_our_unquantized_layers(device, linear, ours):
    up, down, gains = (each.to(device).bfloat16() for each in (torch.randn(2 * K, K) / 16, torch.eye(K), torch.rand(K)))

    def block(x):
        normed, total = add_norm(x, x.flip(0), gains, 0.5)
        return linear(silu_and_mul(linear(normed, up, None)), down, None), total

    fusion.prepare()
    torch._dynamo.reset()
    options = {"post_grad_custom_post_pass": lambda graph: fusion.replace_unquantized(graph, NORMS)}
    compiled, x = (
        torch.compile(block, fullgraph=True, options=options | {"fx_graph_cache": False}),
        tokens(5).to(device),
    )
    with kernels.record() as recording:
        result, total = compiled(x)
    assert {each["op"] for each in recording.problems} == ours
    assert error(result.cpu(), block(x)[0].float().cpu()) < checkpoints.TOLERANCE and torch.equal(total, block(x)[1])


@pytest.fixture
def direct():
    """Spies on the two ways in which generated code calls `per_token_linear`."""
    operator = per_token_linear.op
    with (
        mock.patch.dict(direct_calls.CUSTOM_EXTERN_KERNEL_CODEGEN),
        mock.patch.object(operator, "with_known_layout", wraps=operator.with_known_layout),
        mock.patch.object(operator, "undispatched", wraps=operator.undispatched),
    ):
        direct_calls.call_directly("per_token_linear")
        yield operator


@pytest.mark.filterwarnings("ignore:dynamo_pgo")
def test_compiled_code_skips_the_dispatcher_and_tells_its_calls_apart(device, direct):
    (biased, _), (plain, _) = layer_of("bias", device), layer_of("channel", device)

    def block(x):
        halves = x[:, :K], x[:, K:].contiguous()  # The same shape, with other strides.
        return biased(halves[0], False), biased(halves[1], False), plain(halves[1], False), plain(x, True)

    inputs = [torch.randn(rows, 2 * K, device=device).bfloat16() for rows in (5, 3, 5)]
    results, _ = compiled_with_fusion(block, *inputs)
    assert direct.with_known_layout.call_count == 12
    assert all(map(torch.equal, sum(results, ()), sum(map(block, inputs), ())))


@pytest.mark.filterwarnings("ignore:dynamo_pgo")
def test_strides_that_vary_by_themselves_are_read_at_each_call(device, direct):
    layer, _ = layer_of("bias", device)
    inputs = [torch.randn(5, width, device=device).bfloat16() for width in (K + 16, K + 48)]
    torch._dynamo.mark_dynamic(inputs[0], 1)
    results, _ = compiled_with_fusion(lambda x: layer(x[:, :K], False), *inputs)
    assert direct.undispatched.call_count == 2
    assert all(torch.equal(result, layer(x[:, :K], False)) for x, result in zip(inputs, results, strict=True))
