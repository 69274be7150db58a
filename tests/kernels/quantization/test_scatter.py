import pytest
import torch
from calls.quantization import marked, scatter
from hypothesis import given, settings
from hypothesis import strategies as st

from tilefit.kernels import override, per_token_quant_fp8_ue8m0, per_token_quant_fp8_ue8m0_scatter
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.dtypes import FP8
from tilefit.kernels.core.tolerance import bits

pytestmark = pytest.mark.kernel


def buffers(draw, experts, m_max, k, words):
    return marked(draw.empty((experts, m_max, k), FP8)), marked(draw.empty((experts, words, m_max), torch.int32))


def test_worked_example(device):
    q, s = buffers(Draw(device), 2, 4, 256, 2)
    x = torch.ones(1, 256, dtype=torch.bfloat16, device=device)
    index = torch.tensor([6], dtype=torch.int32, device=device)
    per_token_quant_fp8_ue8m0_scatter(x, q, s, index, torch.zeros_like(index), 1, 4, 32)
    assert (bits(q) != 0x33).any(2).nonzero().tolist() == [[1, 2]]
    assert (q.float()[1, 2] == 256).all()
    assert s.flatten().tolist() == [0x77777777 if offset in (10, 14) else 0x33 for offset in range(16)]


@pytest.mark.parametrize("evict", ["normal", "first"])
@settings(max_examples=6)
@given(
    rows=st.integers(1, 4),
    topk=st.sampled_from([5, 1, 32]),
    group=st.sampled_from([128, 32, 20]),
    dtype=st.sampled_from([torch.int32, torch.int64]),
    shape=st.sampled_from(["flat", "by token"]),
)
def test_routed_choices_get_the_unscattered_bytes(rows, topk, group, dtype, shape, evict, device):
    draw, k, experts, m_max = Draw(device), 12 * group, 19, 7
    x = draw.normal((rows, k), torch.bfloat16)
    x[-1, :group] = 0
    ids = draw.integers((rows * topk,), dtype, -1, 3)
    destinations = torch.where(ids < 0, 2**31 - 1, draw.permutation(experts * m_max, dtype)[: rows * topk] - 20)
    (q, s), (want_q, want_s) = (buffers(draw, experts, m_max, k, 3) for _ in range(2))
    indices = [each if shape == "flat" else each.view(rows, topk) for each in (destinations, ids)]

    with override("per_token_quant_fp8_ue8m0_scatter", evict=evict):
        per_token_quant_fp8_ue8m0_scatter(x, q, s, *indices, topk, m_max, group)

    codes, words = per_token_quant_fp8_ue8m0(x, group)
    for choice, (destination, expert_id) in enumerate(zip(destinations.tolist(), ids.tolist(), strict=True)):
        if destination >= 0 and expert_id >= 0:
            expert, row = divmod(destination, m_max)
            want_q[expert, row], want_s[expert, :, row] = codes[choice // topk], words[choice // topk]
    assert torch.equal(bits(q), bits(want_q)) and torch.equal(s, want_s)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"m_max": 16}, "m_max must be 32"),
        ({"topk": 3}, r"src2dst must have shape \[6\], got \[4\]"),
        ({"group_size": 128}, "x must have a multiple of 4 groups in a row, got 2"),
    ],
)
def test_bad_arguments(changes, message, device):
    with pytest.raises(ValueError, match=message):
        per_token_quant_fp8_ue8m0_scatter(**scatter(Draw(device), 2) | changes)
