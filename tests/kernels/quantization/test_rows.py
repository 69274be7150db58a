"""The operators that give each row one scale."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tilefit.kernels import add_rms_norm_quant, override, sgl_per_token_quant_fp8, swiglu_quant
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.dtypes import FLOATS, FP8, HALF
from tilefit.kernels.quantization.per_token import per_token_quant_int8

pytestmark = pytest.mark.kernel


def per_token(x):
    q, s = torch.empty_like(x, dtype=FP8), x.new_empty(len(x), dtype=torch.float32)
    sgl_per_token_quant_fp8(x, q, s)
    return q.cpu().float(), s.cpu()


def swiglu_in_fp64(x):
    gate, up = x.cpu().double().chunk(2, dim=1)
    return gate / (1 + torch.exp(-gate)) * up


def test_per_token_has_no_eps_and_takes_an_all_zero_row(device):
    tiny = 2.0**-60
    q, s = per_token(torch.tensor([[896, -2, 62], [0, 0, 0], [448 * tiny, tiny, 0]], device=device))
    assert q.tolist() == [[448, -1, 32], [0, 0, 0], [448, 1, 0]]
    assert s.tolist() == [2, 0, tiny]


@settings(max_examples=6)
@given(rows=st.integers(1, 6), k=st.sampled_from([1, 7, 512, 1368, 33000]), dtype=st.sampled_from(FLOATS))
def test_per_token_codes_are_the_nearest(rows, k, dtype, device):
    x = Draw(device).normal((rows, k), dtype)
    q, s = per_token(x)
    x = x.cpu().double()
    assert torch.equal(s, (x.abs().amax(1) / 448).float())
    y = x / s[:, None]
    half_step = torch.exp2(y.abs().log2().floor().clamp(min=-6) - 4)
    assert ((q - y).abs() <= half_step * (1 + 1e-5)).all()


def test_per_token_int8_rounds_to_nearest(device):
    q, s = per_token_quant_int8(torch.tensor([[-254, 1.5, -3.5, 0.5], [0, 0, 0, 0]], device=device))
    assert q.tolist() == [[-127, 1, -2, 0], [0, 0, 0, 0]]
    assert s.tolist() == [[2], [0]]


def test_swiglu_worked_example_and_an_all_zero_row(device):
    x = torch.tensor([[1, 2, 3, -1], [0, 0, 0, 0]], dtype=torch.float16, device=device)
    totals = torch.tensor([2], device=device)
    out, scale = swiglu_quant(x, totals, 0)
    assert out.tolist() == [[127, -102], [0, 0]]
    assert scale.tolist() == [pytest.approx(2.193 / 127, rel=1e-3), 0]
    y, _ = swiglu_quant(x, totals, 0, need_quant=False)
    assert y.dtype == x.dtype and y[0].tolist() == pytest.approx([2.193, -1.762], abs=2e-3)


@pytest.mark.parametrize("variant", ["whole", "chunked"])
@pytest.mark.parametrize(("dtype", "k"), list(zip(HALF, (100, 9000), strict=True)))
def test_swiglu_rounds_to_nearest(variant, dtype, k, device):
    x = Draw(device).normal((3, 2 * k), dtype, std=3)
    with override("swiglu_quant", variant=variant):
        out, scale = swiglu_quant(x, torch.tensor([3], device=device), 1)
    y = swiglu_in_fp64(x)
    torch.testing.assert_close(scale.cpu().double(), y.abs().amax(1) / 127, rtol=1e-5, atol=0)
    assert (out.cpu() - y / scale.cpu()[:, None]).abs().max() <= 0.501


@pytest.mark.parametrize(
    ("group_list", "kind", "live"),
    [
        ([1, 1, 4], 0, 4),
        ([0, 1, 1, 4], 0, 4),
        ([1, 0, 4], 1, 5),
        ([0, 0], 0, 0),
        ([], 0, 0),
        ([], 1, 0),
        ([3, 99], 0, 6),
        ([2**31 - 1] * 2, 1, 6),
    ],
)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_swiglu_writes_exactly_the_live_rows(group_list, kind, live, dtype, device):
    x = Draw(device).normal((6, 64), torch.bfloat16)
    torch.use_deterministic_algorithms(True)  # Fresh CPU memory then holds NaN.
    try:
        _, scale = swiglu_quant(x, torch.tensor(group_list, dtype=dtype, device=device), kind, expected_rows=2)
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(scale[:live].cpu(), swiglu_in_fp64(x[:live]).abs().amax(1).float() / 127)
    if not scale.is_cuda:
        assert scale[live:].isnan().all()


@pytest.mark.gpu
def test_swiglu_graph_follows_a_growing_group_list(device):
    x, counts = Draw(device).normal((3000, 256), torch.bfloat16), torch.tensor([1, 0], device=device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _, scale = swiglu_quant(x, counts, 1, expected_rows=1)
    counts.fill_(1500)
    graph.replay()
    torch.testing.assert_close(scale.cpu(), swiglu_in_fp64(x).abs().amax(1).float() / 127)


@pytest.mark.parametrize(
    ("width", "dtype", "kind", "message"),
    [
        (8, torch.int64, 2, "group_list_type must be 0 or 1, got 2"),
        (8, torch.float32, 0, "group_list must be torch.int32 or torch.int64, got torch.float32"),
        (7, torch.int64, 0, "x must have a positive, even number of columns"),
    ],
)
def test_swiglu_bad_arguments(width, dtype, kind, message, device):
    with pytest.raises(ValueError, match=message):
        swiglu_quant(torch.ones(2, width, device=device).half(), torch.ones(1, dtype=dtype, device=device), kind)


def normed(x, residual, weight, groups=1, dtype=FP8, eps=1e-6):
    q, s = torch.empty_like(x, dtype=dtype), x.new_empty((len(x), groups), dtype=torch.float32)
    add_rms_norm_quant(x, residual, weight, eps, q, s)
    return q.cpu().float(), s.cpu()


@settings(max_examples=8)
@given(
    rows=st.integers(1, 5),
    shape=st.sampled_from([(1, 1), (72, 1), (640, 1), (640, 5), (2880, 1)]),
    dtypes=st.tuples(st.sampled_from(HALF), st.sampled_from([FP8, torch.int8])),
    size=st.sampled_from([1e-3, 1, 5e3]),
)
def test_the_norms_codes_are_the_nearest_and_the_residual_gets_the_sum(rows, shape, dtypes, size, device):
    (k, groups), (dtype, quant), draw = shape, dtypes, Draw(device)
    x, residual, weight = draw.normal((rows, k), dtype) * size, draw.normal((rows, k), dtype), draw.normal((k,), dtype)
    total = x.cpu().double() + residual.cpu().double()
    q, s = normed(x, residual, weight, groups, quant, eps=0.01)
    assert torch.equal(residual.cpu(), total.float().to(dtype))
    y = (total * weight.cpu() / (total.square().mean(1, True) + 0.01).sqrt()).view(rows, groups, -1)
    assert torch.allclose(s.double(), y.abs().amax(2) / (448 if quant == FP8 else 127), rtol=1e-5, atol=0)
    y = (y / s[..., None]).flatten(1)
    half_step = torch.exp2(y.abs().log2().floor().clamp(min=-6) - 4) if quant == FP8 else 0.5
    assert ((q - y).abs() <= half_step * (1 + 1e-3)).all()


def test_the_norm_takes_a_row_of_zeros_and_names_scales_that_fit_no_group(device):
    x, weight = torch.zeros(1, 256, dtype=torch.bfloat16, device=device), torch.ones(256, device=device).bfloat16()
    q, s = normed(x, x.clone(), weight, groups=2)
    assert not q.any() and not s.any()
    with pytest.raises(ValueError, match=r"output_s must have 1 column or H / 128, got shape \[1, 4\]"):
        normed(x, x.clone(), weight, groups=4)
