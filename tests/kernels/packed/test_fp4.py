import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tilefit.kernels import fp4_w4a16_gemm, override
from tilefit.kernels.core.device import identify
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.dtypes import FP8, HALF
from tilefit.kernels.formats import fp4
from tilefit.kernels.packed.fp4 import FP4_GEMM, Fp4Problem

pytestmark = pytest.mark.kernel


def scales_that_fit(quant, dtype):
    """Every scale under which the largest code, 6, stays in range."""
    every = torch.arange(256, dtype=torch.uint8)
    if quant == "nvfp4":
        return every[every % 128 != 127].view(FP8)
    return every[:253] if dtype == torch.bfloat16 else every[127 - 24 : 127 + 14]


@pytest.mark.parametrize(
    ("quant", "dtype", "variant"),
    [
        *((quant, dtype, "fused") for quant in fp4.GROUP for dtype in HALF),
        *(pytest.param(quant, dtype, "ring", marks=pytest.mark.gpu) for quant in fp4.GROUP for dtype in HALF),
        ("nvfp4", torch.float16, "dense"),
    ],
    ids=str,
)
def test_every_code_is_exact_under_every_scale(quant, dtype, variant, device):
    if variant == "ring" and identify(device).arch != 90:
        pytest.skip("the ring is for Hopper")
    fitting = scales_that_fit(quant, dtype)
    scales = fitting.repeat(128 // fp4.GROUP[quant], 9)[:, :256].contiguous().to(device).T
    # Each code comes at each of a word's eight places.
    nibbles = (torch.arange(16)[:, None] + 5 * torch.arange(8)).flatten() % 16
    codes = (nibbles[::2] + 16 * nibbles[1::2]).to(device, torch.uint8).repeat(len(scales), 1)
    global_scale = torch.ones((), device=device) if quant == "nvfp4" else None
    knobs = {"fused": {"BLOCK_K": 128, "BLOCK_N": 128}, "dense": {"BLOCK_K": 128, "BLOCK_N": 64}, "ring": {}}[variant]
    with override("fp4_w4a16_gemm", variant=variant, **knobs):
        got = fp4_w4a16_gemm(torch.eye(128, dtype=dtype, device=device), codes, scales, global_scale)
    assert torch.equal(got.T, fp4.dequantized(codes, scales).to(dtype))


@settings(max_examples=4)
@given(st.sampled_from([*fp4.GROUP]), st.integers(1, 9), st.integers(1, 13), st.sampled_from(["last", "apart"]))
@pytest.mark.parametrize("as_in_checkpoints", [True, False])
def test_a_token_with_a_single_one_picks_that_column(device, as_in_checkpoints, quant, n, spans, join):
    """Odd counts of spans start the rows of scales at every byte of a word."""
    k, draw = 32 * spans, Draw(device, spans)
    args = FP4_GEMM.make_args(Fp4Problem(1, 4 * n, k, quant), draw)
    args = args._replace(scales=args.scales.contiguous()) if as_in_checkpoints else args
    columns = draw.permutation(k, torch.int64)[:16]
    with override("fp4_w4a16_gemm", variant="fused", BLOCK_N=64, programs_per_sm=1, join=join):
        got = fp4_w4a16_gemm(torch.eye(k, device=device).bfloat16()[columns], *args[1:4])
    assert torch.equal(got.T, fp4.dequantized(*args[1:4])[:, columns].bfloat16())


@pytest.mark.parametrize(("n", "k"), [(0, 32), (8, 0)])
def test_empty_weights(n, k, device):
    args = FP4_GEMM.make_args(Fp4Problem(2, n, k, bias=True), Draw(device))
    assert torch.equal(fp4_w4a16_gemm(*args[:5]), args.bias.expand(2, n))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": torch.zeros(1, 48).bfloat16()}, "a must have a multiple of 32 columns, got 48"),
        ({"global_scale": None}, "NVFP4's global_scale must be a tensor"),
        ({"global_scale": torch.ones(2)}, r"global_scale must have shape \[\], \[1\] or \[8\]"),
        ({"scales": torch.zeros(8, 4, dtype=torch.uint8)}, r"MXFP4's weight_scale must have shape \[8, 2\]"),
        ({"scales": torch.zeros(8, 2, dtype=torch.uint8)}, "global_scale must be None for MXFP4"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fp4_w4a16_gemm(*FP4_GEMM.make_args(Fp4Problem(1, 8, 64), Draw("cpu"))._replace(**change)[:5])
