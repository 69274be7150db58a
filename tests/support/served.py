"""A tiny kernel for the service's tests. While the file `$SERVED_GATE-<m>` exists, tuning that batch size waits."""

import os
import time
from pathlib import Path

import torch
import triton
import triton.language as tl

from tilefit.kernels import register


@triton.jit
def double_kernel(x_ptr, out_ptr, count, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + offs, 2 * tl.load(x_ptr + offs, mask=offs < count), mask=offs < count)


def make_inputs(m: int, k: int, *, device):
    gate = Path(f"{os.environ.get('SERVED_GATE')}-{m}")
    if torch.device(device).type != "meta" and gate.exists():
        gate.write_text(str(os.getpid()))
        while gate.exists():
            time.sleep(0.05)
    return (torch.randn(m, k, device=device),)


@register(
    double_kernel,
    knobs={"BLOCK": [512, 1024]},
    inputs=make_inputs,
    problem=lambda x: {"m": x.shape[0], "k": x.shape[1]},
    reference=lambda x: x + x,
)
def double(kernel, x):
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    kernel[lambda config: (triton.cdiv(x.numel(), config["BLOCK"]),)](x, out, x.numel())
    return out
