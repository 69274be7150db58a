"""The passes that move SiLU-and-multiply into the gate and up product."""

import pytest
import torch
import torch.nn.functional as F
from engine_layers.checkpoints import error

from tilefit import kernels
from tilefit.engines import fusion, layers
from tilefit.engines.quantized_linear import blockwise_linear, per_token_linear
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.dtypes import FP8
from tilefit.kernels.formats.gptq import draw_words

pytestmark = [pytest.mark.kernel, pytest.mark.filterwarnings("ignore:dynamo_pgo")]

HIDDEN, WIDTH = 128, 256


def linear(kind, draw, n, k, bias=False):
    """A layer that keeps its input's leading axes, as the engines' do."""
    offsets = draw.normal((n,), torch.bfloat16) if bias else None
    if kind == "awq":
        weights = draw_words(draw, (k // 8, n)), draw.uniform((k // 128, n), torch.bfloat16, 0.01, 0.02)
        zeros = draw_words(draw, (k // 128, n // 8))
        return lambda x: layers.linear_4bit(x, *weights, zeros, offsets)
    weight = draw.normal((n, k), torch.int8 if kind == "int8" else FP8)
    shape = {"block": (n // 128, k // 128), "tensor": (1,)}.get(kind, (n, 1))
    scales = draw.uniform(shape, torch.float32, 0.05, 0.1) / (64 if kind == "int8" else 1)
    if kind == "block":
        return lambda x: blockwise_linear(x, weight, scales, False).view(*x.shape[:-1], n)
    return lambda x: per_token_linear(x, weight.T, scales, offsets, False).view(*x.shape[:-1], n)


def mlp(gate_up, down, keeps_gates=False):
    def forward(x):
        both = gate_up(x)
        out = down(F.silu(both[..., :WIDTH]) * both[..., WIDTH:])
        return out + both[..., :HIDDEN] if keeps_gates else out

    return forward


def passes(graph):
    fusion.fuse(graph, None)
    fusion.replace_unquantized(graph, None)


def launches_when_compiled(function, device, leading=()):
    """It must also give what it gives uncompiled, at two batch sizes."""
    fusion.prepare()
    torch._dynamo.reset()
    options = {"post_grad_custom_post_pass": passes, "fx_graph_cache": False}
    compiled = torch.compile(function, fullgraph=True, options=options)
    inputs = [Draw(device, rows).normal((*leading, rows, HIDDEN), torch.bfloat16) for rows in (5, 3)]
    torch._dynamo.mark_dynamic(inputs[0], len(leading))
    with kernels.record() as recording, torch.no_grad():
        results = [compiled(x) for x in inputs]
    for x, result in zip(inputs, results, strict=True):
        # The two round the intermediate differently, which moves a few of its 8-bit codes by a step.
        assert result.shape == x.shape and error(result.cpu(), function(x).float().cpu()) < 0.03
    return {each["op"] for each in recording.problems}


@pytest.mark.parametrize(
    ("kind", "leading", "wanted"),
    [
        ("block", (), {"sgl_per_token_group_quant_8bit", "gated_mm", "fp8_blockwise_scaled_mm"}),
        ("int8", (1,), {"token_quant", "gated_mm", "cutlass_scaled_mm"}),
        ("tensor", (), {"sgl_per_token_quant_fp8", "gated_mm", "cutlass_scaled_mm"}),
        ("awq", (), {"gated_awq_gemm", "awq_gemm"}),
        ("awq", (2,), {"gated_awq_gemm", "awq_gemm"}),
    ],
)
def test_the_silu_moves_into_the_product_ahead(kind, leading, wanted, device):
    draw = Draw(device)
    function = mlp(linear(kind, draw, 2 * WIDTH, HIDDEN), linear(kind, draw, HIDDEN, WIDTH))
    assert launches_when_compiled(function, device, leading) == wanted


@pytest.mark.parametrize(
    ("first", "second", "difference"),
    [
        *(("fp8", "fp8", "a bias"), ("fp8", "int8", "formats"), ("block", "block", "a reader")),
        *(("awq", "awq", "a bias"), ("awq", "awq", "a reader")),
    ],
)
def test_an_mlp_that_does_not_match_keeps_its_product(first, second, difference, device):
    draw = Draw(device)
    gate_up = linear(first, draw, 2 * WIDTH, HIDDEN, bias=difference == "a bias")
    function = mlp(gate_up, linear(second, draw, HIDDEN, WIDTH), keeps_gates=difference == "a reader")
    assert not launches_when_compiled(function, device) & {"gated_mm", "gated_awq_gemm"}
