"""The hardware's limits, as PyTorch's best cases reach them."""

import contextlib
from collections.abc import Collection

import torch

from tilefit.kernels.core.draw import Draw

from .timers import Call, WallTimer

_COPIED_BYTES = 512 << 20
_SIDE = 8192
_TINY_LAUNCHES = 48
_SAMPLES = 4


def measure_ceilings(timer: WallTimer, device: torch.device, units: Collection[str]) -> dict[str, float]:
    """`memory`, `launch`, and those of `units` that PyTorch has a product for on this card."""
    draw = Draw(device)

    def best_us(call: Call, count: int = 1) -> float:
        call()
        return min(timer.sample([timer.record([call] * count, expected_us=500)] * _SAMPLES))

    def rate(product: Call) -> float:
        return 2 * _SIDE**3 / best_us(product) * 1e6

    def operands(dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        std = 30.0 if dtype == torch.int8 else 1.0
        return draw.normal((_SIDE, _SIDE), dtype, std), draw.normal((_SIDE, _SIDE), dtype, std).t()

    source = draw.integers((_COPIED_BYTES // 4,), torch.int32, 0, 2**31 - 1)
    target = torch.empty_like(source)
    one = torch.ones((), device=device)
    ceilings = {
        # A copy would be captured as a transfer node, which may run on a slower engine than a kernel does.
        "memory": 2 * _COPIED_BYTES / best_us(lambda: torch.bitwise_not(source, out=target)) * 1e6,
        "launch": best_us(lambda: one.fill_(1), _TINY_LAUNCHES),
    }
    if "bf16" in units:
        wide = operands(torch.bfloat16)
        ceilings["bf16"] = rate(lambda: torch.mm(*wide))
    if "fp8" in units or "int8" in units:
        with contextlib.suppress(RuntimeError, ValueError):
            narrow = operands(torch.float8_e4m3fn)
            product = rate(lambda: torch._scaled_mm(*narrow, one, one, out_dtype=torch.bfloat16, use_fast_accum=True))
            # Tensor cores that have fp8 run int8 at the same rate, which PyTorch's int8 product is far from.
            ceilings["fp8"] = ceilings["int8"] = product
    if "int8" in units and "int8" not in ceilings:
        with contextlib.suppress(RuntimeError):
            codes = operands(torch.int8)
            ceilings["int8"] = rate(lambda: torch._int_mm(*codes))
    return ceilings
