"""Formats and epilogues under schedulers that no operator gives them yet: any of each must go with any other."""

import pytest
import torch
import triton
import triton.language as tl

from tilefit.kernels.core.device import identify
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.matrix import matrix
from tilefit.kernels.core.plan import Plan, stand_in
from tilefit.kernels.core.program import Program
from tilefit.kernels.gemm.epilogue import Epilogue, by_channel, by_row
from tilefit.kernels.gemm.epilogues.scaled import scaled
from tilefit.kernels.gemm.epilogues.zero_point import zero_point
from tilefit.kernels.gemm.grid import on_grid, plan_join
from tilefit.kernels.gemm.portable import launch_portable
from tilefit.kernels.gemm.product import Output, Product, Tokens
from tilefit.kernels.gemm.weights.gptq import Gptq
from tilefit.kernels.gemm.weights.qserve import QServe, as_words
from tilefit.kernels.grouped.schedule import Groups
from tilefit.kernels.packed.gptq import GPTQ_GEMM
from tilefit.kernels.packed.qserve import QSERVE_GEMM

pytestmark = pytest.mark.kernel

ENDS, N, K, TILE = [5, 5, 27], 128, 256, (16, 128, 128)
RUNS = [slice(start, end) for start, end in zip([0, *ENDS], ENDS, strict=False)]


def run(declare, *tensors):
    plan, stand_ins = Plan(identify(tensors[0].device)), [stand_in(each) for each in tensors]
    declare(plan, *stand_ins)
    Program(plan, stand_ins, tensors[0].device).run(list(tensors), [each.data_ptr() for each in tensors])


def launch_in_groups(plan, product, ends):
    groups = Groups.of(ends, "ends", len(ENDS), K // product.BLOCK_K)
    launch_portable(plan, product._replace(tiles=groups), programs=3, warps=4, stages=2)


def experts_of(kernel, device, n, **options):
    """Each expert's arguments for a dense product of all rows, with that product's reference in `out`."""
    problem, draw = kernel.problem(ENDS[-1], n, K, **options), Draw(device)
    experts = [kernel.make_args(problem, draw) for _ in ENDS]
    for args in experts:
        kernel.reference(problem, args)
    return experts


def by_expert(experts, name):
    return torch.cat([getattr(args, name)[rows] for args, rows in zip(experts, RUNS, strict=True)])


def stacked(experts, *names):
    return [torch.stack([getattr(args, name) for args in experts]) for name in names]


def assert_near(out, wanted, rms):
    assert (out.float() - wanted.float()).norm() <= rms * wanted.float().norm()


@pytest.mark.parametrize("gated", [False, True])
def test_gptq_weights_in_groups(gated, device):
    experts = experts_of(GPTQ_GEMM, device, N * (1 + gated))
    out, wanted = torch.zeros(ENDS[-1], N, dtype=torch.half, device=device), by_expert(experts, "out").float()

    def declare(plan, a, out, ends, *tensors):
        weights = Gptq(*map(matrix, tensors), None, 4, True, False, GROUP=128, SPAN=64, EVEN_K=True, WARPS=4)
        epilogue = scaled(activation="silu" if gated else "none")._replace(GATED=gated)
        product = Product(Tokens(matrix(a)), weights, epilogue, Output(matrix(out)), len(a), N, K, *TILE)
        launch_in_groups(plan, product, ends)

    ends = torch.tensor(ENDS, device=device)
    run(declare, by_expert(experts, "a"), out, ends, *stacked(experts, "weight", "zeros", "scales"))
    assert_near(out, torch.nn.functional.silu(wanted[:, :N]) * wanted[:, N:] if gated else wanted, 1e-3)


def test_qserve_weights_and_their_epilogue_in_groups(device):
    experts = experts_of(QSERVE_GEMM, device, N)
    out = torch.zeros(ENDS[-1], N, dtype=torch.half, device=device)

    def declare(plan, out, ends, a, rows, sums, words, channels, zeros):
        weights, epilogue = QServe(as_words(words), None, None, N, True), zero_point(rows, channels, sums, zeros)
        product = Product(Tokens(matrix(a)), weights, epilogue, Output(matrix(out)), len(a), N, K, *TILE)
        launch_in_groups(plan, product, ends)

    of_tokens = [by_expert(experts, name) for name in ("in_feats", "ascales", "a_ssums")]
    run(declare, out, torch.tensor(ENDS, device=device), *of_tokens, *stacked(experts, "kernel", "wscales", "w_szs"))
    assert_near(out, by_expert(experts, "out"), 2e-4)


@triton.jit
def clamp_between(total, floors, ceilings):
    return tl.minimum(tl.maximum(total, floors), ceilings)


@pytest.mark.parametrize("join", ["last", "apart"])
def test_a_new_epilogue_runs_after_either_join(join, device):
    args = experts_of(GPTQ_GEMM, device, N)[0]
    out, draw = torch.zeros_like(args.out), Draw(device)
    floors, ceilings = draw.uniform((len(out),), torch.half, -0.5, 0), draw.uniform((N,), torch.half, 0, 0.5)

    def declare(plan, a, out, floors, ceilings, *tensors):
        weights = Gptq(*map(matrix, tensors), None, 4, True, False, GROUP=128, SPAN=32, EVEN_K=True, WARPS=4)
        epilogue = Epilogue((by_row(floors), by_channel(ceilings)), clamp_between)
        product = Product(Tokens(matrix(a)), weights, epilogue, Output(matrix(out)), len(a), N, K, 16, 128, 64)
        product = on_grid(plan, product, steps=K // 64, band=8, splits=3, join=join)
        launch_portable(plan, product, product.tiles.units, warps=4, stages=2)
        plan_join(plan, product)

    run(declare, args.a, out, floors, ceilings, args.weight, args.zeros, args.scales)
    assert_near(out, args.out.maximum(floors[:, None]).minimum(ceilings), 1e-3)
