"""Every operator on the arguments that its peers get wrong: empty, strided, misaligned and invalid ones."""

from unittest import mock

import pytest
import torch
from calling import (
    assert_match,
    check,
    function_of,
    gaps_are_untouched,
    map_tensors,
    padded,
    reference_results,
    relaid,
    results,
    tensors_in,
    transposed_in_memory,
)
from calls import all_calls
from hypothesis import given, settings
from hypothesis import strategies as st

import tilefit.kernels
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.dtypes import FLOATS
from tilefit.kernels.core.registry import OPERATORS
from tilefit.kernels.core.tolerance import bits, exact
from tilefit.kernels.grouped import rowwise_variants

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


def check_every_layout(call, rows, device):
    check(call, call.make(Draw(device), rows))
    for seed, layout in enumerate(LAYOUTS.values()):
        arguments = map_tensors(relaid, call.make(Draw(device, seed), rows))
        check_relaid(call, arguments, dict.fromkeys(arguments, layout))


@every_call
def test_other_layouts_after_a_contiguous_call(call, device):
    check_every_layout(call, 4, device)


@pytest.mark.parametrize("call", [call for call in all_calls() if call.op == "fused_experts"], ids=lambda c: c.label)
def test_other_layouts_of_an_moe_layer_that_runs_row_by_row(call, device, monkeypatch):
    planned = mock.Mock(wraps=rowwise_variants._plan_both)
    monkeypatch.setattr(rowwise_variants, "_plan_both", planned)
    check_every_layout(call, 1, device)
    assert planned.call_count > 1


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


every_writing_call = pytest.mark.parametrize(
    "call", [call for call in all_calls() if call.writes], ids=lambda call: f"{call.op}-{call.label}"
)


@every_call
def test_negative_views(call, device):
    def negated(tensor):
        return torch._neg_view(-tensor) if tensor.dtype in FLOATS else tensor

    arguments = call.make(Draw(device), 4)
    inputs = {name: value for name, value in arguments.items() if name not in call.writes}
    want = reference_results(call, arguments)
    assert_match(call, results(call, arguments | map_tensors(negated, inputs)), want)
    if any(tensor.dtype in FLOATS for tensor in tensors_in([arguments[name] for name in call.writes])):
        with pytest.raises(ValueError, match="must not be a negative view"):
            results(call, map_tensors(negated, arguments))


@every_writing_call
def test_an_input_in_an_outputs_memory_is_read_before_it_is_written(call, device):
    arguments = call.make(Draw(device), 4)
    inputs = [name for name in arguments if name not in call.writes and tensors_in(arguments[name])]
    for name in inputs[:2]:
        buffer = torch.zeros(1 << 20, dtype=torch.uint8, device=device)

        def moved(tensor, buffer=buffer):
            view = buffer.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
            bits(view).copy_(bits(tensor))
            return view

        output = call.writes[0]
        check(call, arguments | {each: map_tensors(moved, arguments[each]) for each in (output, name)})


@every_writing_call
def test_an_output_whose_rows_overlap_is_refused(call, device):
    arguments = call.make(Draw(device), 4)
    name = call.writes[0]
    overlapping = map_tensors(lambda tensor: tensor.as_strided(tensor.shape, [1] * tensor.dim()), arguments[name])
    with pytest.raises(ValueError, match="must not repeat its elements"):
        function_of(call)(**arguments | {name: overlapping})
