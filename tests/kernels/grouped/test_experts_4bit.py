from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from calls.grouped import arguments_4bit
from hypothesis import given, settings
from hypothesis import strategies as st

from tilefit.kernels import fused_experts, override, reload
from tilefit.kernels.core.device import identify
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.tolerance import Close
from tilefit.kernels.formats import int4
from tilefit.kernels.grouped.gating import gated
from tilefit.kernels.grouped.layer_4bit import QUANTS, TOLERANCE, Problem, make_args, reference

pytestmark = pytest.mark.kernel


def run(problem, args, **changes):
    return fused_experts(**arguments_4bit(problem, args) | changes)


def test_gpt_oss_experts_as_transformers_runs_them(device):
    modeling = pytest.importorskip("transformers.models.gpt_oss.modeling_gpt_oss")
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    problem = Problem(4, 32, 96, 2, 2, activation="swigluoai", bias=True, dtype="fp16")
    args = make_args(problem, Draw(device))
    args.x.mul_(6)  # So that the clamps matter.
    config = modeling.GptOssConfig(hidden_size=96, intermediate_size=32, num_local_experts=2)
    config._experts_implementation = "eager"
    theirs = modeling.GptOssExperts(config).to(device)
    for name, weights in {"gate_up_proj": args.up, "down_proj": args.down}.items():
        getattr(theirs, name).data = convert_moe_packed_tensors(
            weights.codes.unflatten(2, (-1, 16)), weights.scales
        ).float()
        getattr(theirs, f"{name}_bias").data = weights.bias.float()
    with torch.no_grad():
        want = theirs(args.x.float(), args.topk_ids.long(), args.topk_weights)
    # The intermediate and the output are rounded to fp16, by up to 2^-11 each.
    assert Close(6e-4, 3e-3)(run(problem, args), want) is None


def test_the_clamp_is_deepseek_v4s():
    modeling = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    x = Draw("cpu").normal((4, 64), torch.float32, 12)
    theirs = modeling.DeepseekV4Experts._apply_gate(SimpleNamespace(limit=10.0, act_fn=F.silu), x)
    assert torch.equal(gated(x, "silu", 10.0), theirs)


@pytest.mark.parametrize(
    ("activation", "limit", "splits"),
    [("silu", 0.5, 2), ("gelu", None, 1), ("gelu_tanh", None, 1), ("swigluoai_uninterleave", 1.0, 4)],
)
def test_activations_and_a_bias_that_split_sums_get_once(activation, limit, splits, device):
    problem = Problem(5, 32, 160, 1, 1, "nvfp4", activation=activation, bias=True, dtype="fp16")
    args = make_args(problem, Draw(device))
    alphas = {"g1_alphas": args.g1_alphas[:, 0], "g2_alphas": args.g2_alphas[:, 0]}
    spread = {name: each[:, None].expand_as(getattr(args, name)) for name, each in alphas.items()}
    reference(problem, args._replace(limit=limit or torch.inf, **spread))
    with override("fused_experts_4bit", variant="triton", split_k=splits):
        got = run(problem, args, gemm1_clamp_limit=limit, **alphas)
    assert Close(6e-4, 3e-3)(got, args.out) is None


@settings(max_examples=3)
@given(st.sampled_from(int4.GROUPS[::-1]), st.sampled_from([3, 1]), st.sampled_from([True, False]))
def test_int4_groups_and_zeros_with_skipped_choices_in_place(device, group, count, zeros):
    problem = Problem(3, group, group * count, 2, 2, "int4", group=group, zeros=zeros)
    args = make_args(problem, Draw(device, count))._replace(
        topk_ids=torch.tensor([[1, -1], [-1, 2], [1, 1]], device=device), factor=2.5
    )
    reference(problem, args)
    with override("fused_experts_4bit", variant="triton", DOWN_BLOCK_N=256):
        assert run(problem, args, routed_scaling_factor=2.5, out=args.x) is args.x
    assert TOLERANCE(args.x, args.out) is None and not args.x[1].any()


def test_scales_and_zeros_in_a_checkpoints_layout(device):
    problem = Problem(3, 32, 96, 2, 2, "int4", zeros=True)
    args = make_args(problem, Draw(device))
    reference(problem, args)
    stored = {name: getattr(args, name).contiguous() for name in ("w1_scale", "w2_scale", "w1_zp", "w2_zp")}
    assert TOLERANCE(run(problem, args, **stored), args.out) is None


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("problem", "tile", "gather"),
    [
        (Problem(700, 352, 2880, 4, 2, activation="swigluoai", bias=True), (256, 128), "ahead"),
        (Problem(500, 384, 896, 3, 2, "int4", 2, 128, True, "gelu", dtype="fp16", mapped=True), (128, 256), "ahead"),
        (Problem(300, 928, 672, 5, 3, "nvfp4", activation="relu2_no_mul"), (128, 256), "inside"),
        (Problem(200, 192, 448, 160, 6, "int4", group=64, zeros=True), (16, 64), "inside"),
        (Problem(90, 96, 352, 6, 2, "nvfp4", activation="swigluoai_uninterleave", bias=True), (64, 128), "inside"),
    ],
    ids=str,
)
def test_the_rings_tiles_of_every_height(problem, tile, gather, device):
    if identify(device).arch != 90:
        pytest.skip("the ring is for Hopper")
    args = make_args(problem, Draw(device))
    args.topk_ids[::7, 0] = -1
    reference(problem, args)
    knobs = {"BLOCK_M": tile[0], "BLOCK_N": tile[1], "programs_per_sm": 1, "down_programs_per_sm": 1, "gather": gather}
    with override("fused_experts_4bit", variant="ring", **knobs):
        assert TOLERANCE(run(problem, args), args.out) is None


@pytest.mark.parametrize(
    ("quant", "change", "message"),
    [
        ("mxfp4", {"use_nvfp4_w4a16": True}, "must come alone"),
        ("mxfp4", {"use_fp8_w8a8": True}, "must come alone"),
        ("mxfp4", {"use_mxfp4_w4a16": False, "w1_bias": torch.ones(2, 64)}, "w1_bias must be None without use_int4"),
        ("mxfp4", {"block_shape": [0, 32]}, "block_shape must be None with use_mxfp4_w4a16"),
        ("mxfp4", {"activation": "tanh"}, "activation must be 'silu', 'gelu'"),
        ("mxfp4", {"activation": "relu2_no_mul"}, r"w2 must have shape \[2, 64, 32\]"),
        ("mxfp4", {"activation": "gelu", "gemm1_clamp_limit": 7}, "gemm1_clamp_limit must be None with activation"),
        ("mxfp4", {"gemm1_clamp_limit": 0}, "gemm1_clamp_limit must be positive"),
        ("mxfp4", {"g2_alphas": torch.ones(2)}, "g2_alphas must be None without use_nvfp4_w4a16"),
        ("mxfp4", {"w1_zp": torch.ones(2)}, "w1_zp must be None without use_int4_w4a16"),
        ("nvfp4", {"g1_alphas": None}, "g1_alphas must be a tensor"),
        ("nvfp4", {"g1_alphas": torch.ones(2, 2)}, r"g1_alphas must have shape \[2\] or \[2, 64\]"),
        ("int4", {"block_shape": None}, r"block_shape must be \[0, 32\]"),
        ("int4", {"block_shape": [0, 64]}, "w1 must be non-empty, with a multiple of 128 rows"),
        ("int4", {"block_shape": [0, 128]}, "hidden_states must have a multiple of 128 columns"),
    ],
)
def test_bad_options(quant, change, message):
    problem = Problem(2, 32, 64, 2, quant=quant)
    with pytest.raises((TypeError, ValueError), match=message):
        run(problem, make_args(problem, Draw("cpu")), **change)


@pytest.mark.gpu
@pytest.mark.parametrize("quant", QUANTS)
def test_in_deterministic_mode_a_token_does_not_depend_on_its_batch(quant, device, monkeypatch):
    monkeypatch.setenv("TILEFIT_DETERMINISTIC", "1")
    reload()
    problem = Problem(1500, 352, 2880, 16, 4, quant, activation="swigluoai", bias=True)
    args = make_args(problem, Draw(device))
    reference(problem, args)
    whole = run(problem, args)
    assert TOLERANCE(whole, args.out) is None
    for rows in (slice(7, 8), slice(900, 1200)):
        part = {"hidden_states": args.x[rows], "topk_weights": args.topk_weights[rows], "topk_ids": args.topk_ids[rows]}
        assert torch.equal(run(problem, args, **part), whole[rows])
