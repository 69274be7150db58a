"""Past 2^31 elements, the last rows must come out as they do alone."""

import pytest
import torch

from tilefit import kernels
from tilefit.kernels.core.dtypes import FP8
from tilefit.kernels.core.tolerance import exact

pytestmark = [pytest.mark.kernel, pytest.mark.gpu]

ROWS, K, TAIL = 524_416, 4096, 256


def outputs(x, *scale_shape):
    return torch.empty_like(x, dtype=FP8), x.new_empty((len(x), *scale_shape), dtype=torch.float32)


def group_quant(x):
    q, s = outputs(x, K // 128)
    kernels.sgl_per_token_group_quant_8bit(x, q, s, 128, 1e-10, -448, 448)
    return q, s


def masked_group_quant(x):
    q, s = outputs(x, K // 128)
    stacked = [each.unflatten(0, (-1, 128)) for each in (x, q, s)]
    masked_m = torch.full((len(x) // 128,), 128, dtype=torch.int32, device=x.device)
    kernels.sgl_per_token_group_quant_8bit(*stacked, 128, 1e-10, -448, 448, masked_m=masked_m)
    return q, s


def per_token(x):
    q, s = outputs(x)
    kernels.sgl_per_token_quant_fp8(x, q, s)
    return q, s


def swiglu(x):
    return kernels.swiglu_quant(x, torch.tensor([len(x)], device=x.device), 0)


def scatter(x):
    q, s = x.new_empty((len(x) // 128, 128, K), dtype=FP8), x.new_empty((len(x) // 128, 8, 128), dtype=torch.int32)
    places = torch.arange(len(x), dtype=torch.int32, device=x.device)
    kernels.per_token_quant_fp8_ue8m0_scatter(x, q, s, places, places, 1, 128)
    return q.flatten(0, 1), s.mT.flatten(0, 1)


@pytest.mark.parametrize(
    "run", [group_quant, masked_group_quant, per_token, swiglu, scatter, kernels.per_token_quant_fp8_ue8m0]
)
def test_last_rows(run, device):
    x = torch.zeros(ROWS, K, dtype=torch.bfloat16, device=device)
    x[-TAIL:].normal_()
    for whole, alone in zip(run(x), run(x[-TAIL:]), strict=True):
        assert exact(whole[-TAIL:], alone) is None
