"""Every operator on the arguments that its peers get wrong: empty, strided, misaligned and invalid ones."""

import pytest
import torch
from calling import (
    check,
    function_of,
    gaps_are_untouched,
    map_tensors,
    padded,
    relaid,
    tensors_in,
    transposed_in_memory,
)
from calls import all_calls
from hypothesis import given, settings
from hypothesis import strategies as st

import tilefit.kernels
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.registry import OPERATORS
from tilefit.kernels.core.tolerance import exact

pytestmark = pytest.mark.kernel
every_call = pytest.mark.parametrize("call", all_calls(), ids=lambda call: f"{call.op}-{call.label}")

LAYOUTS = {
    "row-strided": lambda tensor: padded(tensor, 128),
    "misaligned": lambda tensor: relaid(tensor, offset=1),
    "transposed": transposed_in_memory,
}


def check_relaid(call, arguments, layouts):
    arguments = arguments | {
        name: map_tensors(layout, arguments[name]) for name, layout in layouts.items() if name not in call.layout_fixed
    }
    check(call, arguments)
    for name in set(call.writes) - set(call.layout_fixed):
        assert all(map(gaps_are_untouched, tensors_in(arguments[name]))), f"wrote outside {name}"


def test_every_operator_has_a_sample_call():
    public = {getattr(tilefit.kernels, op) for op in OPERATORS if op in tilefit.kernels.__all__}
    assert public <= {function_of(call) for call in all_calls()}


@every_call
def test_no_rows(call, device):
    check(call, call.make(Draw(device), 0))


@every_call
def test_other_layouts_after_a_contiguous_call(call, device):
    check(call, call.make(Draw(device), 4))
    for seed, layout in enumerate(LAYOUTS.values()):
        arguments = map_tensors(relaid, call.make(Draw(device, seed), 4))
        check_relaid(call, arguments, dict.fromkeys(arguments, layout))


@every_call
@settings(max_examples=3)
@given(data=st.data())
def test_generated_strides(call, device, data):
    arguments = call.make(Draw(device), data.draw(st.integers(1, 9), label="rows"))
    gaps = st.tuples(st.sampled_from([3, 0, 16]), st.sampled_from([2, 1]), st.sampled_from([0, 1, 16]))
    drawn = {name: data.draw(gaps, label=name) for name in arguments if tensors_in(arguments[name])}
    check_relaid(call, arguments, {name: lambda tensor, gap=gap: padded(tensor, *gap) for name, gap in drawn.items()})


SPOILERS = {
    "dtype": lambda tensor: torch.zeros(tensor.shape, dtype=torch.complex128, device=tensor.device),
    "shape": lambda tensor: torch.empty((7, 1, 1, 3, 11), dtype=tensor.dtype, device=tensor.device),
    "device": lambda tensor: tensor.to("cpu" if tensor.is_cuda else "meta"),
}


@every_call
@pytest.mark.parametrize("fault", SPOILERS)
def test_a_bad_tensor_is_named_and_nothing_is_written(call, fault, device):
    arguments = call.make(Draw(device), 4)
    written = tensors_in([arguments[name] for name in call.writes])
    before = [tensor.clone() for tensor in written]
    names = [name for name, value in arguments.items() if any(each.numel() for each in tensors_in(value))]
    for name in names:
        spoiled = map_tensors(SPOILERS[fault], arguments[name])
        # GPTQ's contract reads a `meta` index tensor as an absent one, and a lone tensor cannot disagree.
        if fault == "device" and (name in ("q_perm", "b_g_idx") or len(set(names) - {"q_perm"}) == 1):
            continue
        # Where an argument may have any rank, it is its partners that no longer fit.
        culprits = "|".join(names) if fault == "shape" else name
        with pytest.raises((TypeError, ValueError), match=rf"\b({culprits})\b"):
            function_of(call)(**arguments | {name: spoiled})
    assert all(exact(now, then) is None for now, then in zip(written, before, strict=True))
