"""The joined launch against the two operators that it stands for, bit for bit."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tilefit import kernels
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.tolerance import exact

pytestmark = pytest.mark.kernel


@settings(max_examples=12)
@given(data=st.data())
def test_it_equals_the_rotation_and_then_the_write(device, monkeypatch, data):
    monkeypatch.setenv("TILEFIT_DETERMINISTIC", "1")
    sizes = (1, 12), (1, 5), (1, 3), (1, 40), (1, 7)
    tokens, heads, kv_heads, half, page = (data.draw(st.integers(*bounds)) for bounds in sizes)
    rotated, cached = 2 * data.draw(st.integers(1, half)), data.draw(st.integers(0, tokens))
    draw, width = Draw(device, tokens), 2 * half
    query, key, value = (draw.normal((tokens, count, width), torch.bfloat16) for count in (heads, kv_heads, kv_heads))
    gains, table = draw.normal((2, width), torch.bfloat16), draw.normal((20, rotated), torch.float32)
    positions, slots = draw.integers((tokens,), torch.int32, 0, 20), draw.permutation(16 * page, torch.int64) - 3
    got, want = draw.normal((16, kv_heads, page, 2 * width), torch.bfloat16).repeat(2, 1, 1, 1, 1)

    angles = (positions, table) if data.draw(st.booleans()) else (None, table[positions])
    results = kernels.rope_and_cache_kv(query, key, value, got, slots[:cached], *angles, *gains, 0.1)
    apart = kernels.qk_norm_rope(query.flatten(1), key.flatten(1), *gains, 0.1, positions, table)
    kernels.concat_and_cache_kv(apart[1].view(key.shape), value, want, slots[:cached])
    assert [exact(each.flatten(1), other) for each, other in zip(results, apart, strict=True)] == [None, None]
    assert exact(got, want) is None


def test_a_cache_without_pages_takes_no_write(device):
    draw = Draw(device)
    query, key, value = draw.normal((3, 4, 2, 16), torch.float16)
    table = torch.cat([torch.ones(4, 8), torch.zeros(4, 8)], 1).to(device)
    cache, slots = key.new_empty(0, 2, 1, 32), torch.arange(4, device=device)
    results = kernels.rope_and_cache_kv(query, key, value, cache, slots, None, table)
    assert torch.equal(results[0], query) and torch.equal(results[1], key)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"k_weight": None}, "k_weight must be a tensor"), ({"positions": None}, "a row for each of 4 tokens, got 3")],
)
def test_arguments_that_need_each_other_are_named(device, change, message):
    heads, slots = torch.zeros(4, 2, 16, dtype=torch.float16, device=device), torch.arange(4, device=device)
    gains = dict.fromkeys(["q_weight", "k_weight"], heads[0, 0])
    options = {"positions": slots, "cos_sin_cache": heads[:3, 0]} | gains | change
    with pytest.raises((TypeError, ValueError), match=message):
        kernels.rope_and_cache_kv(heads, heads, heads, heads.new_zeros(1, 2, 4, 32), slots, **options)
