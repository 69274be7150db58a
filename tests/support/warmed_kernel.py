"""A small kernel whose binary depends on the batch size. As a script, eight ranks look all its binaries up."""

import os
import sys

import torch
import triton
import triton.language as tl

from tilefit.db.lookup import Catalog
from tilefit.kernels import register
from tilefit.kernels.core.choice import ranked
from tilefit.kernels.core.device import Device
from tilefit.kernels.core.program import binaries_of
from tilefit.kernels.core.registry import KERNELS

DEVICE = Device("made-up-gpu", 90, 100)
UNCOMPILABLE = 48
NOBODY = 65534


@triton.jit
def negate_kernel(x_ptr, out_ptr, m, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + offs, -tl.load(x_ptr + offs, mask=offs < m), mask=offs < m)


@register(
    negate_kernel,
    knobs=[triton.Config({"BLOCK": block}) for block in (32, 64, UNCOMPILABLE)],
    inputs=lambda m, device: torch.empty(m, device=device),
    problem=lambda x: {"m": len(x)},
    reference=torch.neg,
)
def negate(kernel, x):
    out = torch.empty_like(x)
    kernel[(triton.cdiv(len(x), kernel.config["BLOCK"]),)](x, out, len(x))
    return out


if __name__ == "__main__":
    kernel, catalog = KERNELS["negate"], Catalog()
    binaries = set()
    for problem in map(kernel.problem, range(1, int(sys.argv[1]) + 1)):
        configs = (choice.config for choice in ranked(kernel, problem, DEVICE, catalog))
        config = next(config for config in configs if config["BLOCK"] != UNCOMPILABLE)
        binaries.update(binaries_of(kernel, problem, config, DEVICE))
    next(iter(binaries)).compile()  # Reads Triton's own files while the user may still be root.
    if os.getuid() == 0:
        os.setuid(NOBODY)
    for _ in range(8):
        if os.fork() == 0:
            os._exit(0 if all(binary.compile().asm["cubin"] for binary in binaries) else 1)
    print(len(binaries), [os.wait()[1] for _ in range(8)])
