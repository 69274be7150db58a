import math

import pytest
import torch
from calling import reference_results
from calls import Call

from tilefit.kernels import npu_grouped_matmul
from tilefit.kernels.core.draw import Draw

pytestmark = pytest.mark.kernel

COUNTS, ENDS = [3, 0, 6], [3, 3, 9]


def assert_close(got, want, dtype):
    assert [each.dtype for each in got] == [dtype] * len(want)
    for one, other in zip(got, want, strict=True):
        torch.testing.assert_close(one.double(), other, rtol=torch.finfo(dtype).eps, atol=1e-4)


@pytest.fixture
def floats(device):
    """x, weight, bias, and each group's result."""
    draw = Draw(device)
    x, weight, bias = (draw.normal(shape, torch.float16) for shape in ((9, 24), (3, 24, 20), (3, 20)))
    return (
        x,
        weight,
        bias,
        [rows.double() @ w.double() + b for rows, w, b in zip(x.split(COUNTS), weight, bias, strict=True)],
    )


@pytest.mark.parametrize("listed", [False, True], ids=["stacked", "listed"])
@pytest.mark.parametrize("on_host", [False, True], ids=["tensor", "list"])
@pytest.mark.parametrize("kind", [None, 1])
@pytest.mark.parametrize("split_item", [0, 3])
def test_rows_split_by_a_group_list(listed, on_host, kind, split_item, floats, device):
    x, weight, bias, want = floats
    sizes = COUNTS if kind else ENDS
    got = npu_grouped_matmul(
        [x],
        list(weight) if listed else [weight],
        bias=list(bias) if listed else [bias],
        group_list=sizes if on_host else torch.tensor(sizes, device=device),
        group_list_type=kind,
        split_item=split_item,
    )
    assert_close(got, want if listed and split_item < 2 else [torch.cat(want)], torch.float16)


@pytest.mark.parametrize("split_item", [1, 2])
def test_rows_given_as_a_list(split_item, floats):
    x, weight, bias, want = floats
    got = npu_grouped_matmul(x.split(COUNTS), list(weight), bias=list(bias), group_type=0, split_item=split_item)
    assert_close(got, want if split_item < 2 else [torch.cat(want)], torch.float16)


def test_unrelated_products(device):
    draw = Draw(device)
    x = [draw.normal(shape, torch.float32) for shape in ((2, 3, 8), (5, 17), (0, 4))]
    weight = [draw.normal(shape, torch.float32) for shape in ((8, 6), (17, 3), (4, 4))]
    assert_close(
        npu_grouped_matmul(x, weight), [a.double() @ b.double() for a, b in zip(x, weight, strict=True)], torch.float32
    )


def test_depth_split(floats, device):
    x, weight = floats[0].T, Draw(device).normal((9, 20), torch.float16)
    got = npu_grouped_matmul([x], [weight], group_list=COUNTS, group_list_type=1, group_type=2, split_item=2)
    want = [a.double() @ b.double() for a, b in zip(x.split(COUNTS, 1), weight.split(COUNTS), strict=True)]
    assert_close(got, [torch.stack(want)], torch.float16)


@pytest.mark.parametrize(
    ("act_type", "function"),
    [
        (None, lambda v: v),
        (1, lambda v: v.clamp(min=0)),
        (2, lambda v: v / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v**3)))),
        (4, lambda v: v / (1 + torch.exp(-1.702 * v))),
        (5, lambda v: v / (1 + torch.exp(-v))),
    ],
)
@pytest.mark.parametrize("whole_bias", [True, False], ids=["int32-bias", "float-bias"])
def test_int8(act_type, function, whole_bias, device):
    draw = Draw(device)
    x, weight = (draw.integers(shape, torch.int8, -128, 128) for shape in ((9, 48), (3, 48, 16)))
    bias = draw.integers((3, 16), torch.int32, -30000, 30000) if whole_bias else draw.normal((3, 16), torch.float32)
    scale, token_scale = draw.uniform((3, 16), torch.float32, 2e-5, 4e-5), draw.uniform((9,), torch.float32, 1, 2)
    expert = torch.tensor([0] * 3 + [2] * 6, device=device)
    sums = (x.double()[:, None] @ weight.double()[expert])[:, 0]
    factor = scale[expert] * token_scale[:, None]
    want = function((sums + bias[expert]) * factor if whole_bias else sums * factor + bias[expert])
    options = {"per_token_scale": [token_scale], "group_list": ENDS, "act_type": act_type, "output_dtype": 5}
    assert_close(npu_grouped_matmul([x], [weight], bias=[bias], scale=[scale], **options), [want], torch.float16)
    listed = npu_grouped_matmul([x], list(weight), bias=list(bias), scale=list(scale), **options)
    assert_close(listed, want.split(COUNTS), torch.float16)


def test_an_int8_sum_is_exact_beyond_24_bits(device):
    x = torch.full((1, 1152), 127, dtype=torch.int8, device=device)
    x[0, 0] = 126
    weight, scale = torch.full((1, 1152, 1), 127, dtype=torch.int8, device=device), torch.ones(1, 1, device=device)
    bias = torch.full((1, 1), -127 * 127 * 1152 + 128, dtype=torch.int32, device=device)
    assert npu_grouped_matmul([x], [weight], bias=[bias], scale=[scale], group_list=[1], output_dtype=5)[0].item() == 1


INT8 = {"x": [torch.zeros(9, 8, dtype=torch.int8)], "weight": [torch.zeros(3, 8, 8, dtype=torch.int8)]}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"offset": [torch.zeros(3, 8)]}, NotImplementedError, "offset"),
        ({"antiquant_scale": [torch.zeros(3, 8)]}, NotImplementedError, "antiquant_scale"),
        ({"group_list_type": 2}, NotImplementedError, "group_list_type"),
        ({"output_dtype": 3}, NotImplementedError, "output_dtype"),
        (INT8, NotImplementedError, "output_dtype"),
        (INT8 | {"scale": [torch.zeros(3, 8, dtype=torch.int64)], "output_dtype": 5}, NotImplementedError, "scale"),
        ({"weight": [torch.zeros(3, 8, 1, dtype=torch.int32)]}, NotImplementedError, "weight"),
        ({"x": [torch.zeros(9, 8, dtype=torch.float8_e4m3fn)], "output_dtype": 15}, NotImplementedError, "x must"),
        (INT8 | {"output_dtype": 5}, TypeError, "scale must be a tensor"),
        ({"scale": [torch.ones(3, 8)]}, ValueError, "need an int8 x"),
        ({"act_type": 3}, ValueError, "act_type"),
        ({"group_type": 1}, ValueError, "group_type"),
        ({"output_dtype": 99}, ValueError, "output_dtype"),
        ({"group_type": 2}, ValueError, "split_item"),
        ({"group_type": 0, "group_list": None}, TypeError, "group_list"),
        ({"group_list": [3, 2, 9]}, ValueError, "never fall"),
        ({"group_list": [3, 3, 10]}, ValueError, "up to 9"),
        ({"group_list": torch.tensor([3, 9])}, ValueError, r"group_list must have shape \[3\]"),
        ({"x": torch.zeros(9, 8)}, TypeError, "x must be a list"),
        ({"bias": [torch.zeros(8)] * 3}, ValueError, "bias must be a list of length 1"),
    ],
)
def test_refusals(change, error, message):
    with pytest.raises(error, match=message):
        npu_grouped_matmul(**{"x": [torch.zeros(9, 8)], "weight": [torch.zeros(3, 8, 8)], "group_list": ENDS} | change)


def test_plain_cpu_tensors_get_the_same_from_the_reference(floats):
    x, weight, bias, want = floats
    arguments = {"x": x.split(COUNTS), "weight": list(weight), "bias": list(bias), "group_type": 0, "split_item": 2}
    got = reference_results(Call("npu_grouped_matmul", "lists", None, tolerances=(None,)), arguments)
    assert_close(got, [torch.cat(want).cpu()], torch.float16)


def test_an_int8_sum_that_could_wrap_is_refused():
    x, weight = (torch.empty(shape, dtype=torch.int8, device="meta") for shape in ((1, 131_072), (1, 131_072, 8)))
    scale, ends = torch.empty((1, 8), device="meta"), torch.empty(1, dtype=torch.int64, device="meta")
    with pytest.raises(ValueError, match="K must be at most 131,071"):
        npu_grouped_matmul(
            [x], [weight], scale=[scale], group_list=ends, split_item=2, group_type=0, output_dtype=torch.half
        )
