import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tilefit import kernels
from tilefit.kernels.core.aliasing import Aliasing
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.dtypes import FP8

SCHEMA = torch._C.parse_schema("f(Tensor x, int unused, Tensor(a!) out) -> ()")
MEMORY = torch.arange(256, dtype=torch.int16)


@st.composite
def views(draw):
    axes = draw(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), max_size=3))
    return MEMORY.as_strided([size for size, _ in axes], [stride for _, stride in axes], draw(st.integers(0, 12)))


def elements(view):
    return view.flatten().tolist()


@settings(max_examples=200)
@given(views())
def test_an_output_is_refused_exactly_when_it_repeats_an_element(out):
    try:
        Aliasing(SCHEMA, ()).check_outputs((None, 0, out))
    except ValueError:
        assert len(set(elements(out))) < out.numel()
    else:
        assert len(set(elements(out))) == out.numel()


@settings(max_examples=200)
@given(views(), views())
def test_an_input_is_copied_exactly_when_it_shares_an_element(x, out):
    aliasing, shared = Aliasing(SCHEMA, ()), bool(set(elements(x)) & set(elements(out)))
    given_x, _, given_out = aliasing.separated((x, 0, out))
    assert given_out is out and torch.equal(given_x, x) and (given_x is not x) == shared
    assert not shared or x.data_ptr() - out.data_ptr() in aliasing.pairs((x, 0, out))[0].touching


def test_an_input_that_may_be_the_output_is_copied_only_when_shifted():
    aliasing = Aliasing(SCHEMA, ("x",))
    same, shifted = (MEMORY[:8], 0, MEMORY[:8]), (MEMORY[1:9], 0, MEMORY[:8])
    assert aliasing.separated(same) is same and aliasing.separated(shifted) is not shifted


@pytest.mark.kernel
def test_a_product_into_its_own_input_after_a_call_of_the_same_layout(device):
    a, weights = (Draw(device).normal(shape, torch.bfloat16) for shape in ((16, 256), (256, 256)))
    want = kernels.dsv3_fused_a_gemm(a, weights.T, torch.empty_like(a))
    assert torch.equal(kernels.dsv3_fused_a_gemm(a, weights.T, output=a), want)


@pytest.mark.kernel
def test_two_outputs_in_the_same_memory_are_refused(device):
    memory = torch.zeros(64, device=device)
    with pytest.raises(ValueError, match="output_q and output_s must not share memory"):
        kernels.sgl_per_token_quant_fp8(torch.ones(4, 64, device=device), memory.view(FP8).view(4, 64), memory[:4])
    assert not memory.any()


def test_a_users_kernel_gets_overlapping_arguments_as_they_are():
    aliasing, args = Aliasing(SCHEMA, None), (MEMORY[1:9], 0, MEMORY[:1].expand(8))
    aliasing.check_outputs(args)
    assert aliasing.separated(args) is args and aliasing.separated(shifted := (args[0], 0, MEMORY[:8])) is shifted
