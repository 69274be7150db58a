import warnings

import pytest
import torch

from tilefit import kernels
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.dtypes import FP8
from tilefit.kernels.gemm.operands import ROUNDED_ONCE, SHORT_ACCUMULATOR, draw_scales

pytestmark = pytest.mark.kernel
BF16 = torch.bfloat16


def spread(scales, shape, groups):
    for axis, group in enumerate(groups):
        scales = scales.repeat_interleave(group, axis)
    return scales[: shape[0], : shape[1]].double()


def test_scales_over_columns_repeat_in_runs(device):
    a, b = (torch.ones(shape, dtype=torch.int8, device=device) for shape in ((1, 2), (2, 4)))
    scale_a, scale_b = torch.tensor([[0.5]], device=device), torch.tensor([[1.0, 2.0]], device=device)
    assert kernels.cutlass_scaled_mm(a, b, scale_a, scale_b, BF16).tolist() == [[1, 1, 2, 2]]


@pytest.mark.parametrize("shape", [(6,), (1, 6), (6, 1)])
def test_n_scales_are_per_column_whatever_their_shape(shape, device):
    a, b = (torch.ones(size, dtype=torch.int8, device=device) for size in ((2, 6), (6, 6)))
    scale_b = torch.arange(6.0, device=device).view(shape)
    out = kernels.cutlass_scaled_mm(a, b, torch.tensor(-1.0, device=device), scale_b, BF16)
    assert out.tolist() == [[0, -6, -12, -18, -24, -30]] * 2


@pytest.mark.parametrize(
    ("n", "k", "ambiguous"),
    [(192, 256, ["scale_b"]), (256, 192, ["scale_a", "scale_b"]), (256, 256, []), (255, 64, [])],
)
def test_two_scales_that_could_be_groups_or_blocks_get_one_warning(n, k, ambiguous, device):
    a, b = torch.ones(1, k, device=device).to(FP8), torch.ones(n, k, device=device).to(FP8).T
    scale_a, scale_b = torch.ones(1, 2, device=device), torch.tensor([[1.0, 2.0]] * 2, device=device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outs = [kernels.cutlass_scaled_mm(a, b, scale_a, scale_b, BF16) for _ in range(2)]
    told = [str(each.message) for each in caught if "fp8_blockwise_scaled_mm" in str(each.message)]
    assert len(told) == len(ambiguous) and all(map(str.__contains__, told, ambiguous))
    assert outs[1][0, 100] == (2 * k if n == 192 else k)


@pytest.mark.parametrize("op", [kernels.int8_scaled_mm, kernels.cutlass_scaled_mm])
def test_an_int8_sum_that_could_wrap_is_refused(op):
    def product(k):
        a = torch.empty((1, k), dtype=torch.int8, device="meta")
        return op(a, a.T, torch.ones(1, device="meta"), torch.ones(1, device="meta"), BF16)

    assert product(131_071).shape == (1, 1) and 131_071 * 128 * 128 < 2**31 <= 131_072 * 128 * 128
    with pytest.raises(ValueError, match="K must be at most 131,071"):
        product(131_072)


@pytest.mark.parametrize("dtype", [FP8, torch.int8])
@pytest.mark.parametrize(
    ("m", "n", "k", "groups_a", "groups_b"),
    [
        (4, 192, 128, (1, 64), (64, 96)),  # Two scales over 192 columns are groups of 96, not 128.
        (6, 24, 96, (2, 16), (48, 1)),  # Groups shorter than any tile, and other ones in each operand.
        (3, 301, 301, (3, 128), (128, 128)),  # Short last blocks, and one scale for all rows.
        (5, 16, 260, (1, 128), (65, 8)),  # Ragged blocks against an even split.
        (2, 16, 40, (1, 40), (40, 4)),
    ],
)
def test_group_broadcast(dtype, m, n, k, groups_a, groups_b, device):
    draw = Draw(device)
    a, b, bias = draw.normal((m, k), dtype), draw.normal((n, k), dtype).T, draw.normal((n,), BF16)
    scale_a = draw_scales(draw, (-(-m // groups_a[0]), -(-k // groups_a[1])), dtype)
    scale_b = draw_scales(draw, (-(-k // groups_b[0]), -(-n // groups_b[1])), dtype)
    want = (a.double() * spread(scale_a, a.shape, groups_a)) @ (b.double() * spread(scale_b, b.shape, groups_b)) + bias
    assert ROUNDED_ONCE(kernels.cutlass_scaled_mm(a, b, scale_a, scale_b, BF16, bias), want) is None


def test_scales_that_fit_no_grouping_are_refused(device):
    a, b = (torch.ones(shape, dtype=torch.int8, device=device) for shape in ((4, 100), (100, 8)))
    with pytest.raises(ValueError, match=r"scale_a .* axis 1 .* divides 100 .* \[4, 3\]"):
        kernels.cutlass_scaled_mm(a, b, torch.ones(4, 3, device=device), torch.ones(1, 1, device=device), BF16)


@pytest.mark.parametrize("split_k", [1, 4])
def test_int8_sum_is_exact_beyond_24_bits(split_k, device):
    a, b = torch.full((2, 1, 4096), 127, dtype=torch.int8, device=device)
    b[0, 2048:] = -127
    a[0, 0], b[0, 0], a[0, -1], b[0, -1] = 1, 1, 2, 1
    one = torch.ones(1, device=device)
    with kernels.override("int8_scaled_mm", variant="triton", split_k=split_k):
        assert kernels.int8_scaled_mm(a, b.T, one, one, torch.float16).item() == 3


def test_nan_stays_in_its_row(device):
    draw = Draw(device)
    a, b, scales_a = draw.normal((4, 256), FP8), draw.normal((128, 256), FP8).T, draw_scales(draw, (2, 4), FP8).T
    a.view(torch.uint8)[3], scales_a[3] = 255, torch.nan
    out = kernels.fp8_blockwise_scaled_mm(a, b, scales_a, draw_scales(draw, (2, 1), FP8), BF16)
    assert out.isnan().any(1).tolist() == [False, False, False, True]


def test_an_empty_sum_gives_the_bias(device):
    a, b = torch.empty(2, 0, dtype=FP8, device=device), torch.empty(0, 3, dtype=FP8, device=device)
    bias = torch.tensor([1, 2, 3], dtype=BF16, device=device)
    out = kernels.fp8_scaled_mm(a, b, torch.ones(2, device=device), torch.ones(3, device=device), BF16, bias)
    assert out.tolist() == [[1, 2, 3]] * 2


def test_the_routers_fp32_output_is_not_rounded(device):
    hidden = torch.tensor([[1.0, 2.0**-12]], dtype=BF16, device=device)
    assert kernels.dsv3_router_gemm(hidden, torch.ones_like(hidden), torch.float32).item() == 1 + 2.0**-12


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("leading", [(), (5,), (2, 3), (2, 0, 3)])
def test_linear_takes_what_pytorchs_does(device, leading, dtype):
    draw = Draw(device)
    x = draw.normal((72, *leading[::-1]), dtype).permute(*range(len(leading), -1, -1))  # No view flattens it.
    weight, bias = draw.normal((24, 72), dtype), draw.normal((24,), dtype, std=8)
    for given in [], [bias]:
        out = kernels.linear(x, weight, *given)
        expected = torch.nn.functional.linear(*(each.double() for each in (x, weight, *given)))
        assert out.dtype == dtype and out.shape == expected.shape
        assert ROUNDED_ONCE(out, expected) is None


def test_linear_names_an_argument_of_another_dtype_or_width(device):
    x = torch.ones(2, 3, 8, dtype=BF16, device=device)
    with pytest.raises(TypeError, match=r"weight must have dtype torch\.bfloat16, got torch\.float16"):
        kernels.linear(x, x[0].half())
    with pytest.raises(ValueError, match=r"weight must have shape \[N, 8\], got \[3, 4\]"):
        kernels.linear(x, x[0, :, :4])


def test_given_outputs_are_returned_and_set_the_dtype(device):
    draw = Draw(device)
    a, b, one = draw.normal((2, 3, 32), FP8), draw.normal((2, 32, 8), FP8), torch.ones(1, device=device)
    out = draw.empty((2, 3, 8), torch.float16)
    assert kernels.bmm_fp8(a, b, one, one, BF16, out) is out
    assert SHORT_ACCUMULATOR(out, a.float() @ b.float()) is None
    with pytest.raises(TypeError, match=r"B must have dtype torch\.float8_e4m3fn, got torch\.float8_e5m2"):
        kernels.bmm_fp8(a.to(torch.float8_e5m2), b.to(torch.float8_e5m2), one, one, BF16)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["triton", "gluon"])
class TestOnEachVariant:
    @pytest.fixture(autouse=True)
    def chosen(self, variant):
        if variant == "gluon" and torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("needs Hopper")
        with kernels.override("scaled_mm", variant=variant), kernels.override("blockwise_mm", variant=variant):
            yield

    @pytest.mark.parametrize("m", [16, 2048])
    def test_a_long_fp8_sum_stays_within_the_contract(self, m, device):
        draw = Draw(device)
        a, b = draw.normal((m, 57344), FP8), draw.normal((8192, 57344), FP8).T
        out = kernels.fp8_scaled_mm(a, b, torch.ones(m, device=device), torch.ones(8192, device=device), BF16)
        assert SHORT_ACCUMULATOR(out, a.float() @ b.float()) is None

    @pytest.mark.parametrize(("n", "k"), [(128, 4096), (4096, 128)])
    def test_more_than_2_to_the_31_elements(self, n, k, device):
        draw, m = Draw(device), 524_416
        a, b = draw.integers((m, k), torch.uint8, 0, 64).view(FP8), draw.normal((n, k), FP8).T
        scales_a, scales_b = draw_scales(draw, (k // 128, m), FP8).T, draw_scales(draw, (k // 128, n // 128), FP8)
        out = kernels.fp8_blockwise_scaled_mm(a, b, scales_a, scales_b, BF16)
        last_rows = a[-300:].double() * scales_a[-300:].repeat_interleave(128, 1)
        assert ROUNDED_ONCE(out[-300:], last_rows @ (b.double() * spread(scales_b, b.shape, (128, 128)))) is None

    def test_two_graphs_that_split_k_replay_at_once(self, device):
        draw, graphs, outs, wanted = Draw(device), [], [], []
        ones, operands = torch.ones(512, device=device), []
        with kernels.override("int8_scaled_mm", variant="triton", split_k=8):
            for _ in range(2):
                a, b = draw.integers((16, 8192), torch.int8, -3, 4), draw.integers((512, 8192), torch.int8, -3, 4).T
                operands.append((a, b))
                wanted.append(kernels.int8_scaled_mm(a, b, ones[:16], ones, BF16))
                graphs.append(torch.cuda.CUDAGraph())
                with torch.cuda.graph(graphs[-1]):
                    outs.append([kernels.int8_scaled_mm(a, b, ones[:16], ones, BF16) for _ in range(50)])
        for graph in graphs * 5:
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.replay()
        torch.cuda.synchronize()
        assert all(torch.equal(out, want) for each, want in zip(outs, wanted, strict=True) for out in each)


@pytest.mark.gpu
def test_split_k_under_inductors_cuda_graphs(python):
    script = """
import torch, tilefit.kernels as kernels
weights = torch.ones(256, 8192, dtype=torch.bfloat16, device="cuda")
compiled = torch.compile(kernels.dsv3_router_gemm, mode="reduce-overhead", fullgraph=True)
with kernels.override("dsv3_router_gemm", variant="triton", split_k=8):
    print([compiled(weights[:16] * value, weights).unique().item() for value in (1, 2, 3, 4)])
"""
    assert python("-c", script).strip() == "[8192.0, 16384.0, 24576.0, 32768.0]"
