"""A product of a few rows whose tiles are so narrow that none needs to split K.

wgmma takes 64 weight rows. A tile of 16 or 32 fills them with 4 or 2 consecutive slices of K, its folds, and puts the
same slices of the tokens side by side. The blocks on the result's diagonal add up to the tile; the rest is dropped.

`ring` is as in the wide kernel, with an axis for the folds in each stage.
"""

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ...core.hopper import async_load, descriptor, tma_load
from ...core.overlap import admit_kernel_behind, await_kernel_ahead
from ...core.plan import Descriptor, Plan
from ...core.spec import Config
from ...gemm.operands import Operands, Shape
from ...gemm.ring import PRODUCER_REGISTERS, STEP_BYTES, advance, init_barriers, release
from ...gemm.schedule import prefetch_share, scale_strides
from ...gemm.wgmma import zero_sum
from .plan import SHARED_BYTES, require_readable
from .producer import prefetch_rows

# Half an SM, so that the next launch's programs fit beside these and prefetch.
MOST_SHARED_BYTES = (SHARED_BYTES - 1024) // 2
_REGISTERS = 80


@gluon.jit
def _produce(
    a_tma: tma.tensor_descriptor,
    b_tma: tma.tensor_descriptor,
    ring: gl.tuple,
    scales: gl.tuple,
    M: gl.tensor,
    slices: gl.tensor,
    admits_late: gl.tensor,
    BLOCKWISE: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    a_ring, b_ring, scale_a_ring, scale_b_ring, full, empty = ring
    scale_a_ptr, scale_b_ptr, stride_sam, stride_sak, stride_sbn, stride_sbk = scales
    FOLDS: gl.constexpr = a_ring.shape[1]
    BLOCK_M: gl.constexpr = a_ring.shape[2]
    n0 = gl.program_id(0) * b_ring.shape[2]
    columns = gl.arange(0, FOLDS * BLOCK_M, gl.BlockedLayout([1], [32], [1], [0]))
    steps = gl.cdiv(slices, FOLDS)
    slot, phase = gl.to_tensor(0), gl.to_tensor(1)
    await_kernel_ahead(PDL)
    for step in range(steps):
        mbarrier.wait(empty.index(slot), phase)
        if step == admits_late * (steps - 1):
            admit_kernel_behind(PDL)
        arrived = full.index(slot)
        if BLOCKWISE:
            rows = gl.minimum(columns % BLOCK_M, M - 1)
            blocks = gl.minimum(step * FOLDS + columns // BLOCK_M, slices - 1)
            async_load(scale_a_ring.index(slot), scale_a_ptr + (rows * stride_sam + blocks * stride_sak))
            async_load(scale_b_ring.index(slot), scale_b_ptr + (n0 // 128 * stride_sbn + blocks * stride_sbk))
            async_copy.mbarrier_arrive(arrived, increment_count=False)
        mbarrier.expect(arrived, a_tma.block_type.nbytes + b_tma.block_type.nbytes)
        tma_load(b_tma, [step * FOLDS, n0, 0], arrived, b_ring.index(slot))
        tma_load(a_tma, [step * FOLDS, 0, 0], arrived, a_ring.index(slot))
        slot, phase = advance(slot, phase, full.shape[0])


@gluon.jit
def _multiply(ring: gl.tuple, steps: gl.tensor, BLOCKWISE: gl.constexpr) -> gl.tensor:
    a_ring, b_ring, scale_a_ring, scale_b_ring, full, empty = ring
    WIDTH: gl.constexpr = a_ring.shape[1] * a_ring.shape[2]
    BLOCK_K: gl.constexpr = a_ring.shape[3]
    acc = zero_sum(a_ring.dtype, WIDTH)
    COLUMNS: gl.constexpr = gl.SliceLayout(0, acc.type.layout)
    slot, phase = gl.to_tensor(0), gl.to_tensor(0)
    for _ in range(steps):
        mbarrier.wait(full.index(slot), phase)
        weights = b_ring.index(slot).reshape([64, BLOCK_K])
        tokens = a_ring.index(slot).reshape([WIDTH, BLOCK_K]).permute((1, 0))
        if BLOCKWISE:
            pending = warpgroup_mma(weights, tokens, zero_sum(a_ring.dtype, WIDTH), use_acc=False, is_async=True)
            scale = scale_a_ring.index(slot).load(COLUMNS) * scale_b_ring.index(slot).load(COLUMNS)
            acc += warpgroup_mma_wait(0, (pending,)) * scale[None, :]
        else:
            acc = warpgroup_mma(weights, tokens, acc)
        release(empty, slot)
        slot, phase = advance(slot, phase, full.shape[0])
    return acc


@gluon.jit
def _consume(
    ring: gl.tuple,
    weights: gl.tuple,
    scales: gl.tuple,
    output: gl.tuple,
    M: gl.tensor,
    N: gl.tensor,
    slices: gl.tensor,
    BLOCKWISE: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    scale_a_ptr, scale_b_ptr, stride_sam, _, stride_sbn, _ = scales
    out_ptr, stride_om, bias_ptr, stride_bias = output
    FOLDS: gl.constexpr = ring[0].shape[1]
    BLOCK_M: gl.constexpr = ring[0].shape[2]
    BLOCK_N: gl.constexpr = ring[1].shape[2]
    SCALED: gl.constexpr = not BLOCKWISE and scale_a_ptr is not None
    BY_FOLD: gl.constexpr = gl.BlockedLayout([FOLDS, 1, 1], [1, BLOCK_N, 32 // BLOCK_N], [1, 1, 4], [1, 2, 0])
    n0 = gl.program_id(0) * BLOCK_N
    prefetch_rows(weights, n0, N, 0, slices, BLOCK_N, PDL)
    offs_n = (n0 + gl.arange(0, BLOCK_N, gl.SliceLayout(1, gl.SliceLayout(0, BY_FOLD)))).to(gl.int64)[:, None]
    offs_m = gl.arange(0, BLOCK_M, gl.SliceLayout(0, gl.SliceLayout(0, BY_FOLD))).to(gl.int64)[None, :]
    await_kernel_ahead(PDL)
    if SCALED:
        scale_a = gl.load(scale_a_ptr + offs_m * stride_sam, offs_m < M)
        scale_b = gl.load(scale_b_ptr + offs_n * stride_sbn, offs_n < N)
    if bias_ptr is not None:
        bias = gl.load(bias_ptr + offs_n * stride_bias, offs_n < N)

    acc = _multiply(ring, gl.cdiv(slices, FOLDS), BLOCKWISE)
    rows = gl.arange(0, 64, gl.SliceLayout(1, acc.type.layout))[:, None]
    columns = gl.arange(0, FOLDS * BLOCK_M, gl.SliceLayout(0, acc.type.layout))[None, :]
    diagonal = gl.where(rows // BLOCK_N == columns // BLOCK_M, acc, 0).reshape(FOLDS, BLOCK_N, FOLDS, BLOCK_M)
    out = gl.sum(gl.convert_layout(gl.sum(diagonal, 2), BY_FOLD), 0).to(gl.float32)
    if SCALED:
        out = out * scale_a.to(gl.float32) * scale_b.to(gl.float32)
    if bias_ptr is not None:
        out += bias.to(gl.float32)
    gl.store(out_ptr + offs_m * stride_om + offs_n, out.to(out_ptr.dtype.element_ty), (offs_m < M) & (offs_n < N))


@gluon.jit(
    do_not_specialize=[
        *("M", "N", "K", "stride_bn", "stride_om", "stride_sam", "stride_sak", "stride_sbn", "stride_sbk"),
        *("stride_bias", "prefetch_bytes", "admits_late"),
    ],
    do_not_specialize_on_alignment=["scale_a_ptr", "scale_b_ptr", "bias_ptr", "out_ptr"],
)
def folded_product_kernel(
    a_tma: tma.tensor_descriptor,  # [slices, M, 128 bytes]
    b_tma: tma.tensor_descriptor,  # [slices, N, 128 bytes]
    b_ptr: gl.tensor,
    out_ptr: gl.tensor,
    scale_a_ptr: gl.tensor,
    scale_b_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    stride_bn: gl.tensor,
    stride_om: gl.tensor,
    stride_sam: gl.tensor,
    stride_sak: gl.tensor,
    stride_sbn: gl.tensor,
    stride_sbk: gl.tensor,
    stride_bias: gl.tensor,
    prefetch_bytes: gl.tensor,
    admits_late: gl.tensor,
    BLOCKWISE: gl.constexpr,
    STAGES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    SCALES: gl.constexpr = a_tma.block_type.shape[0] * a_tma.block_type.shape[1] if BLOCKWISE else 1
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    ring = (
        gl.allocate_shared_memory(a_tma.dtype, [STAGES] + a_tma.block_type.shape, a_tma.layout),
        gl.allocate_shared_memory(b_tma.dtype, [STAGES] + b_tma.block_type.shape, b_tma.layout),
        gl.allocate_shared_memory(gl.float32, [STAGES, SCALES], PLAIN),
        gl.allocate_shared_memory(gl.float32, [STAGES, SCALES], PLAIN),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    init_barriers(ring, 1, BLOCKWISE)
    slices = K // a_tma.block_type.shape[2]
    weights = (b_ptr, stride_bn, K, prefetch_bytes)
    scales = (scale_a_ptr, scale_b_ptr, stride_sam, stride_sak, stride_sbn, stride_sbk)
    output = (out_ptr, stride_om, bias_ptr, stride_bias)
    gl.warp_specialize(
        [
            (_consume, (ring, weights, scales, output, M, N, slices, BLOCKWISE, PDL)),
            (_produce, (a_tma, b_tma, ring, scales, M, slices, admits_late, BLOCKWISE, PDL)),
        ],
        [1],
        [PRODUCER_REGISTERS],
    )


def _by_slice(operand: torch.Tensor, folds: int, rows: int) -> Descriptor:
    block_k = STEP_BYTES.value // operand.element_size()
    return descriptor(operand.unflatten(1, (-1, block_k)).transpose(0, 1), folds, rows, block_k)


def plan_folded(plan: Plan, problem: object, args: Operands, config: Config) -> None:
    require_readable(args)
    shape, block_n = Shape.of(args), config["BLOCK_N"]
    folds = 64 // block_n
    # The producer copies one scale with each of its threads.
    block_m = max(triton.next_power_of_2(shape.m), 32 // folds)
    stage_bytes = (64 + folds * block_m) * STEP_BYTES.value + (8 * folds * block_m if shape.segment else 0)
    other_bytes = 4 * 64 * block_m + 256  # For adding up the folds, and the barriers.
    plan.launch(
        folded_product_kernel,
        (triton.cdiv(shape.n, block_n),),
        *(_by_slice(args.a, folds, block_m), _by_slice(args.b, folds, block_n)),
        *(args.b, args.out, args.scale_a, args.scale_b, args.bias),
        *(shape.m, shape.n, shape.k, args.b.stride(0), args.out.stride(0)),
        *(*scale_strides(args.scale_a), *scale_strides(args.scale_b), scale_strides(args.bias)[0]),
        *(prefetch_share(args, config, shape.n), int(config["admit"] == "late")),
        BLOCKWISE=args.groups is not None,
        STAGES=(MOST_SHARED_BYTES - other_bytes) // stage_bytes,
        num_warps=4,
        maxnreg=_REGISTERS,
    )
