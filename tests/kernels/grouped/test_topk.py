import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tilefit.kernels import topk_softmax
from tilefit.kernels.core.draw import Draw

pytestmark = pytest.mark.kernel


@settings(max_examples=6)
@given(st.integers(1, 200), st.integers(1, 10), st.booleans())
def test_the_choice_is_that_of_softmax_and_then_topk(device, experts, topk, renormalize):
    logits, topk = Draw(device, experts).normal((3, experts), torch.float32, 3), min(topk, experts)
    wanted, wanted_ids = logits.double().softmax(1).topk(topk)
    weights, ids = topk_softmax(logits, topk, renormalize)
    assert torch.equal(ids, wanted_ids.int())
    torch.testing.assert_close(weights, (wanted / wanted.sum(1, True) if renormalize else wanted).float())


def test_equal_logits_go_to_the_lower_id(device):
    logits = torch.tensor([[-0.0, 2.0, 0.0, 2.0, -1.0, 0.0]], dtype=torch.bfloat16, device=device)
    assert topk_softmax(logits, 4)[1].tolist() == [[1, 3, 0, 2]]


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("renormalize", [False, True])
def test_logits_that_are_not_finite_still_give_distinct_experts(device, renormalize):
    nan, inf = math.nan, math.inf
    logits = torch.tensor([[nan, nan, nan], [nan, -inf, 1], [0, inf, nan]], device=device)
    weights, ids = topk_softmax(logits, 2, renormalize)
    assert ids.tolist() == [[0, 1], [2, 0], [1, 0]]
    assert weights.tolist() == [[0, 0], [1, 0], [0, 0]]


def test_padding_gets_no_expert(device):
    logits, is_padding = (
        torch.tensor([[1.0, 2.0], [4.0, 3.0]], device=device),
        torch.tensor([False, True], device=device),
    )
    assert topk_softmax(logits, 2, is_padding=is_padding)[1].tolist() == [[1, 0], [-1, -1]]


@pytest.mark.parametrize(("experts", "topk"), [(4, 0), (4, 5), (64, 33), (1025, 2)])
def test_sizes_out_of_range(experts, topk):
    with pytest.raises(ValueError, match=f"got topk={topk} and {experts} experts"):
        topk_softmax(torch.zeros(1, experts), topk)
