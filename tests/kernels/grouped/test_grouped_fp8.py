import pytest
import torch

from tilefit.kernels import (
    fp8_blockwise_scaled_mm,
    grouped_fp8_blockwise_mm,
    per_token_quant_fp8_ue8m0,
    per_token_quant_fp8_ue8m0_scatter,
    sgl_per_token_group_quant_8bit,
)
from tilefit.kernels.core.device import identify
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.dtypes import FP8
from tilefit.kernels.core.program import Runner
from tilefit.kernels.core.tolerance import Close, bits
from tilefit.kernels.core.verify import Expectation
from tilefit.kernels.grouped.blockwise import GROUPED_BLOCKWISE, Problem

pytestmark = pytest.mark.kernel

K, N = 512, 136
AFTER_QUANTIZING = Close(4e-2, 0.2)


@pytest.fixture
def weights(device):
    """Codes, scales and values of three experts."""
    draw = Draw(device)
    codes, scales = draw.normal((3, N, K), FP8).mT, draw.uniform((3, 4, 2), torch.float32, 0.01, 0.1)
    return codes, scales, codes.float() * scales.repeat_interleave(128, 1).repeat_interleave(128, 2)[..., :N]


def tokens(device, *rows):
    """Each block of 128 has its own size, so that a misread scale shows."""
    sizes = Draw(device, 1).uniform((*rows, 4, 1), torch.float32, -2, 2).exp2()
    return (Draw(device).normal((*rows, 4, 128), torch.float32) * sizes).flatten(-2).bfloat16()


def indices(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def test_each_group_is_the_dense_product(weights, device):
    codes, scales, _ = weights
    a, scales_a = Draw(device).normal((9, K), FP8), Draw(device).uniform((9, 4), torch.float32, 0.5, 2)
    got = grouped_fp8_blockwise_mm(a, codes, scales_a, scales, torch.float16, offs=indices(device, [2, 2, 9]))
    for expert, rows in ((0, slice(2)), (2, slice(2, 9))):
        want = fp8_blockwise_scaled_mm(a[rows], codes[expert], scales_a[rows], scales[expert], torch.float16)
        assert Close(1e-3, 5e-3)(got[rows], want) is None


def test_takes_row_major_ue8m0(weights, device):
    codes, scales, values = weights
    x = tokens(device, 6)
    a, scales_a = per_token_quant_fp8_ue8m0(x)
    got = grouped_fp8_blockwise_mm(a, codes, scales_a, scales, offs=indices(device, [0, 6, 6]))
    assert AFTER_QUANTIZING(got, x.float() @ values[1]) is None


@pytest.mark.parametrize("packed", [False, True], ids=["fp32", "ue8m0"])
def test_takes_masked_group_quantization_and_leaves_dead_rows(packed, weights, device):
    codes, scales, values = weights
    x, masked_m = tokens(device, 3, 6), indices(device, [6, 0, 2])
    a = torch.full((3, 6, K), 255, dtype=torch.uint8, device=device).view(FP8)
    scales_a = torch.full((3, 1 if packed else 4, 8), -1, dtype=torch.int32, device=device).mT[:, :6]
    scales_a = scales_a if packed else scales_a.view(torch.float32)
    sgl_per_token_group_quant_8bit(x, a, scales_a, 128, 1e-10, -448, 448, packed, masked_m=masked_m)
    out = torch.full((3, 6, N), 7, dtype=torch.bfloat16, device=device)
    assert grouped_fp8_blockwise_mm(a, codes, scales_a, scales, masked_m=masked_m, expected_rows=8, out=out) is out
    live = torch.arange(6, device=device) < masked_m[:, None]
    assert AFTER_QUANTIZING(out[live], (x.float() @ values)[live]) is None
    assert (out[~live] == 7).all()


def test_takes_what_the_scatter_writes(weights, device):
    codes, scales, values = weights
    x, ids, places = tokens(device, 2), indices(device, [[0, 2], [2, -1]]), indices(device, [0, 8, 9, 0])
    a, scales_a = torch.zeros((3, 4, K), dtype=FP8, device=device), indices(device, 0).repeat(3, 1, 4)
    per_token_quant_fp8_ue8m0_scatter(x, a, scales_a, places, ids, 2, 4)
    got = grouped_fp8_blockwise_mm(a, codes, scales_a.mT, scales, masked_m=indices(device, [1, 0, 2]))
    assert AFTER_QUANTIZING(got[0, :1], x[:1].float() @ values[0]) is None
    assert AFTER_QUANTIZING(got[2, :2], x.float() @ values[2]) is None


@pytest.mark.parametrize("given", [(), ("offs", "masked_m")])
def test_needs_exactly_one_layout(given, weights, device):
    a, sizes = torch.zeros((4, K), dtype=FP8, device=device), dict.fromkeys(given, indices(device, [1, 2, 4]))
    with pytest.raises(ValueError, match="exactly one of offs and masked_m"):
        grouped_fp8_blockwise_mm(a, weights[0], torch.ones(4, 4, device=device), weights[1], **sizes)


@pytest.mark.gpu
@pytest.mark.parametrize("problem", [Problem(2100, 392, 1168, 9), Problem(2100, 392, 1168, 9, True, True)])
def test_loads_at_the_edges_of_tiles_and_tails(problem, device):
    args = GROUPED_BLOCKWISE.make_args(problem, Draw(device))
    counts = indices(device, [0, 1, 64, 65, 160, 257, 288, 289, 545])
    args.sizes.copy_(counts if problem.masked else counts.cumsum(0))
    expectation = Expectation(GROUPED_BLOCKWISE, problem, args)
    for config in GROUPED_BLOCKWISE.heuristics(problem, identify(device)):
        runner, results = Runner(GROUPED_BLOCKWISE, problem, args, config), []
        for _ in range(5):
            expectation.reset()
            runner(args)
            assert expectation.fault() is None, config
            results.append(bits(args.out).clone())
        assert all(torch.equal(each, results[0]) for each in results), config


@pytest.mark.gpu
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("busy", [(), (0,), (31, 32), (5, 64, 99)])
def test_busy_experts_are_found_among_many_empty_ones(busy, masked, device):
    problem = Problem(10_000, 2304, 256, 100, masked)
    args = GROUPED_BLOCKWISE.make_args(problem, Draw(device))
    counts = indices(device, [300 * (expert in busy) for expert in range(100)])
    args.sizes.copy_(counts if masked else counts.cumsum(0))
    expectation = Expectation(GROUPED_BLOCKWISE, problem, args)
    for config in GROUPED_BLOCKWISE.heuristics(problem, identify(device)) * 2:
        expectation.reset()
        Runner(GROUPED_BLOCKWISE, problem, args, config)(args)
        assert expectation.fault() is None, config
