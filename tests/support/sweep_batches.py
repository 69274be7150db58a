"""Calls operators at every batch size, the first time inside a CUDA graph, and prints what had to be compiled."""

import sys

import torch
import triton

from tilefit.kernels import fp8_blockwise_scaled_mm
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.registry import find

largest, n, k = map(int, sys.argv[1:])
compiled = []
triton.knobs.compilation.listener = lambda src, cache_hit, **rest: cache_hit or compiled.append(src.name)
kernel = find("fp8_blockwise_scaled_mm").kernel


def arguments(m):
    problem = kernel.problem(m, n, k)
    args = kernel.make_args(problem, Draw("cuda"))
    return problem, args, (args.a, args.b.T, args.scale_a, args.scale_b.T, args.out.dtype)


problem, args, call = arguments(7)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = fp8_blockwise_scaled_mm(*call)
graph.replay()
kernel.reference(problem, args)
assert kernel.outputs(problem)["out"](out, args.out) is None

for m in range(1, largest + 1):
    fp8_blockwise_scaled_mm(*arguments(m)[2])
torch.cuda.synchronize()
print(compiled)
