"""The edges of tiles: rows that two share, programs that take many, and the folds of narrow ones."""

import random
from types import SimpleNamespace

import pytest
import torch
from checking import assert_right

from tilefit import kernels
from tilefit.kernels.core import launcher
from tilefit.kernels.core.device import Device
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.dtypes import FP8
from tilefit.kernels.core.program import plan_config
from tilefit.kernels.products.blockwise import BLOCKWISE_MM, BlockwiseProblem
from tilefit.kernels.products.scaled import SCALED_MM, ScaledProblem
from tilefit.kernels.products.unscaled import BF16_MM, UnscaledProblem

pytestmark = pytest.mark.kernel
H100 = Device("card", 90, 132)


def config_of(kernel, problem, card, variant, **knobs):
    return next(each for each in kernel.heuristics(problem, card) if each["variant"] == variant) | knobs


@pytest.mark.parametrize("split_k", [1, 3])
@pytest.mark.parametrize("m", [15, 16, 17, 47])
def test_the_lowest_tile_moves_up_without_losing_or_passing_a_row(m, split_k, device):
    draw = Draw(device)
    a, weights = (draw.integers((rows, 384), torch.bfloat16, -1, 2) for rows in (m, 24))
    framed = torch.full((m + 2, 24), 7, dtype=torch.bfloat16, device=device)
    with kernels.override("dsv3_fused_a_gemm", variant="triton", BLOCK_M=16, split_k=split_k):
        kernels.dsv3_fused_a_gemm(a, weights.T, framed[1:-1])
    assert torch.equal(framed[1:-1].float(), a.float() @ weights.float().T)
    assert (framed[[0, -1]] == 7).all()


@pytest.mark.parametrize(
    ("m", "n", "arch", "paired"), [(512, 4096, 90, True), (384, 384, 90, False), (512, 4096, 89, False)]
)
def test_programs_run_in_pairs_only_if_they_are_even_and_the_card_has_clusters(m, n, arch, paired):
    problem, card = ScaledProblem(m, n, 512), H100._replace(arch=arch)
    config = config_of(SCALED_MM, problem, card, "triton", BLOCK_M=128, BLOCK_N=128, split_k=1)
    (launch,) = plan_config(SCALED_MM, problem, SCALED_MM.make_args(problem, Draw("meta")), config, card).launches
    assert launch.paired == paired


@pytest.mark.parametrize(
    ("packed", "wanted"),
    [((4, 1, 1024), (2, (4, 2, 1024))), ((4, 1, 1024, 1), (1, (4, 1, 1024, 1)))],
    ids=["known", "unknown"],
)
def test_pairing_keeps_the_programs_and_leaves_unknown_metadata_alone(packed, wanted):
    metadata = SimpleNamespace(num_warps=4, shared=1024, global_scratch_size=0, profile_scratch_size=0)
    assert launcher._in_pairs(SimpleNamespace(metadata=metadata, packed_metadata=packed)) == wanted


@pytest.mark.gpu
@pytest.mark.parametrize("k", [48, 256, 400])
@pytest.mark.parametrize(
    ("kernel", "options", "tile"),
    [
        (SCALED_MM, {"bias": True}, (128, 256, 4)),
        (SCALED_MM, {"dtype": "int8", "out": "fp16"}, (128, 256, 3)),
        (SCALED_MM, {}, (128, 128, 6)),
        (BLOCKWISE_MM, {}, (256, 128, 3)),
        (BLOCKWISE_MM, {"bias": True}, (128, 128, 6)),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_a_program_stores_each_of_its_many_tiles(kernel, options, tile, k, hopper, device):
    problem = kernel.problem(2077, 4232, k, **options)
    knobs = dict(zip(("BLOCK_M", "BLOCK_N", "num_stages"), tile, strict=True), split_k=1, programs_per_sm=1)
    configs = [config_of(kernel, problem, hopper, "gluon", **knobs, admit=admit) for admit in ("early", "late")]
    assert_right(kernel, problem, configs, device)


@pytest.mark.gpu
@pytest.mark.parametrize("block_n", [16, 32])
@pytest.mark.parametrize(
    ("kernel", "problem"),
    [
        (SCALED_MM, ScaledProblem(1, 1, 128, bias=True)),
        (SCALED_MM, ScaledProblem(1, 1, 128, "int8", "fp16")),
        (BLOCKWISE_MM, BlockwiseProblem(1, 1, 128, bias=True)),
        (BF16_MM, UnscaledProblem(1, 1, 64, "fp32")),
    ],
    ids=["fp8", "int8", "blockwise", "bf16"],
)
def test_folds_add_up_for_any_number_of_slices(kernel, problem, block_n, hopper, device):
    rng = random.Random(block_n)
    config = {"variant": "folded", "BLOCK_N": block_n, "prefetch_mb": 4, "admit": "late"}
    for slices in (1, 2, 3, 4, 5, 59):
        sized = problem._replace(
            m=rng.randint(2, block_n if slices % 2 else 256), n=rng.randint(130, 600), k=slices * problem.k
        )
        assert_right(kernel, sized, [config], device)


@pytest.mark.gpu
def test_a_nan_in_one_fold_stays_in_its_row_and_column(hopper, device):
    draw = Draw(device)
    a, weights = draw.normal((5, 1024), FP8), draw.normal((40, 1024), FP8)
    a.view(torch.uint8)[3, 130], weights.view(torch.uint8)[17, 700] = 255, 255
    with kernels.override("fp8_scaled_mm", variant="folded", BLOCK_N=16, prefetch_mb=0, admit="early"):
        one = torch.ones(1, device=device)
        out = kernels.cutlass_scaled_mm(a, weights.T, one, one, torch.bfloat16)
    assert torch.equal(out.isnan(), (a.float() @ weights.float().T).isnan())
