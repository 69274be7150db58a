"""The plain Triton product: any layout, any scale groups, any card."""

import torch
import triton
import triton.language as tl

from ..core.device import Device
from ..core.numerics import INTERPRETED, cast, dot, widen
from ..core.overlap import await_inputs
from ..core.plan import Descriptor, Plan, fits_tma
from ..core.spec import Config
from .operands import Groups, Operands, Shape
from .schedule import Schedule, prefetch_weights, scale_strides
from .split_k import sum_partials
from .tile_order import SWAP_BELOW, tile_origin


@triton.jit
def _along_m(values: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    return values[None, :] if SWAP else values[:, None]


@triton.jit
def _along_n(values: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    return values[:, None] if SWAP else values[None, :]


@triton.jit(
    do_not_specialize=[
        *("M", "batches", "stride_sam", "stride_sak", "stride_sbn", "stride_sbk", "stride_bias", "stride_bias_rows"),
        *("splits", "steps_per_split", "band", "prefetch_bytes"),
    ],
    do_not_specialize_on_alignment=["scale_a_ptr", "scale_b_ptr", "bias_ptr", "bias_rows_ptr"],
)
def product_kernel(
    a_tma: tl.tensor,
    b_tma: tl.tensor,
    a_ptr: tl.tensor,  # [batches, M, K]
    b_ptr: tl.tensor,  # [batches, N, K]
    out_ptr: tl.tensor,  # [batches, M, N]
    scale_a_ptr: tl.tensor,
    scale_b_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    bias_rows_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    batches: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    stride_ab: tl.tensor,
    stride_am: tl.tensor,
    stride_ak: tl.tensor,
    stride_bb: tl.tensor,
    stride_bn: tl.tensor,
    stride_bk: tl.tensor,
    stride_ob: tl.tensor,
    stride_om: tl.tensor,
    stride_on: tl.tensor,
    stride_sam: tl.tensor,
    stride_sak: tl.tensor,
    stride_sbn: tl.tensor,
    stride_sbk: tl.tensor,
    stride_bias: tl.tensor,
    stride_bias_rows: tl.tensor,
    group_am: tl.tensor,
    splits: tl.tensor,
    steps_per_split: tl.tensor,
    band: tl.tensor,
    prefetch_bytes: tl.tensor,
    GROUP_AK: tl.constexpr,
    GROUP_BK: tl.constexpr,
    GROUP_BN: tl.constexpr,
    SEGMENT: tl.constexpr,
    PROMOTE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    THREADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    SWAP: tl.constexpr = BLOCK_M < SWAP_BELOW
    LEFT: tl.constexpr = BLOCK_N if SWAP else BLOCK_M
    RIGHT: tl.constexpr = BLOCK_M if SWAP else BLOCK_N
    SUM: tl.constexpr = tl.int32 if a_ptr.dtype.element_ty == tl.int8 else tl.float32
    # A step never straddles two scales: where segments are not whole steps, each one's last step is cut short.
    CUT: tl.constexpr = SEGMENT % BLOCK_K != 0
    STEPS_PER_SEGMENT: tl.constexpr = (SEGMENT + BLOCK_K - 1) // BLOCK_K
    steps = tl.cdiv(K, SEGMENT) * STEPS_PER_SEGMENT if CUT else tl.cdiv(K, BLOCK_K)
    tiles = tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N)

    tile = tl.program_id(0) // splits
    m0, n0 = tile_origin(tile % tiles, M, N, band, BLOCK_M, BLOCK_N)
    if m0 == 0:
        start = tl.program_id(0) % splits * steps_per_split * BLOCK_K
        end = min(start + steps_per_split * BLOCK_K, K)
        weights = b_ptr + (tile // tiles).to(tl.int64) * stride_bb
        prefetch_weights(weights, stride_bn, tl.arange(0, THREADS), n0, N, start, end, prefetch_bytes, BLOCK_N, PDL)
    await_inputs(PDL)

    for unit in tl.range(tl.program_id(0), batches * tiles * splits, tl.num_programs(0), disable_licm=True):
        tile = tl.cast(unit // splits, tl.int32)
        split = unit % splits
        batch = (tile // tiles).to(tl.int64)
        m0, n0 = tile_origin(tile % tiles, M, N, band, BLOCK_M, BLOCK_N)
        offs_m = m0 + tl.arange(0, BLOCK_M)
        offs_n = n0 + tl.arange(0, BLOCK_N)
        # Rows past the edge repeat the last one, so that loads need no mask there.
        row_a = tl.minimum(offs_m, M - 1).to(tl.int64)
        row_b = tl.minimum(offs_n, N - 1).to(tl.int64)
        a_rows = a_ptr + batch * stride_ab + row_a[:, None] * stride_am
        b_rows = b_ptr + batch * stride_bb + row_b[:, None] * stride_bn
        if SEGMENT:
            scales_a = scale_a_ptr + (row_a.to(tl.int32) // group_am).to(tl.int64) * stride_sam
            scales_b = scale_b_ptr + (n0.to(tl.int64) if GROUP_BN % BLOCK_N == 0 else row_b) // GROUP_BN * stride_sbn
        elif scale_a_ptr is not None:
            scale_a = widen(tl.load(scale_a_ptr + row_a * stride_sam))
            scale_b = widen(tl.load(scale_b_ptr + row_b * stride_sbn))

        acc = tl.zeros((LEFT, RIGHT), tl.float32 if SEGMENT else SUM)
        first = split * steps_per_split
        for step in tl.range(first, min(first + steps_per_split, steps), num_stages=STAGES):
            if CUT:
                k0 = step // STEPS_PER_SEGMENT * SEGMENT + step % STEPS_PER_SEGMENT * BLOCK_K
                k_end = min(step // STEPS_PER_SEGMENT * SEGMENT + SEGMENT, K)
            else:
                k0 = step * BLOCK_K
                k_end = K
            if a_tma is not None:
                a = a_tma.load([m0, k0])
                b = b_tma.load([n0, k0])
            else:
                offs_k = (k0 + tl.arange(0, BLOCK_K))[None, :]
                a = tl.load(a_rows + offs_k.to(tl.int64) * stride_ak, offs_k < k_end, other=0.0)
                b = tl.load(b_rows + offs_k.to(tl.int64) * stride_bk, offs_k < k_end, other=0.0)
            left = b if SWAP else a
            right = (a if SWAP else b).T
            if SEGMENT:
                k_scale = tl.cast(min(k0, K - 1), tl.int64)
                scale = _along_m(tl.load(scales_a + k_scale // GROUP_AK * stride_sak), SWAP)
                weight_scale = tl.load(scales_b + k_scale // GROUP_BK * stride_sbk)
                scale *= weight_scale if GROUP_BN % BLOCK_N == 0 else _along_n(weight_scale, SWAP)
                acc = tl.fma(dot(left, right, tl.zeros((LEFT, RIGHT), SUM)).to(tl.float32), scale, acc)
            elif PROMOTE and not INTERPRETED:
                acc = tl.dot(left, right, acc, max_num_imprecise_acc=BLOCK_K)
            else:
                acc = dot(left, right, acc)

        live = _along_m(offs_m < M, SWAP) & _along_n(offs_n < N, SWAP)
        finishes = True
        if partials_ptr is not None:
            within = _along_m(tl.arange(0, BLOCK_M), SWAP) * BLOCK_N + _along_n(tl.arange(0, BLOCK_N), SWAP)
            partials = partials_ptr + tile.to(tl.int64) * splits * (LEFT * RIGHT) + within
            tl.store(partials + split * (LEFT * RIGHT), acc, live)
            tl.debug_barrier()
            finishes = tl.atomic_add(counters_ptr + tile, 1) == splits - 1
        if finishes:
            if partials_ptr is not None:
                tl.store(counters_ptr + tile, 0)
                acc = sum_partials(partials, live, splits, LEFT * RIGHT)
            out = acc.to(tl.float32)
            if not SEGMENT and scale_a_ptr is not None:
                out = out * _along_m(scale_a, SWAP) * _along_n(scale_b, SWAP)
            if bias_ptr is not None:
                bias = _along_n(widen(tl.load(bias_ptr + row_b * stride_bias)), SWAP)
                if bias_rows_ptr is not None:
                    out -= bias * _along_m(widen(tl.load(bias_rows_ptr + row_a * stride_bias_rows)), SWAP)
                else:
                    out += bias
            at = _along_m(offs_m.to(tl.int64) * stride_om, SWAP) + _along_n(offs_n.to(tl.int64) * stride_on, SWAP)
            tl.store(out_ptr + batch * stride_ob + at, cast(out, out_ptr.dtype.element_ty), live)


def _batch_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    return (0, *tensor.stride())[-3:]


def plan_portable(plan: Plan, problem: object, args: Operands, config: Config) -> None:
    shape = Shape.of(args)
    block_m, block_n, block_k = config["BLOCK_M"], config["BLOCK_N"], config["BLOCK_K"]
    cut = shape.segment % block_k != 0
    steps = (
        triton.cdiv(shape.k, shape.segment) * triton.cdiv(shape.segment, block_k)
        if cut
        else triton.cdiv(shape.k, block_k)
    )
    schedule = Schedule.of(plan, args, config, steps)
    # Narrow tiles belong to products so small that fetching a descriptor costs more than it saves.
    tma = plan.device.has_tma and args.a.dim() == 2 and block_n >= 64 and not cut
    tma = tma and fits_tma(args.a) and fits_tma(args.b)
    groups = args.groups or Groups(1, 0, 0, 0)
    plan.launch(
        product_kernel,
        (schedule.programs,),
        Descriptor(args.a, (block_m, block_k)) if tma else None,
        Descriptor(args.b, (block_n, block_k)) if tma else None,
        *(args.a, args.b, args.out, args.scale_a, args.scale_b, args.bias, args.bias_rows),
        *(schedule.partials, schedule.counters),
        *(shape.batch, shape.m, shape.n, shape.k),
        *(*_batch_strides(args.a), *_batch_strides(args.b), *_batch_strides(args.out)),
        *(*scale_strides(args.scale_a), *scale_strides(args.scale_b)),
        *(scale_strides(args.bias)[0], scale_strides(args.bias_rows)[0]),
        *(groups.a_m, schedule.splits, schedule.steps_per_split, config["band"], schedule.prefetch_bytes),
        GROUP_AK=groups.a_k,
        GROUP_BK=groups.b_k,
        GROUP_BN=groups.b_n,
        SEGMENT=shape.segment,
        PROMOTE=shape.promotes(config["split_k"]) and plan.device.arch == 90,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        STAGES=config["num_stages"],
        THREADS=32 * config["num_warps"],
        num_warps=config["num_warps"],
        paired=schedule.paired,
    )


def shared_bytes(shape: Shape, config: Config, device: Device) -> int:
    block_m, block_n = config["BLOCK_M"], config["BLOCK_N"]
    stage = (block_m + block_n) * (config["BLOCK_K"] * shape.dtype.itemsize + (4 if shape.segment else 0))
    # Before Hopper one stage is in registers. The rest is the epilogue's staging and the barriers.
    return stage * max(1, config["num_stages"] - (not device.has_tma)) + 2048
