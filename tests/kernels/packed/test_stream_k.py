"""The packed products' ring, with the same number of steps for every program."""

import random
from itertools import chain

import pytest
import torch
import triton
import triton.language as tl
from checking import assert_right

from tilefit.kernels.core.device import Device, identify
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.matrix import matrix
from tilefit.kernels.core.plan import Plan, stand_in
from tilefit.kernels.core.program import Program, Runner
from tilefit.kernels.gemm.grid import on_grid
from tilefit.kernels.gemm.product import Output, Product, Tokens
from tilefit.kernels.gemm.stream_k import in_equal_runs
from tilefit.kernels.mlp.gated_4bit import GATED_AWQ_GEMM
from tilefit.kernels.packed.fp4 import FP4_GEMM
from tilefit.kernels.packed.gptq import GPTQ_GEMM
from tilefit.kernels.packed.qserve import QSERVE_GEMM

pytestmark = pytest.mark.kernel

HOPPER = Device("hopper", 90, 132)


@triton.jit
def note_units(product, notes_ptr, TURNS: tl.constexpr):
    units, survey = product.tiles.survey(product)
    for unit in range(tl.program_id(0), units, tl.num_programs(0)):
        tile = product.tiles.locate(product, survey, unit)
        note = notes_ptr + 3 * (tl.program_id(0) * TURNS + unit // tl.num_programs(0))
        tl.store(note, tile.number)
        tl.store(note + 1, tile.first)
        tl.store(note + 2, tile.end)


def units_of(tiles, steps, programs, device):
    """For each program, the `(tile, first step, end)` that it takes in turn."""
    notes = torch.full((programs, 32, 3), -1, dtype=torch.int32, device=device)
    plan, planned = Plan(identify(device)), stand_in(notes)
    unused = matrix(planned[0])
    product = on_grid(plan, Product(Tokens(unused), None, None, Output(unused), 16, 64 * tiles, 1, 16, 64, 1), steps, 8)
    plan.launch(note_units, (programs,), in_equal_runs(plan, product, programs), planned, 32)
    Program(plan, [planned], device).run([notes], [notes.data_ptr()])
    return [[tuple(note) for note in turns if note[0] >= 0] for turns in notes.tolist()]


@pytest.mark.parametrize("seed", range(12))
def test_runs_are_equal_cover_each_step_once_and_wait_only_for_a_first_unit(seed, device):
    draw = random.Random(seed)
    programs, steps = draw.randint(1, 9), draw.randint(1, 12)
    tiles = draw.randint(programs, 30)
    units = units_of(tiles, steps, programs, device)
    runs = [[(tile, step) for tile, first, end in each for step in range(first, end)] for each in units]
    assert sorted(chain(*runs)) == [(tile, step) for tile in range(tiles) for step in range(steps)]
    assert max(map(len, runs)) - min(map(len, runs)) <= 1
    for program, each in enumerate(units):
        for turn, (tile, first, end) in enumerate(each):
            assert first < end and (end == steps or (turn, first) == (0, 0))
            assert first == 0 or (program > 0 and units[program - 1][0] == (tile, 0, first))


@pytest.mark.parametrize(
    ("m", "n", "k", "shares"),
    [(256, 37888, 3584, True), (64, 37888, 3584, True), (8192, 4608, 3584, False), (32, 24576, 4096, False)],
)
def test_an_untuned_product_shares_tiles_only_where_that_won_on_an_h100(m, n, k, shares):
    guess = GPTQ_GEMM.heuristics(GPTQ_GEMM.problem(m, n, k), HOPPER)[0]
    assert (guess["join"] == "stream_k") == shares


def test_programs_that_wait_for_each_other_must_fit_the_card_together():
    problem = GPTQ_GEMM.problem(256, 37888, 3584)
    guess = GPTQ_GEMM.heuristics(problem, HOPPER)[0]
    valid = [count for count in range(4) if GPTQ_GEMM.validated(problem, guess | {"programs_per_sm": count}, HOPPER)]
    assert valid == [1]


def ring(block_m, block_n, per_sm, **knobs):
    return {"BLOCK_M": block_m, "BLOCK_N": block_n, "programs_per_sm": per_sm, "num_stages": 3, **knobs}


GPTQ_TILES = (
    ring(16, 64, 3, num_warps=4, BLOCK_K=128, prefetch_mb=2),
    ring(64, 128, 2, num_warps=4, BLOCK_K=128, prefetch_mb=0),
    ring(256, 128, 1, num_warps=8, BLOCK_K=64, prefetch_mb=0),
)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernel", "fields", "config"),
    [
        *((GPTQ_GEMM, {"awq": True, "bias": True, "dtype": "bf16"}, config) for config in GPTQ_TILES),
        *((GATED_AWQ_GEMM, {"group": 32}, config) for config in GPTQ_TILES),
        (FP4_GEMM, {"bias": True}, ring(8, 64, 2, num_warps=4)),
        (FP4_GEMM, {"quant": "mxfp4"}, ring(128, 128, 1, num_warps=8)),
        (QSERVE_GEMM, {"per_group": True}, ring(64, 128, 1)),
    ],
    ids=lambda value: getattr(value, "name", None) or "-".join(map(str, value.values())),
)
def test_shared_tiles_have_the_bits_of_whole_ones(kernel, fields, config, hopper, device):
    shared = config | {"variant": "ring", "join": "stream_k"}
    whole = shared | {"join": "apart", "programs_per_sm": 0}
    # Many tiles for each program, little more than one, and fewer tiles than SMs.
    for m, n in (2077, 4384), (config["BLOCK_M"] - 3, 134 * config["BLOCK_N"] * config["programs_per_sm"]), (5, 352):
        problem = kernel.problem(m, n, 640, **fields)
        assert_right(kernel, problem, [shared], device)
        outputs = []
        for each in shared, whole:
            args = kernel.make_args(problem, Draw(device))
            Runner(kernel, problem, args, each)(args)
            outputs.append(args.out)
        assert torch.equal(*outputs), problem
