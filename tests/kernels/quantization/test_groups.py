"""Group quantization against the contract's examples and an oracle that works group by group in NumPy."""

import math

import numpy as np
import pytest
import torch
from calls.quantization import group_quant, marked
from hypothesis import given, settings
from hypothesis import strategies as st

from tilefit import kernels
from tilefit.kernels import per_token_quant_fp8_ue8m0, sgl_per_token_group_quant_8bit
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.dtypes import FP8, HALF
from tilefit.kernels.core.tolerance import bits, exact
from tilefit.kernels.formats.scaling import LIMITS
from tilefit.kernels.quantization.group_spec import SCALE_LAYOUTS, empty_scales, gates_and_ups

pytestmark = pytest.mark.kernel


def quantize(x, group, quant=FP8, *, eps=1e-10, limits=None, packed=False, **options):
    groups = x.shape[-1] // group
    q = marked(x.new_empty(x.shape, dtype=quant))
    s = marked(x.new_empty(*x.shape[:-1], math.ceil(groups / 4) if packed else groups, dtype=torch.int32))
    s = s if packed else s.view(torch.float32)
    sgl_per_token_group_quant_8bit(x, q, s, group, eps, *(limits or LIMITS[quant]), **options)
    return q.cpu().float(), s.cpu()


def oracle(values, quant, v2, ue8m0):
    """One group's codes, scale and exponent byte."""
    x, limit = values.float().numpy(), np.float32(LIMITS[quant][1])
    amax = max(np.float32(1e-10), np.abs(x).max())
    if ue8m0:
        power = math.ceil(math.log2(amax / limit if v2 else max(amax / limit, 1e-10)))
        y, scale = np.ldexp(x, -power), 2.0**power
    elif v2:
        power, y, scale = 0, x * (limit / amax), amax * (np.float32(1) / limit)
    else:
        power, y, scale = 0, x / (amax / limit), amax / limit
    return torch.from_numpy(y).clamp(*LIMITS[quant]).to(quant), float(scale), power + 127


@pytest.mark.parametrize("v2", [True, False])
@pytest.mark.parametrize(("quant", "codes"), [(torch.int8, [127, 63, -31, 19]), (FP8, [448, 224, -112, 72])])
def test_worked_example(quant, codes, v2, device):
    q, s = quantize(torch.tensor([[2, 1, -0.5, 0.31]], dtype=torch.float16, device=device), 4, quant, enable_v2=v2)
    assert q.tolist() == [codes]
    assert s.item() == pytest.approx(2 / codes[0], rel=1e-7)


def test_ue8m0_worked_example(device):
    x = torch.zeros(1, 128, dtype=torch.bfloat16, device=device)
    x[0, ::32] = torch.tensor([1, 448, 450, 0])
    q, words = per_token_quant_fp8_ue8m0(x, 32)
    assert words.tolist() == [[0x55807F77]]
    assert q.float()[0, ::32].tolist() == [256, 448, 224, 0]


def test_ue8m0_rounds_up_on_every_bf16_value(device):
    patterns = torch.arange(0x2F00, 0x7F80, dtype=torch.int32)
    with kernels.override("per_token_quant_fp8_ue8m0", block=8192):
        _, words = per_token_quant_fp8_ue8m0(patterns.short().view(torch.bfloat16).view(-1, 128).to(device), 1)
    assert torch.equal(words.cpu().view(torch.uint8).flatten().int(), (patterns >> 7) - 8 + ((patterns & 0x7F) > 0x60))


@settings(max_examples=12)
@given(
    dtype=st.sampled_from(HALF),
    quant=st.sampled_from([FP8, torch.int8]),
    group=st.sampled_from([16, 24, 128, 256]),
    groups=st.sampled_from([5, 1, 4]),
    layout=st.sampled_from(SCALE_LAYOUTS),
    flags=st.tuples(*[st.booleans()] * 4),
)
def test_options_are_independent(dtype, quant, group, groups, layout, flags, device):
    fused, masked, v2, ue8m0 = flags
    v2, ue8m0 = v2 or fused or masked, ue8m0 or "packed" in layout
    k, rows, loads = group * groups, 3, [2, 0, 3] if masked else [3, 3, 3]
    draw = Draw(device)
    x = gates_and_ups(draw, (3, rows, k * (1 + fused)), dtype)
    x[0, 1] = 0
    q, s = marked(draw.empty((3, rows, k), quant)), marked(empty_scales(draw, layout, 3, rows, groups))
    want_q, want_s = q.cpu().clone(), s.cpu().clone(memory_format=torch.contiguous_format)
    mask = torch.tensor(loads, dtype=torch.int32, device=device) if masked else None

    sgl_per_token_group_quant_8bit(x, q, s, group, 1e-10, *LIMITS[quant], ue8m0, fused, mask, v2)

    x = x.cpu()
    if fused:
        gate = x[..., :k].double()
        x = (gate / (1 + torch.exp(-gate))).to(dtype) * x[..., k:]
    for expert, row in ((expert, row) for expert, load in enumerate(loads) for row in range(load)):
        codes, scales, exponents = zip(*(oracle(g, quant, v2, ue8m0) for g in x[expert, row].split(group)), strict=True)
        bits(want_q)[expert, row] = torch.cat([bits(each) for each in codes])
        words = np.frombuffer(bytes(exponents) + bytes(-groups % 4), "<i4")
        want_s[expert, row] = torch.tensor(words if "packed" in layout else scales)
    assert exact(q.cpu(), want_q) is None
    assert exact(s.cpu(), want_s) is None


@pytest.mark.parametrize(("quant", "v2", "byte"), [(FP8, True, 85), (torch.int8, True, 87), (FP8, False, 94)])
def test_all_zero_groups(quant, v2, byte, device):
    x = torch.zeros(1, 32, dtype=torch.bfloat16, device=device)
    q, s = quantize(x, 32, quant, enable_v2=v2)
    assert not q.any() and s.item() == pytest.approx(1e-10 / LIMITS[quant][1], rel=1e-6, abs=0)
    q, s = quantize(x, 32, quant, enable_v2=v2, packed=True, scale_ue8m0=True)
    assert not q.any() and s.item() == byte


@pytest.mark.parametrize("options", [{"enable_v2": True}, {"enable_v2": False}, {"scale_ue8m0": True}])
def test_all_zero_groups_without_eps(options, device):
    q, s = quantize(torch.zeros(1, 32, dtype=torch.bfloat16, device=device), 32, eps=0, **options)
    assert not q.any() and 0 <= s.item() < 1e-38


@pytest.mark.parametrize("v2", [True, False])
@pytest.mark.parametrize("quant", [FP8, torch.int8])
def test_eps_and_limits_are_honoured(quant, v2, device):
    x = torch.tensor([[8, -8, 1, 0], [1, -0.5, 0, 0]], device=device)
    q, s = quantize(x, 4, quant, eps=4, limits=(-32, 64), enable_v2=v2)
    assert q.tolist() == [[64, -32, 8, 0], [16, -8, 0, 0]]
    assert s.tolist() == [[1 / 8], [1 / 16]]


def test_limits_beyond_int8_saturate(device):
    q, _ = quantize(torch.tensor([[4.0, -4, 1, 0]], device=device), 4, torch.int8, limits=(-448, 448), enable_v2=True)
    assert q.tolist() == [[127, -128, 112, 0]]


@pytest.mark.parametrize("shape", [(96,), (2, 3, 96), (2, 2, 3, 96)])
def test_leading_axes_are_flattened(shape, device):
    x = Draw(device).normal(shape, torch.float32)
    want_q, want_s = quantize(x.view(-1, 96), 48)
    q, s = quantize(x, 48)
    assert torch.equal(q.view(-1, 96), want_q) and torch.equal(s.view(-1, 2), want_s)
    flat_s = torch.empty_like(want_s, device=device)
    sgl_per_token_group_quant_8bit(x, torch.empty_like(x, dtype=FP8), flat_s, 48, 1e-10, -448, 448)
    assert torch.equal(flat_s.cpu(), want_s)


@pytest.mark.parametrize("layout", ["column", "packed"])
def test_padding_rows_of_scales_are_untouched(layout, device):
    arguments = group_quant(Draw(device), 5, layout=layout, scale_ue8m0=True)
    scales = arguments["output_s"]
    padded = marked(scales.as_strided((8, scales.shape[1]), scales.stride()))
    sgl_per_token_group_quant_8bit(**arguments)
    assert (bits(padded)[5:] == 0x33).all() and (bits(padded)[:5] != 0x33).all()


@pytest.mark.parametrize("expected_rows", [0, 10**6])
def test_the_hint_does_not_change_the_result(expected_rows, device):
    plain, hinted = (group_quant(Draw(device), 4, experts=35) for _ in range(2))
    plain["masked_m"][2:-2] = hinted["masked_m"][2:-2] = 0
    sgl_per_token_group_quant_8bit(**plain)
    sgl_per_token_group_quant_8bit(**hinted, expected_rows=expected_rows)
    assert all(exact(hinted[name], plain[name]) is None for name in ("output_q", "output_s"))


def test_a_mask_of_zeros_writes_nothing(device):
    arguments = group_quant(Draw(device), 4, experts=3)
    arguments["masked_m"].zero_()
    sgl_per_token_group_quant_8bit(**arguments)
    assert all((bits(arguments[name]) == 0x33).all() for name in ("output_q", "output_s"))


def test_the_aliases_are_the_same_function():
    assert kernels.sgl_per_token_group_quant_fp8 is sgl_per_token_group_quant_8bit
    assert kernels.sgl_per_token_group_quant_int8 is sgl_per_token_group_quant_8bit


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({}, {"group_size": 100}, "group_size must be a positive divisor of input's H = 384, got 100"),
        ({}, {"group_size": 0}, "group_size must be a positive divisor"),
        ({}, {"eps": -1.0}, "eps must be finite and at least 0"),
        ({}, {"fp8_max": 0}, "fp8_max must be finite and above 0"),
        ({"layout": "packed"}, {}, "output_s must have dtype torch.float32 unless scale_ue8m0"),
        ({"experts": 2}, {"enable_v2": False}, "masked_m needs v2"),
        ({"experts": 2}, {"expected_rows": -1}, "expected_rows must be at least 0"),
        ({"fuse_silu_and_mul": True, "group": 96}, {}, "fuse_silu_and_mul needs v2"),
    ],
)
def test_bad_options(options, changes, message, device):
    with pytest.raises(ValueError, match=message):
        sgl_per_token_group_quant_8bit(**group_quant(Draw(device), 2, **options) | changes)


def test_ue8m0_needs_whole_words(device):
    with pytest.raises(ValueError, match="x must have a multiple of 4 groups in a row, got 3"):
        per_token_quant_fp8_ue8m0(torch.zeros(2, 384, dtype=torch.bfloat16, device=device))


@pytest.mark.parametrize("dtype", HALF)
def test_drawn_gates_round_alike_under_any_good_exp(dtype):
    gates = gates_and_ups(Draw("cpu"), (64, 8192), dtype)[:, :4096].unique().double()
    silu = torch.nn.functional.silu(gates)
    assert len(gates) > 50 and torch.equal((silu * (1 + 1e-6)).to(dtype), (silu * (1 - 1e-6)).to(dtype))
