"""The host time of a warm eager call, beside `torch._scaled_mm`'s. Needs a GPU with fp8."""

import functools
import time
from collections.abc import Callable

import torch

from tilefit.kernels import fp8_scaled_mm
from tilefit.kernels.products import scaled

CALLS, ROUNDS = 200, 30  # Few enough calls that the launch queue never fills.


def host_us(*calls: Callable[[], object]) -> list[float]:
    """The median of interleaved rounds."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, times in zip(calls, samples, strict=True):
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(CALLS):
                call()
            times.append((time.perf_counter() - began) / CALLS * 1e6)
    return [sorted(times)[ROUNDS // 2] for times in samples]


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, µs a call\n{'m, n, k':>18} {'tilefit':>8} {'lookup':>8} {'torch':>8}")
    for m, n, k in ((1, 7168, 2048), (16, 2176, 7168), (128, 7168, 2048)):
        a, weights = (torch.randn(rows, k, device="cuda").to(torch.float8_e4m3fn) for rows in (m, n))
        operands = a, weights.T, torch.rand(m, 1, device="cuda"), torch.rand(1, n, device="cuda")
        ours = functools.partial(fp8_scaled_mm, *operands, torch.bfloat16)
        ours()
        memo = scaled._FP8_SCALED_MM._prepared
        # A copy of the newest key, so that every element is hashed and compared as in a real call.
        key = tuple(type(each)(list(each)) if isinstance(each, tuple) else each for each in list(memo)[-1])
        lookup = functools.partial(memo.__getitem__, key)
        times = host_us(ours, lookup, functools.partial(torch._scaled_mm, *operands, out_dtype=torch.bfloat16))
        print(f"{f'{m}, {n}, {k}':>18}", *(f"{us:8.2f}" for us in times))


if __name__ == "__main__":
    main()
