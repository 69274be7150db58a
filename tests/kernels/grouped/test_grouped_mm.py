import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tilefit.kernels import grouped_mm, override
from tilefit.kernels.core.device import Device
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.plan import Plan
from tilefit.kernels.grouped.inputs import draw_counts, touched_experts
from tilefit.kernels.grouped.matmul import GROUPED_MM, Problem

pytestmark = pytest.mark.kernel


def whole_numbers(device, *shape, dtype=torch.float16):
    """Their products are exact, so results must be equal."""
    return Draw(device, sum(shape)).integers(shape, dtype, -2, 3)


def ends_of(counts, device):
    return torch.tensor(counts, device=device).cumsum(0, dtype=torch.int32)


def by_rows(a, b, counts):
    parts = a[: sum(counts)].split(counts)
    return torch.cat([part.float() @ weights.float() for part, weights in zip(parts, b, strict=True)]).to(a.dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("shape_a", "shape_b"),
    [((32, 16), (4, 16, 24)), ((16, 32), (32, 24)), ((4, 24, 16), (16, 32)), ((4, 8, 16), (4, 16, 24))],
)
def test_each_form_equals_pytorchs(shape_a, shape_b, dtype, device):
    a, b = whole_numbers(device, *shape_a, dtype=dtype), whole_numbers(device, *shape_b, dtype=dtype)
    offs = None if len(shape_a) == len(shape_b) == 3 else ends_of([8, 0, 16, 8], device)
    got = grouped_mm(a, b, offs)
    assert got.is_contiguous()
    assert torch.equal(got.cpu(), torch._grouped_mm(a.cpu(), b.cpu(), None if offs is None else offs.cpu()))


@settings(max_examples=6)
@given(
    counts=st.lists(st.sampled_from([0, 1, 16, 17, 64, 65, 96, 97, 160, 161]), min_size=1, max_size=3),
    tile=st.sampled_from([(16, 0), (64, 0), (64, 32), (128, 32)]),
    programs=st.sampled_from([0, 1]),
)
def test_loads_at_the_edges_of_tiles_and_tails(counts, tile, programs, device):
    a, b = whole_numbers(device, sum(counts) + 5, 16), whole_numbers(device, len(counts), 40, 16).mT
    a[sum(counts) :] = torch.nan
    with override("grouped_mm", BLOCK_M=tile[0], TAIL_M=tile[1], BLOCK_N=64, programs_per_sm=programs):
        got = grouped_mm(a, b, ends_of(counts, device))
    assert torch.equal(got[: sum(counts)], by_rows(a, b, counts))


def test_a_group_taller_than_a_band_among_many_empty_ones(device):
    counts = [0] * 200 + [150] + [0] * 99 + [2]
    a, b = whole_numbers(device, 152, 16), whole_numbers(device, len(counts), 16, 72)
    with override("grouped_mm", BLOCK_M=16, BLOCK_N=64):
        assert torch.equal(grouped_mm(a, b, ends_of(counts, device)), by_rows(a, b, counts))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bias": torch.zeros(2, 8)}, "bias must be None"),
        ({"out_dtype": torch.float16}, "out_dtype must be None or torch.float32"),
        ({"offs": None}, "offs must be a tensor"),
        ({"offs": torch.zeros(3, dtype=torch.int32)}, r"offs must have shape \[2\]"),
        ({"offs": torch.zeros(2, dtype=torch.int64)}, "offs must have dtype torch.int32"),
        ({"mat_a": torch.zeros(2, 4, 8)}, "offs must be None"),
        ({"mat_b": torch.zeros(2, 9, 8)}, r"mat_b must have shape \[E, 8, N\]"),
    ],
)
def test_bad_arguments(change, message):
    good = {"mat_a": torch.zeros(4, 8), "mat_b": torch.zeros(2, 8, 8), "offs": ends_of([2, 2], "cpu")}
    with pytest.raises((TypeError, ValueError), match=message):
        grouped_mm(**good | change)


def test_tuning_loads_are_valid_and_skewed_and_cost_expects_them():
    counts = draw_counts(Draw("cpu"), 8192, 32)
    assert counts.sum() == 8192 and counts.max() > 2 * counts.min()
    touched = [int(draw_counts(Draw("cpu", seed), 64, 128).count_nonzero()) for seed in range(50)]
    assert sum(touched) / len(touched) == pytest.approx(touched_experts(64, 128), rel=0.03)


@pytest.mark.parametrize("transposed", [False, True])
def test_weights_in_either_order_go_through_tma(transposed):
    problem, plan = Problem(64, 128, 128), Plan(Device("card", 90, 132))
    args = GROUPED_MM.make_args(problem, Draw("meta"))
    args = args._replace(w=args.w.mT) if transposed else args
    GROUPED_MM.variant("triton").plan(plan, problem, args, GROUPED_MM.heuristics(problem, plan.device)[-1])
    weights = plan.launches[0].arguments["product"].weights
    assert weights.descriptors and weights.TRANSPOSED.value == transposed


@pytest.mark.gpu
@pytest.mark.parametrize("counts", [[0, 1, 64, 65, 160, 257, 0, 289, 545, 1400], [0, 0]], ids=["uneven", "empty"])
def test_the_gluon_variant_draws_tiles_until_none_are_left(counts, hopper, device):
    a, b = whole_numbers(device, sum(counts) + 70, 520), whole_numbers(device, len(counts), 2056, 520).mT
    with override("grouped_mm", variant="gluon", num_stages=3, band=4):
        for _ in range(3):
            assert torch.equal(grouped_mm(a, b, ends_of(counts, device))[: sum(counts)], by_rows(a, b, counts))


@pytest.mark.gpu
@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "misaligned"])
def test_more_than_2_to_the_31_elements(offset, device):
    rows = 524_416
    a = torch.zeros(rows * 4096 + offset, dtype=torch.float16, device=device)[offset:].view(rows, 4096)
    a[-64:] = whole_numbers(device, 64, 4096)
    b = whole_numbers(device, 2, 4096, 4096).mT
    got = grouped_mm(a, b, ends_of([rows - 64, 64], device))
    assert torch.equal(got[-64:], (a[-64:].float() @ b[1].float()).half())
    assert not got[:-64].any()
