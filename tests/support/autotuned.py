"""Kernels under `triton.autotune`, as a library would write them. Each call of a maker is like a new process."""

import torch
import triton
import triton.language as tl

DEVICE = "cuda" if torch.cuda.is_available() and not triton.knobs.runtime.interpret else "cpu"


class TritonsTimer:
    """A `do_bench` that needs no GPU, and counts the configs that Triton's own autotuner timed."""

    def __init__(self):
        self.calls = 0

    def __call__(self, launch, quantiles):
        launch()
        self.calls += 1
        return [self.calls] * 3


def config(block, skew=0, **options):
    """One with a `skew` computes something else."""
    return triton.Config({"BLOCK": block, "SKEW": skew}, **options)


FOUR = [config(16), config(32), config(64), config(128)]


@triton.jit
def add_kernel(total_ptr, x_ptr, n, BLOCK: tl.constexpr, SKEW: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(total_ptr + offs, mask=offs < n) + tl.load(x_ptr + offs, mask=offs < n)
    tl.store(total_ptr + offs, total + SKEW, mask=offs < n)


def tuned_add(configs, **options):
    return triton.autotune(configs, **{"key": ["n"], "do_bench": TritonsTimer(), **options})(add_kernel)


def add(kernel, n=100, start=1.0, dtype=torch.float32):
    """Adds 0, 1, 2 … to `start` in place, and gives what is there beyond those."""
    total, x = torch.full((n,), start, dtype=dtype, device=DEVICE), torch.arange(n, device=DEVICE).to(dtype)
    kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](total, x, n)
    return set((total - x).tolist())
