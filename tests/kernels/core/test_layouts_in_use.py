"""What an operator remembers of its calls."""

import gc
import random

import pytest
import torch

from tilefit import kernels
from tilefit.kernels.core import layouts, operator
from tilefit.kernels.core.plan import Unsupported, stand_in
from tilefit.kernels.core.program import Program
from tilefit.kernels.products.scaled import SCALED_MM


@pytest.fixture
def planned(monkeypatch):
    """The batch size of each call that has been planned. Nothing is launched."""
    sizes, prepare = [], operator.Operator._prepare

    def noting(self, args, *rest):
        sizes.append(len(args[0]))
        return prepare(self, args, *rest)

    monkeypatch.setenv("TILEFIT_SHIPPED", "0")
    monkeypatch.setattr(Program, "run", lambda self, tensors, addresses: tensors.append(None))
    monkeypatch.setattr(operator.Operator, "_prepare", noting)
    return sizes


@pytest.fixture
def call(device):
    a, scales = torch.ones(1024, 64, dtype=torch.int8, device=device), torch.ones(1024, device=device)

    def run(*sizes):
        for m in sizes:
            kernels.int8_scaled_mm(a[:m], a[:64].T, scales[:m], scales[:64], torch.half)

    return run


def test_prefill_evicts_neither_decode_nor_the_step_in_progress(call, planned, monkeypatch):
    monkeypatch.setattr(layouts, "_MAX_RECENT", 4)
    monkeypatch.setattr(layouts, "_MAX_OLDER", 8)
    decodes, prefills = [1, 2, 4, 8, 16], random.Random(0).sample(range(100, 1000), 40)
    call(*decodes, *prefills, 1024, 1023)
    planned.clear()
    call(*decodes, 1024, 1023)
    assert planned == []
    call(max(prefills[:30]))
    assert len(planned) == 1


def test_a_reload_plans_few_of_many_layouts_and_no_old_choice_survives(call, planned, monkeypatch):
    monkeypatch.setattr(operator, "_MAX_REPLANNED", 9)
    call(*range(1, 41), 1000)
    planned.clear()
    kernels.reload()
    assert planned == [1, 2, 4, 8, 16, 32, 40, 1000, 3]
    planned.clear()
    call(1, 3, 1000, 39)
    assert planned == [39]


@pytest.mark.parametrize("op", ["shuffle_rows", pytest.param("int8_scaled_mm", marks=pytest.mark.gpu)])
def test_a_layout_leaves_little_for_the_garbage_collector(op, call, planned, device):
    """The interpreter must keep a launch's tuples, which a GPU's launcher flattens. So it gets a kernel without any."""
    x, sources = torch.ones(4, 64, device=device), torch.zeros(256, dtype=torch.int32, device=device)

    def gather(*sizes):
        for m in sizes:
            kernels.shuffle_rows(x, sources[:m], (m, 64))

    call = gather if op == "shuffle_rows" else call
    call(100)
    gc.freeze()  # Only newer objects are then visited and listed.
    try:
        call(*range(101, 201))
        for _ in range(4):  # Each collection lets go of one level of nested tuples.
            gc.collect()
        assert len(gc.get_objects()) < 100 * 30
    finally:
        gc.unfreeze()


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[1:, 3::2].T, lambda x: x[:0], lambda x: x[0].expand(5, 16)])
def test_a_described_tensor_keeps_its_layout(view):
    tensor = stand_in(view(torch.empty(4, 16, dtype=torch.bfloat16)))
    again = stand_in(layouts.rebuilt(layouts.described(tensor)))
    assert (again.shape, again.stride(), again.dtype) == (tensor.shape, tensor.stride(), tensor.dtype)
    assert again.storage_offset() == tensor.storage_offset()


def test_a_variant_that_cannot_read_the_layout_is_logged_once(call, planned, monkeypatch, caplog):
    variant = SCALED_MM.variant("triton")
    choices, plan = operator.Chooser.choices, variant.plan

    def two_depths(self, *subject):
        *_, last = choices(self, *subject)
        return [last._replace(config=last.config | {"num_stages": stages}) for stages in (3, 2)]

    def refuses_three(target, problem, args, config):
        if config["num_stages"] == 3:
            raise Unsupported("the rows must be aligned")
        plan(target, problem, args, config)

    monkeypatch.setattr(operator, "_unreadable", set())
    monkeypatch.setattr(operator.Chooser, "choices", two_depths)
    monkeypatch.setitem(vars(variant), "plan", refuses_three)
    call(5, 6)
    (message,) = caplog.messages
    assert "int8_scaled_mm m=5 " in message and message.endswith("without variant=triton: the rows must be aligned")
