"""Every kind of argument that Triton takes, through a registered kernel."""

import json

import every_argument
import pytest
import torch
import triton.language as tl
from every_argument import config, reference, registered

pytestmark = pytest.mark.kernel


@pytest.fixture
def x(device):
    if device.type == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("descriptors need sm_90")
    return torch.arange(300.0, device=device).view(3, 100)


def test_every_kind_of_argument_reaches_the_kernel(x):
    op = registered(config(32), config(64))
    for options in ({}, {"bias": x[0]}, {"flag": False}, {"dtype": tl.int32}, {"mode": ""}, {"factors": (3, 0.25)}):
        for rows in (x, x + 1):
            assert torch.equal(op(rows, **options), reference(rows, **options))


def test_a_graph_breaks_at_an_operator_whose_arguments_pytorch_has_no_type_for(x):
    op = registered(config(32))
    assert torch.equal(torch.compile(lambda x: op(x + 1), backend="eager")(x), reference(x + 1))


def test_arguments_that_cannot_key_a_layout_are_named(x):
    op = registered(config(32))
    with pytest.raises(TypeError, match="factors holds tensors; pass each as an argument"):
        op(x, factors=(x, x))
    with pytest.raises(TypeError, match="factors must be hashable, as a tuple is, but is a list"):
        op(x, factors=[2, 0.5])


def test_they_compile_for_sm_90_and_reach_the_driver(python, tmp_path):
    report = json.loads(python(every_argument.__file__, tmp_path, TRITON_INTERPRET=None))
    descriptor, *types = report.pop("types")
    assert descriptor.replace(" ", "") == "tensordesc<fp32[1,32]>"
    assert types == ["*fp32", "i32", "*i32", "*fp32", "i32", "i64", "i64", "u1", "fp32"]
    assert report == {
        "first": 128,
        "shared with workers": True,
        "options": [2, 64, True, False],
        "overridden": True,
        "launched": [0, 400, 800, [1, 32], "nan", 0],
    }


@pytest.mark.gpu
def test_a_config_that_does_not_compile_is_passed_over(x):
    with pytest.warns(UserWarning, match="passing over mixed variant=triton BLOCK=128"):
        assert torch.equal(registered(config(128), config(32))(x), reference(x))
