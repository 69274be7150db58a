"""MoE layers of a token or two, which are neither sorted nor combined."""

import pytest
import torch
from checking import assert_right
from hypothesis import given, settings
from hypothesis import strategies as st

from tilefit.kernels.core.device import identify
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.program import Runner
from tilefit.kernels.grouped import layer, layer_4bit
from tilefit.kernels.grouped.experts import FUSED_EXPERTS
from tilefit.kernels.grouped.experts_4bit import FUSED_EXPERTS_4BIT
from tilefit.kernels.grouped.gating import ACTIVATIONS

pytestmark = pytest.mark.kernel

WIDE = {"variant": "rowwise", "UP_BLOCK_N": 8, "up_warps": 1, "DOWN_BLOCK_N": 16, "down_warps": 2}


@pytest.mark.parametrize(
    "problem",
    [
        layer.Problem(1, 128, 144, 3, 3),
        layer.Problem(2, 48, 528, 2, 2, "fp8", ep=2, dtype="fp16", mapped=True),
        layer.Problem(1, 136, 264, 4, 3, "none"),
    ],
    ids=lambda problem: problem.quant,
)
def test_ragged_steps_and_spare_slots(problem, device):
    assert_right(FUSED_EXPERTS, problem, [WIDE], device)


@settings(max_examples=4)
@given(st.sampled_from(layer_4bit.QUANTS), st.sampled_from(ACTIVATIONS), st.booleans(), st.integers(1, 3))
def test_4bit_weights_with_any_activation(device, quant, activation, extras, topk):
    options = {"activation": activation, "bias": extras, "zeros": extras and quant == "int4"}
    assert_right(FUSED_EXPERTS_4BIT, layer_4bit.Problem(1, 32, 96, 3, topk, quant, **options), [WIDE], device)


def test_a_skipped_choice_adds_nothing_whatever_the_unchosen_weights_hold(device):
    problem = layer.Problem(3, 16, 32, 3, 2, "none")
    args = layer.make_args(problem, Draw(device))
    args.topk_ids.copy_(torch.tensor([[1, -1], [-1, 3], [0, 0]]))
    args.w1[2] = args.w2[2] = args.topk_weights[0, 1] = args.topk_weights[1] = torch.nan
    layer.reference(problem, args)
    in_place = args._replace(out=args.x)
    Runner(FUSED_EXPERTS, problem, in_place, WIDE)(in_place)
    assert layer.TOLERANCES["none"](args.x, args.out) is None and not args.x[1].any()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "fields"),
    [
        (FUSED_EXPERTS, (2, 512, 2048, 128, 10)),
        (FUSED_EXPERTS, (1, 14336, 4096, 2, 2, "fp8")),
        (FUSED_EXPERTS_4BIT, (1, 256, 7168, 32, 8, "int4", 2, 128, True)),
        (FUSED_EXPERTS_4BIT, (2, 352, 2880, 32, 4, "nvfp4")),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_searched_configs_at_real_sizes(kernel, fields, device):
    problem = kernel.problem(*fields)
    configs = [each for each in kernel.space(problem, identify(device)) if each["variant"] == "rowwise"]
    assert_right(kernel, problem, configs[::4], device)
