"""With TILEFIT_DETERMINISTIC, a row's bits do not depend on its batch."""

import pytest
import torch

from tilefit import kernels
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.dtypes import FP8
from tilefit.kernels.core.tolerance import exact

pytestmark = pytest.mark.kernel
BF16 = torch.bfloat16


def per_row(draw, rows, n, k):
    a, b = draw.normal((rows, k), FP8), draw.normal((n, k), FP8).T
    scales_a, scales_b, bias = (
        draw.normal((rows,), torch.float32),
        draw.normal((n,), torch.float32),
        draw.normal((n,), BF16),
    )
    return lambda m: kernels.fp8_scaled_mm(a[:m], b, scales_a[:m], scales_b, BF16, bias)


def blockwise(draw, rows, n, k):
    a, b = draw.normal((rows, k), FP8), draw.normal((n, k), FP8).T
    scales_a, scales_b = draw.normal((rows, k // 128), torch.float32), draw.normal((k // 128, n // 128), torch.float32)
    return lambda m: kernels.fp8_blockwise_scaled_mm(a[:m], b, scales_a[:m], scales_b, BF16)


def router(draw, rows, n, k):
    hidden, weights = draw.normal((rows, k), BF16), draw.normal((n, k), BF16)
    return lambda m: kernels.dsv3_router_gemm(hidden[:m], weights, torch.float32)


def gptq(draw, rows, n, k):
    a, scales = draw.normal((rows, k), torch.float16), draw.normal((k // 128, n), torch.float16, std=0.01)
    weight, zeros = (
        draw.integers(shape, torch.int32, -(2**31), 2**31 - 1) for shape in ((k // 8, n), (k // 128, n // 8))
    )
    return lambda m: kernels.gptq_gemm(a[:m], weight, zeros, scales, None, True, 4)


def fp4(draw, rows, n, k):
    a, weight = draw.normal((rows, k), BF16), draw.integers((n, k // 2), torch.uint8, 0, 256)
    scales = draw.integers((n, k // 32), torch.uint8, 120, 124)
    return lambda m: kernels.fp4_w4a16_gemm(a[:m], weight, scales)


def ends_of_two_groups(draw, rows, m):
    return torch.tensor([min(m, rows // 3), m], dtype=torch.int32, device=draw.device)


def grouped(draw, rows, n, k):
    a, b = draw.normal((rows, k), BF16), draw.normal((2, n, k), BF16).mT
    return lambda m: kernels.grouped_mm(a[:m], b, ends_of_two_groups(draw, rows, m))


def grouped_blockwise(draw, rows, n, k):
    a, b = draw.normal((rows, k), FP8), draw.normal((2, n, k), FP8).mT
    scales_a, scales_b = (draw.normal(shape, torch.float32) for shape in ((rows, k // 128), (2, k // 128, n // 128)))
    return lambda m: kernels.grouped_fp8_blockwise_mm(
        a[:m], b, scales_a[:m], scales_b, offs=ends_of_two_groups(draw, rows, m)
    )


@pytest.mark.parametrize("product", [per_row, blockwise, router, gptq, fp4, grouped, grouped_blockwise])
def test_a_row_has_the_same_bits_at_every_batch_size(product, device, monkeypatch):
    monkeypatch.setenv("TILEFIT_DETERMINISTIC", "1")
    # The interpreter's sums are NumPy's, whose order is its own, so it can show only that the mode runs.
    on_gpu = device.type == "cuda"
    sizes = (1, 7, 16, 24, 64, 100, 256, 777, 2048) if on_gpu else (1, 7, 16)
    call = product(Draw(device), sizes[-1], *((2048, 4096) if on_gpu else (128, 256)))
    whole = call(sizes[-1])
    assert whole.isfinite().all() and whole.any()
    assert [exact(call(m), whole[:m]) for m in sizes] == [None] * len(sizes)
