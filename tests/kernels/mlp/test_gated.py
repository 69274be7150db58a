"""Products that apply SiLU-and-multiply in their epilogue."""

import pytest
import torch.nn.functional as F
from checking import assert_right

from tilefit.kernels.core.device import identify
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.program import Runner
from tilefit.kernels.formats.fp8 import BLOCK, dequantized
from tilefit.kernels.mlp.gated_4bit import GATED_AWQ_GEMM
from tilefit.kernels.mlp.gated_8bit import GATED_MM
from tilefit.kernels.packed.gptq import GPTQ_GEMM

pytestmark = pytest.mark.kernel

FP8_ERROR = 0.03  # Rounding to three bits of mantissa leaves 2.7% on average.


def test_codes_times_scales_are_as_near_to_the_true_values_as_fp8_allows(device):
    problem = GATED_MM.problem(*((2077, 3072, 1024) if device.type == "cuda" else (9, 256, 256)))
    args = GATED_MM.make_args(problem, Draw(device))
    a, b = dequantized(args.a, args.scale_a, 1, BLOCK), dequantized(args.b, args.scale_b, BLOCK, BLOCK)
    gates, ups = (a.double() @ b.double().T).chunk(2, 1)
    want = F.silu(gates) * ups
    for config in GATED_MM.heuristics(problem, identify(device)):
        args.s.zero_()
        Runner(GATED_MM, problem, args, config)(args)
        assert (dequantized(args.q, args.s, 1, BLOCK) - want).norm() < FP8_ERROR * want.norm(), config


@pytest.mark.gpu
@pytest.mark.parametrize("tile", [(64, 64, 4), (64, 128, 5), (128, 64, 6), (128, 128, 4)], ids=str)
@pytest.mark.parametrize(("quant", "n"), [("fp8-block", 2176), ("fp8", 2120), ("int8", 2184)])
def test_a_program_gates_each_of_its_many_8bit_tiles(quant, n, tile, hopper, device):
    config = dict(zip(("BLOCK_M", "BLOCK_N", "num_stages"), tile, strict=True))
    config |= {"variant": "gated", "band": 8, "prefetch_mb": 4, "admit": "late"}
    for m, k in (2077, 400), (33, 128):
        assert_right(GATED_MM, GATED_MM.problem(m, n, k, quant), [config], device)


@pytest.mark.gpu
@pytest.mark.parametrize("tile", [(16, 64, 4, 128), (64, 128, 4, 128), (128, 64, 4, 64), (256, 128, 8, 64)], ids=str)
@pytest.mark.parametrize("kernel", [GATED_AWQ_GEMM, GPTQ_GEMM], ids=lambda kernel: kernel.name)
def test_4bit_tiles_in_turn_and_split(kernel, tile, hopper, device):
    config = dict(zip(("BLOCK_M", "BLOCK_N", "num_warps", "BLOCK_K"), tile, strict=True))
    config |= {"variant": "ring", "num_stages": 4, "programs_per_sm": 1, "prefetch_mb": 0}
    assert_right(kernel, kernel.problem(2077, 2144, 576, group=96), [config | {"join": "apart"}], device)
    joins = [config | {"join": join} for join in ("last", "apart")]
    assert_right(kernel, kernel.problem(tile[0] - 3, 352, 1024, dtype="bf16"), joins, device)
