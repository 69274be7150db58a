import pytest
import torch
import torch.nn.functional as F

from tilefit.kernels import fused_experts, override, reload
from tilefit.kernels.core.device import identify
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.dtypes import FP8
from tilefit.kernels.core.plan import Plan, stand_in
from tilefit.kernels.core.program import Program
from tilefit.kernels.core.tolerance import Close
from tilefit.kernels.grouped.layer import TOLERANCES, Problem, make_args, reference
from tilefit.kernels.grouped.routing import plan_route

pytestmark = pytest.mark.kernel

every_format = pytest.mark.parametrize("quant", TOLERANCES)
ROUNDING = Close(5e-3, 3e-2)
QUANTIZING = Close(7e-2, 0.35)


def run(args, quant, **changes):
    options = {
        "use_fp8_w8a8": quant != "none",
        "per_channel_quant": quant == "fp8",
        "block_shape": [128, 128] if quant == "fp8-block" else None,
        "w1_scale": args.w1_scale,
        "w2_scale": args.w2_scale,
    }
    return fused_experts(args.x, args.w1, args.w2, args.topk_weights, args.topk_ids, **options | changes)


def by_definition(args):
    """Token by token, with no rounding and no quantizing of activations."""

    def values(codes, scales):
        if scales is None:
            return codes.double()
        if len(scales) < len(codes):
            scales = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(codes), : codes.shape[1]]
        return codes.double() * scales

    out = torch.zeros_like(args.x, dtype=torch.float64)
    for token, choices in enumerate(args.topk_ids.tolist()):
        for expert, weight in zip(choices, args.topk_weights[token], strict=True):
            if 0 <= expert < len(args.w1):
                w1, w2 = (
                    values(codes[expert], None if scales is None else scales[expert])
                    for codes, scales in ((args.w1, args.w1_scale), (args.w2, args.w2_scale))
                )
                gate, up = (w1 @ args.x[token].double()).chunk(2)
                out[token] += weight * (w2 @ (F.silu(gate) * up))
    return out


@every_format
def test_skipped_repeated_and_absent_experts_and_a_zero_token(quant, device):
    args = make_args(Problem(5, 128, 136, 3, 2, quant), Draw(device))
    args = args._replace(topk_ids=torch.tensor([[2, 0], [-1, 2], [-1, -1], [0, 0], [3, 2]], device=device))
    args.topk_weights[2] = torch.nan
    args.x[4] = 0
    got = run(args, quant, routed_scaling_factor=2.5)
    assert (ROUNDING if quant == "none" else QUANTIZING)(got, 2.5 * by_definition(args)) is None
    assert not got[2].any() and not got[4].any()


def test_an_expert_map_and_a_result_in_place(device):
    args = make_args(Problem(4, 16, 32, 2, 2, "none"), Draw(device))
    ids = torch.tensor([[0, 3], [1, 2], [-1, 1], [3, 1]], device=device)
    want = by_definition(args._replace(topk_ids=torch.tensor([[-1, 0], [1, -1], [-1, 1], [0, 1]])))
    expert_map = torch.tensor([-1, 1, -1, 0], dtype=torch.int32, device=device)
    assert run(args._replace(topk_ids=ids), "none", expert_map=expert_map, out=args.x) is args.x
    assert ROUNDING(args.x, want) is None


def test_one_scale_for_each_expert(device):
    args = make_args(Problem(4, 32, 48, 2, 1, "fp8"), Draw(device))
    args = args._replace(w1_scale=args.w1_scale[:, :1].expand(2, 64, 1), w2_scale=args.w2_scale[:, :1].expand(2, 48, 1))
    got = run(args, "fp8", per_channel_quant=False, w1_scale=args.w1_scale[:, 0, 0], w2_scale=args.w2_scale[:, 0, 0])
    assert QUANTIZING(got, by_definition(args)) is None


@pytest.mark.parametrize(
    ("problem", "knobs"),
    [
        (Problem(140, 128, 32, 1, 1), {"BLOCK_M": 128, "UP_BLOCK_N": 64}),
        (Problem(5, 256, 272, 2, 1), {"UP_BLOCK_N": 128, "DOWN_BLOCK_N": 256}),
        (Problem(2, 128, 528, 2, 1), {"split_k": 4, "UP_BLOCK_N": 128}),
        (Problem(2, 24, 272, 2, 1, "fp8"), {"split_k": 4}),
        (Problem(2, 24, 400, 2, 1, "none", dtype="fp16"), {"split_k": 4}),
    ],
    ids=["tails", "quantizing-in-the-product", "split-blockwise", "split-per-channel", "split-fp16"],
)
def test_paths_that_the_heuristic_takes_only_at_real_sizes(problem, knobs, device):
    args = make_args(problem, Draw(device))
    reference(problem, args)
    with override("fused_experts", **knobs):
        assert TOLERANCES[problem.quant](run(args, problem.quant), args.out) is None


@pytest.mark.gpu
@pytest.mark.parametrize(("quant", "n", "k"), [("fp8-block", 384, 1168), ("none", 200, 328)])
@pytest.mark.parametrize("stages", [2, 4])
def test_the_ring_gathers_for_idle_busy_and_ragged_experts(quant, n, k, stages, device):
    if identify(device).arch != 90:
        pytest.skip("is about Hopper")
    counts = torch.tensor([0, 1, 63, 64, 65, 0, 128, 129, 191, 257, 3000, *[0] * 30, 7, 895])
    problem = Problem(1200, n, k, len(counts) - 1, 4, quant)  # The last count is of skipped choices.
    draw = Draw(device)
    ids = torch.repeat_interleave(counts).to(device)[draw.permutation(4800, torch.int64)]
    args = make_args(problem, draw)._replace(topk_ids=ids.view(1200, 4))
    reference(problem, args)
    with override("fused_experts", variant="gluon", num_stages=stages, band=2):
        first, *later = (run(args, quant) for _ in range(20))
    assert TOLERANCES[quant](first, args.out) is None
    assert all(torch.equal(first, each) for each in later)


@pytest.mark.parametrize(
    ("tokens", "experts", "launches"), [(500, 3, 1), (513, 3, 2), (700, 128, 2), (2200, 300, 2)], ids=str
)
def test_sorting_is_stable_in_one_launch_and_in_two(tokens, experts, launches, device):
    ids = Draw(device).integers((tokens, 8), torch.int64, -1, experts + 1)
    plan, planned = Plan(identify(device)), stand_in(ids)
    plan_route(plan, planned, planned, None, experts, None)
    assert len(plan.launches) == launches
    tensors = [ids]
    Program(plan, [planned], device).run(tensors, [ids.data_ptr()])
    ends, sources, places = tensors[1:4]
    local = ((ids >= 0) & (ids < experts)).flatten()
    order = ids.flatten().where(local, experts).argsort(stable=True)
    assert ends.tolist() == ids.flatten()[local].bincount(minlength=experts).cumsum(0).tolist()
    assert places.tolist() == order.argsort().where(local, -1).tolist()
    assert sources[: ends[-1]].tolist() == (order[: ends[-1]] // 8).tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"activation": "gelu"}, "activation must be 'silu'"),
        ({"block_shape": [64, 64]}, r"block_shape must be \[128, 128\]"),
        ({"per_channel_quant": True}, "block_shape needs"),
        ({"w1_scale": None}, "w1_scale must be a tensor"),
        ({"block_shape": None}, r"w1_scale must have shape \[2, 256, 1\]"),
        ({"use_fp8_w8a8": False, "block_shape": None}, "w1 must have dtype torch.bfloat16"),
    ],
)
def test_bad_options(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run(make_args(Problem(2, 128, 256, 2), Draw("cpu")), "fp8-block", **change)


def test_blockwise_weights_must_split_between_blocks():
    args = make_args(Problem(2, 128, 128, 2), Draw("cpu"))
    with pytest.raises(ValueError, match="multiple of 256 rows"):
        run(args._replace(w1=torch.zeros(2, 384, 128, dtype=FP8)), "fp8-block")


@pytest.mark.gpu
@every_format
def test_in_deterministic_mode_a_token_does_not_depend_on_its_batch(quant, device, monkeypatch):
    monkeypatch.setenv("TILEFIT_DETERMINISTIC", "1")
    reload()
    args = make_args(Problem(1500, 256, 1024, 16, 4, quant), Draw(device))
    whole = run(args, quant)
    for rows in (slice(7, 8), slice(3, 27), slice(900, 1200)):
        part = args._replace(x=args.x[rows], topk_weights=args.topk_weights[rows], topk_ids=args.topk_ids[rows])
        assert torch.equal(run(part, quant), whole[rows])


@pytest.mark.gpu
def test_a_workspace_and_weights_of_more_than_2_to_the_31_elements(device):
    problem = Problem(40_000, 384, 7168, 400, 8)
    args = make_args(problem, Draw(device))
    got = run(args, "fp8-block")
    last = args._replace(x=args.x[-4:], topk_weights=args.topk_weights[-4:], topk_ids=args.topk_ids[-4:])
    assert QUANTIZING(got[-4:], by_definition(last)) is None
    assert got.isfinite().all()


def test_an_experts_result_may_pass_fp16s_range_before_its_weight(device):
    x, w1, w2 = (torch.full(*each, device=device) for each in (((1, 64), 1.0), ((2, 64, 64), 0.5), ((2, 64, 32), 2.5)))
    w2[1] = 0.01
    weights, ids = torch.tensor([[0.125, 0.875]], device=device), torch.tensor([[0, 1]], device=device)
    out = fused_experts(x.half(), w1.half(), w2.half(), weights, ids)
    # 81,920 / 8 + 327.8 · 7 / 8 = 10,527, and fp16 has steps of 8 there.
    assert out.tolist() == [[10_528] * 64]
