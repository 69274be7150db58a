import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tilefit import kernels
from tilefit.kernels.core.device import Device
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.program import plan_config
from tilefit.kernels.formats import awq, gptq, qserve
from tilefit.kernels.packed.gptq import GPTQ_GEMM, GptqProblem
from tilefit.kernels.packed.qserve import QSERVE_GEMM, QServeProblem

pytestmark = pytest.mark.kernel


def words(device, *rows):
    return torch.tensor(rows, dtype=torch.int64).to(device, torch.int32)


def halves(device, *shape, value=1.0):
    return torch.full(shape, value, dtype=torch.float16, device=device)


def relative_error(got, want):
    return float((got.float() - want.float()).norm() / want.float().norm())


def run_gptq(problem, args):
    return kernels.gptq_gemm(*args[:5], problem.shuffled, problem.bits)


def run_qserve(args):
    if args.zeros is None:
        return kernels.qserve_w4a8_per_chn_gemm(*args[:4], args.w_szs, args.a_ssums)
    return kernels.qserve_w4a8_per_group_gemm(*args[:2], args.zeros, args.scales_i8, *args[2:4])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_awq_word_holds_even_columns_first(dtype, device):
    scales = halves(device, 1, 8, value=0.5).to(dtype)
    out = kernels.awq_dequantize(words(device, [0x75316420]), scales, words(device, [0x11111111]))
    assert out.dtype == dtype
    assert out.tolist() == [[-0.5, 0, 0.5, 1, 1.5, 2, 2.5, 3]]


@pytest.mark.parametrize(
    ("bit", "stored", "shuffled"),
    [
        (2, [0xE4E4E4E4] * 2, [0xDDDD8888] * 2),
        (3, [0x88FAC688, 0xC688FAC6, 0xFAC688FA], [0x9F590D10, 0xB3EBA1A2, 0xD67DC434]),
        (4, [0x76543210] * 4, [0x75316420] * 4),
        (8, [0x04030201] * 8, [0x04030201] * 8),
    ],
)
def test_shuffled_words(bit, stored, shuffled, device):
    weight, want = words(device, stored).T, words(device, shuffled).T
    assert torch.equal(gptq.pack_rows(gptq.unpack_rows(weight, bit), bit, shuffled=True), want)
    kernels.gptq_shuffle(weight, torch.empty(0), bit)
    assert torch.equal(weight, want)


def test_shuffle_gathers_rows_first(device):
    weight = words(device, [0x76543210] * 4).T
    kernels.gptq_shuffle(weight, torch.arange(32, dtype=torch.int32, device=device).flip(0), 4)
    assert weight.flatten().tolist() == [0x02461357] * 4


@pytest.mark.parametrize("bit", gptq.WIDTHS)
def test_the_largest_stored_zero_does_not_wrap(bit, device):
    weight, zeros = words(device, *[[0] * 32] * bit), words(device, [-1] * bit)
    absent = torch.empty(32, dtype=torch.int32, device="meta")
    out = kernels.gptq_gemm(halves(device, 1, 32), weight, zeros, halves(device, 1, 32), absent, False, bit)
    assert out.tolist() == [[-32 * 2**bit] * 32]


@pytest.mark.parametrize("bit", gptq.WIDTHS)
def test_act_order_gives_the_packed_weight_back_both_ways(bit, device):
    draw = Draw(device, bit)
    g_idx = draw.permutation(64, torch.int32) // 32
    # The groups differ in magnitude, so a row in the wrong one shows.
    weight = draw.uniform((32, 64), torch.float32, -1, 1) * (1 + 7 * g_idx)
    qweight, qzeros, scales = kernels.gptq_pack(weight, bit, 32, g_idx)
    identity = torch.eye(64, dtype=torch.float16, device=device)
    mapped = kernels.gptq_gemm(identity, qweight, qzeros, scales, g_idx, False, bit)
    assert ((mapped - weight.T).abs() <= 0.51 * scales[g_idx] + weight.T.abs() / 1024).all()

    order = g_idx.argsort().int()
    kernels.gptq_shuffle(qweight, order, bit)
    assert torch.equal(kernels.gptq_gemm(identity, qweight, qzeros, scales, order, True, bit), mapped)


def test_a_row_parallel_shard_may_use_any_of_the_models_groups(device):
    a, weight = halves(device, 1, 32), words(device, *[[0x22222222] * 8] * 4)
    scales = halves(device, 5, 8) * torch.arange(5, device=device)[:, None]
    g_idx = words(device, *[4] * 30, 1, 3)
    out = kernels.gptq_gemm(a, weight, words(device, *[[0]] * 5), scales, g_idx, False, 4)
    assert out.tolist() == [[30 * 4 + 1 + 3] * 8]


@settings(max_examples=4)
@given(group=st.sampled_from([-1, 8, 32, 48]), offset=st.sampled_from([0, 3, -3]), seed=st.integers(0, 99))
def test_gptq_packs_one_sided_and_empty_groups_within_half_a_step(group, offset, seed):
    weight = Draw("cpu", seed).uniform((8, 96), torch.float32, -1, 1) + offset
    weight[0] = 0
    qweight, qzeros, scales = kernels.gptq_pack(weight, 4, group)
    groups = torch.arange(96) // (96 // len(scales))
    codes = gptq.unpack_rows(qweight, 4) - (gptq.unpack_columns(qzeros, 4) + 1)[groups]
    assert ((codes * scales.float()[groups] - weight.T).abs() <= 0.5001 * scales.float()[groups]).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_awq_gemm_multiplies_by_what_awq_dequantize_gives(dtype, device):
    weight = Draw(device).normal((40, 64), torch.float32)
    qweight, scales, qzeros = kernels.awq_pack(weight, 32, dtype)
    unpacked = kernels.awq_dequantize(qweight, scales, qzeros)
    assert relative_error(unpacked, weight.T) < 0.1
    identity = torch.eye(64, dtype=dtype, device=device)
    without_bias = identity, kernels.awq_repack(qweight), scales, qzeros
    assert torch.equal(kernels.awq_gemm(*without_bias), unpacked)
    assert torch.equal(torch.ops.tilefit.awq_gemm(*without_bias), unpacked)
    assert torch.equal(kernels.awq_gemm(*without_bias, -unpacked[3]), unpacked - unpacked[3])
    with pytest.raises(ValueError, match="qweight must be what awq_repack returns"):
        kernels.awq_gemm(identity, qweight, scales, qzeros)


def test_qserve_channels_share_a_byte_and_sums_are_used_as_given(device):
    kernel = torch.zeros(32, 32, dtype=torch.int8, device=device)
    kernel[18, 22] = -93
    a = torch.zeros(1, 64, dtype=torch.int8, device=device)
    a[0, 38] = 2
    out = halves(device, 1, 32)
    scales = halves(device, 32), halves(device, 1, 1), halves(device, 32, value=0.25), halves(device, 1, value=4)
    assert kernels.qserve_w4a8_per_chn_gemm(a, kernel, *scales, out) is out
    assert out.tolist() == [[{9: 5, 25: 19}.get(channel, -1) for channel in range(32)]]


def test_qserve_group_weights_wrap_without_carrying(device):
    codes = torch.full((32, 128), 10, dtype=torch.int32, device=device)
    scales, zeros = (torch.full((1, 32), value, dtype=torch.int8, device=device) for value in (1, 0))
    scales[0, 5], zeros[0, 5] = 16, 112
    a = torch.ones(1, 128, dtype=torch.int8, device=device)
    per_channel = halves(device, 32), halves(device, 1, value=1 / 128)
    out = kernels.qserve_w4a8_per_group_gemm(a, qserve.pack_qserve(codes), zeros, scales, *per_channel)
    assert out.tolist() == [[16 if channel == 9 else 10 for channel in range(32)]]


def test_qserve_packers_approximate_the_float_product(device):
    draw = Draw(device)
    weight, a = draw.uniform((64, 256), torch.float32, -1, 1), draw.integers((3, 256), torch.int8, -127, 128)
    weight[0] = 0
    ascales = halves(device, 3, value=1 / 64)
    want = a.float() / 64 @ weight.T
    kernel, wscales, w_szs = kernels.qserve_pack_per_chn(weight)
    sums = (a.float() / 64).sum(1).half()
    assert relative_error(kernels.qserve_w4a8_per_chn_gemm(a, kernel, wscales, ascales, w_szs, sums), want) < 0.08
    out = kernels.qserve_w4a8_per_group_gemm(a, *kernels.qserve_pack_per_group(weight), ascales)
    assert relative_error(out, want) < 0.08
    assert not out[:, 0].any()


def test_no_inputs_give_zeros(device):
    problem = GptqProblem(2, 8, 0)
    assert not run_gptq(problem, GPTQ_GEMM.make_args(problem, Draw(device))).any()
    assert not run_qserve(QSERVE_GEMM.make_args(QServeProblem(2, 32, 0, per_group=True), Draw(device))).any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda args: args._replace(a=args.a.float()), TypeError, "a must have dtype torch.float16 or"),
        (lambda args: args._replace(a=args.a.bfloat16()), TypeError, "scales must have dtype torch.bfloat16"),
        (lambda args: args._replace(a=args.a[:, :80]), ValueError, "a must have a multiple of 32 columns, got 80"),
        (lambda args: args._replace(weight=args.weight[:, :12]), ValueError, "fill whole words, got 12 columns"),
        (lambda args: args._replace(zeros=args.zeros[:5], scales=args.scales[:5]), ValueError, "divides K = 96"),
        (lambda args: args._replace(g_idx=args.weight[0]), ValueError, r"b_g_idx must have shape \[96\]"),
    ],
)
def test_gptq_sizes_that_do_not_go_together(change, error, message, device):
    problem = GptqProblem(2, 16, 96, group=16)
    with pytest.raises(error, match=message):
        run_gptq(problem, change(GPTQ_GEMM.make_args(problem, Draw(device))))


def test_a_row_has_the_same_bits_in_any_batch_in_deterministic_mode(device, monkeypatch):
    monkeypatch.setenv("TILEFIT_DETERMINISTIC", "1")
    kernels.reload()
    batches, n, k = ((1, 24, 100, 1000), 1024, 2048) if device.type == "cuda" else ((1, 9), 32, 256)
    problem = GptqProblem(batches[-1], n, k)
    gptq = GPTQ_GEMM.make_args(problem, Draw(device))
    qserve = QSERVE_GEMM.make_args(QServeProblem(batches[-1], n, k), Draw(device))

    def first_rows(m):
        fewer = {name: getattr(qserve, name)[:m] for name in ("in_feats", "ascales", "a_ssums")}
        return torch.stack([run_gptq(problem, gptq._replace(a=gptq.a[:m]))[0], run_qserve(qserve._replace(**fewer))[0]])

    alone = first_rows(1)
    assert all(torch.equal(first_rows(m), alone) for m in batches[1:])


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["fused", "dense"])
def test_products_of_more_than_2_to_the_31_elements(variant, device):
    m, n, k = 524_416, 32, 4096
    problem = GptqProblem(m, n, k, act_order=True)
    gptq = GPTQ_GEMM.make_args(problem, Draw(device))
    with kernels.override("gptq_gemm", variant=variant, BLOCK_K=128):
        got = run_gptq(problem, gptq)[-4:]
    assert relative_error(got, run_gptq(problem, gptq._replace(a=gptq.a[-4:].clone()))) < 1e-3
    del gptq

    qserve = QSERVE_GEMM.make_args(QServeProblem(m, n, k, per_group=True), Draw(device))
    with kernels.override("qserve_gemm", variant=variant, BLOCK_K=128):
        got = run_qserve(qserve)[-4:]
    last = qserve._replace(in_feats=qserve.in_feats[-4:].clone(), ascales=qserve.ascales[-4:])
    assert relative_error(got, run_qserve(last)) < 1e-3


@pytest.mark.gpu
def test_awq_weight_of_more_than_2_to_the_31_elements(device):
    draw = Draw(device)
    qweight, qzeros = gptq.draw_words(draw, (524_416, 512)), gptq.draw_words(draw, (4097, 512))
    scales = draw.uniform((4097, 4096), torch.float16, 0.5, 1)
    want = (awq.unpack_awq(qweight[-128:]) - awq.unpack_awq(qzeros[-1:])) * scales[-1].float()
    assert torch.equal(kernels.awq_dequantize(qweight, scales, qzeros)[-128:], want.half())


@pytest.mark.parametrize("bit", gptq.WIDTHS)
@pytest.mark.parametrize("shuffled", [False, True])
def test_gptq_in_bf16_gives_each_code_its_weight(bit, shuffled, device):
    codes = (torch.arange(32 * 32, dtype=torch.int32, device=device) % 2**bit).view(32, 32)
    weight, zeros = gptq.pack_rows(codes, bit, shuffled), words(device, [0] * bit)
    a, scales = torch.eye(32, device=device).bfloat16(), halves(device, 1, 32, value=0.5).bfloat16()
    out = kernels.gptq_gemm(a, weight, zeros, scales, None, shuffled, bit)
    assert out.dtype == torch.bfloat16 and torch.equal(out.float(), (codes - 1) / 2)


def test_8_bit_codes_are_never_set_into_a_bf16_mantissa():
    """The interpreter does not take that path, so only the plan can show it."""
    problem, card = GptqProblem(600, 4096, 4096, bits=8, dtype="bf16"), Device("card", 90, 132)
    args = GPTQ_GEMM.make_args(problem, Draw("meta"))
    plans = [plan_config(GPTQ_GEMM, problem, args, config, card) for config in GPTQ_GEMM.space(problem, card)]
    assert {plan.launches[0].arguments["product"].weights.SPAN.value for plan in plans} == {1}


def test_a_qserve_sum_that_could_wrap_is_refused():
    args = QSERVE_GEMM.make_args(QServeProblem(1, 64, 131_072, per_group=True), Draw("meta"))
    with pytest.raises(ValueError, match="in_feats must be at most 131,071"):
        run_qserve(args)


def test_a_width_given_as_a_float_is_named(device):
    problem = GptqProblem(1, 32, 128)
    args = GPTQ_GEMM.make_args(problem, Draw(device))
    with pytest.raises(TypeError, match="bit must be an integer, got float"):
        run_gptq(problem._replace(bits=4.0), args)
    with pytest.raises(TypeError, match="bit must be an integer, got float"):
        kernels.gptq_shuffle(args.weight, None, 4.0)


@pytest.mark.parametrize(
    ("m", "n", "k", "prefetches"),
    [(16, 6144, 4096, set()), (16, 28672, 4096, {2}), (16, 6144, 4160, {2}), (17, 6144, 4096, {0})],
)
def test_a_few_rows_get_the_ring_only_where_the_stream_is_slow_or_cannot_run(m, n, k, prefetches):
    configs = GPTQ_GEMM.space(GPTQ_GEMM.problem(m, n, k, group=64), Device("card", 90, 132))
    assert {each["prefetch_mb"] for each in configs if each["variant"] == "ring"} == prefetches
