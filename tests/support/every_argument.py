"""A kernel with every kind of argument. As a script, it is compiled for sm_90, here and as a worker would."""

import json
import sys
from pathlib import Path
from typing import NamedTuple
from unittest.mock import Mock

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tilefit.db.lookup import Catalog
from tilefit.kernels import register
from tilefit.kernels.core import launcher, program
from tilefit.kernels.core.choice import ranked
from tilefit.kernels.core.device import Device
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.registry import KERNELS
from tilefit.tuner.workers.pickling import PickledKernels

ONE = tl.constexpr(1)
TAKES_BOOLS = not (triton.knobs.runtime.interpret and triton.__version__.startswith("3.6."))


class Strided(NamedTuple):
    ptr: torch.Tensor
    stride: int


@triton.constexpr_function
def twice(value):
    return 2 * value


@triton.jit
def negate(x, by=ONE):
    return -x * by


@triton.jit(do_not_specialize=["size"], debug=True)
def mixed_kernel(
    rows,
    pair,
    bits_ptr,
    bias_ptr,
    grid,
    size,
    large,
    small: tl.int64,
    flag,
    factor: tl.float32,
    THEN: tl.constexpr,
    DTYPE: tl.constexpr,
    MODE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr = False,
    offset=3,
):
    tl.static_assert(BLOCK <= 64)
    tl.static_assert(not PDL)
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = rows.load([0, tl.program_id(0) * BLOCK]).reshape(BLOCK)
    value += tl.load(pair[0].ptr + offs * pair[0].stride, mask=offs < size) * pair[1]
    value += tl.load(bits_ptr + offs, mask=offs < size) >> 23
    if bias_ptr is not None:
        value += tl.load(bias_ptr + offs, mask=offs < size)
    if flag:
        value += (large >> 40) + small + offset + twice(1)
    if MODE == "scaled":
        value *= factor
    tl.store(grid + offs, THEN(tl.where(offs < size, value, 0)).to(DTYPE), mask=offs < size)


def set_block(args):
    args["rows"].block_shape[1] *= args["BLOCK"]
    args["grid"].zero_()


def mixed(kernel, x, bias=None, flag=True, dtype=tl.float32, mode="scaled", factors=(2, 0.5)):
    size = x.shape[1]
    out = x.new_empty(size)
    kernel[lambda meta: (triton.cdiv(size, meta["rows"].block_shape[1]),)](
        TensorDescriptor.from_tensor(x, [1, 1], padding="nan"),
        (Strided(x[1], x.stride(1)), factors[0]),
        triton.reinterpret(x[2], tl.int32),
        bias,
        out,
        size,
        2**42,
        1,
        flag if TAKES_BOOLS else int(flag),
        MODE=mode,
        factor=factors[1],
        THEN=negate,
        DTYPE=dtype,
        extern_libs={},
    )
    return out


def reference(x, bias=None, flag=True, dtype=tl.float32, mode="scaled", factors=(2, 0.5)):
    value = x[0] + x[1] * factors[0] + (x[2].view(torch.int32) >> 23) + (0 if bias is None else bias) + 10 * flag
    value = -value * (factors[1] if mode == "scaled" else 1)
    return value.trunc() if dtype == tl.int32 else value


def registered(*configs):
    return register(
        triton.autotune(list(configs), ["size"])(mixed_kernel),
        inputs=lambda size, device: torch.randn(3, size, device=device),
        problem=lambda x, *rest: {"size": x.shape[1]},
        reference=reference,
    )(mixed)


def config(block, **options):
    return triton.Config({"BLOCK": block}, pre_hook=set_block, **options)


def launched_addresses(kernel, problem, chosen, card):
    """Runs the GPU's launch path on CPU tensors, with a stand-in for the driver. Returns offsets from the input."""
    seen = []

    def run(gridX, gridY, gridZ, stream, function, *values):
        rows, strided, _, bits = values[4:8]
        seen.extend(each - args.x.data_ptr() for each in (rows.base.data_ptr(), strided, bits.data_ptr()))
        seen.extend([rows.block_shape, rows.padding, args.returned_0.abs().sum().item()])

    def load(binary, index):
        return Mock(spec=[], run=run, function=0, packed_metadata=(), metadata=binary.compile().metadata)

    launcher.load, program.identify, torch._C._cuda_getCurrentRawStream = load, lambda device: card, lambda index: 0
    args = kernel.make_args(problem, Draw("cpu"))
    tensors = [args.x, args.returned_0.fill_(1)]
    program.Runner(kernel, problem, args, chosen)._program._launch(tensors, [each.data_ptr() for each in tensors])
    return seen


def main(folder):
    card, ptx = Device("card", 90, 132), Path(folder, "mine.ptx")
    registered(config(128), config(32, num_warps=2, maxnreg=64), config(32, num_warps=2, ir_override=str(ptx)))
    kernel = KERNELS["mixed"]
    problem = kernel.problem(100)
    too_large, plain, overridden = (choice.config for choice in ranked(kernel, problem, card, Catalog()))

    def compiled(kernel, problem, config):
        (binary,) = program.binaries_of(kernel, problem, config, card)
        return binary.compile()

    kernels = PickledKernels(frozenset())
    built = compiled(*kernels.refer_to(kernel, problem).open(), plain)
    ptx.write_text(built.asm["ptx"] + "// edited\n")
    report = {
        "first": too_large["BLOCK"],
        "shared with workers": compiled(kernel, problem, plain).hash == built.hash,
        "options": [built.metadata.num_warps, built.metadata.maxnreg, built.metadata.debug, built.metadata.launch_pdl],
        "types": list(built.src.signature.values())[:10],
        "overridden": "// edited" in compiled(kernel, problem, overridden).asm["ptx"],
        "launched": launched_addresses(kernel, problem, plain, card),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1])
