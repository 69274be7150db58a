"""The Gluon wgmma product for QServe's weights."""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..core.hopper import descriptor
from ..core.plan import Plan
from ..core.spec import Config, Problem
from ..formats.qserve_unpack import as_int8, in_channel_order, low_nibbles, nibbles_by_row, scale_bytes
from ..gemm.ring import PRODUCER_REGISTERS, allocate_barriers, allocate_ring
from ..gemm.split_k import join_splits
from . import ring
from .qserve_kernels import UNSPECIALIZED, QServeArgs, finish, load_scales, plan_join, shape_of, vector_arguments
from .qserve_stream import per_row
from .ring import Tile, consume, halves, produce
from .schedule import Schedule, require_aligned, unit_of_work
from .stream import tile_layout

_STEP = gl.constexpr(128)

# Tokens, channels, warps, and the step's cost with scales per channel and per group.
_TILES = (
    *((16, 128, 4, 0.17, 0.24), (32, 128, 4, 0.18, 0.26), (64, 128, 4, 0.22, 0.3)),
    *((128, 128, 4, 0.37, 0.41), (128, 256, 8, 0.63, 0.72)),
)


def tiles_of(problem: Problem) -> tuple[Tile, ...]:
    return tuple(Tile(m, n, warps, costs[problem.per_group]) for m, n, warps, *costs in _TILES)


class _Work(NamedTuple):
    m0: gl.tensor
    n0: gl.tensor
    first: gl.tensor
    end: gl.tensor
    N: gl.tensor


@gluon.jit
def _coordinates(work: gl.tuple, step: gl.tensor) -> gl.tuple:
    """Of the words, the scales and the zeros."""
    group = (step * (work.N // 4) + work.n0 // 4,)
    return (work.n0 // 32, step * (_STEP // 8), step * 0), group, group


@gluon.jit
def _read(work: gl.tuple, rings: gl.tuple, slot: gl.tensor) -> gl.tuple:
    WARPS: gl.constexpr = gl.num_warps()
    words = rings[0].index(slot).load(gl.BlockedLayout([1, 1, 4], [1, 4, 8], [WARPS, 1, 1], [2, 1, 0]))
    low, high = halves(nibbles_by_row(words.reshape(WARPS, 4 * _STEP)))
    group: gl.tuple = ()
    if len(rings) > 1:
        GROUP: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(0, tile_layout(1, WARPS, 1, 1)))
        group = per_row(rings[1].index(slot).load(GROUP), low), per_row(rings[2].index(slot).load(GROUP), low)
    return (low,) + group, (high,) + group


@gluon.jit
def _unpack(chunk: gl.tuple) -> gl.tensor:
    words = scale_bytes(chunk[0], chunk[1], chunk[2]) if len(chunk) > 1 else low_nibbles(chunk[0])
    return as_int8(words).reshape(words.shape[0], _STEP // 2)


@gluon.jit
def _compute(
    a_ring: gl.shared_memory_descriptor,
    barriers: gl.tuple,
    rings: gl.tuple,
    work: gl.tuple,
    vectors: gl.tuple,
    out: gl.tuple,
    M: gl.tensor,
    partials_ptr: gl.tensor,
    counters_ptr: gl.tensor,
    splits: gl.tensor,
    PDL: gl.constexpr,
) -> None:
    WARPS: gl.constexpr = gl.num_warps()
    BLOCK_M: gl.constexpr = a_ring.shape[1]
    BLOCK_N: gl.constexpr = 32 * WARPS
    OUT: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [1, WARPS], [1, 0])
    acc = gl.zeros((BLOCK_N, BLOCK_M), gl.int32, ring.wgmma_layout(WARPS, BLOCK_M, 8))
    acc = consume(acc, a_ring, barriers, rings, work, _read, _unpack, PDL)
    rows = gl.arange(0, BLOCK_M, gl.SliceLayout(1, OUT))[:, None]
    columns = gl.arange(0, BLOCK_N, gl.SliceLayout(0, OUT))[None, :]
    epilogue = load_scales(vectors, work.m0 + rows, work.n0 + columns, M, work.N)
    total = gl.convert_layout(in_channel_order(acc).permute(1, 0), OUT)
    live = (work.m0 + rows < M) & (work.n0 + columns < work.N)
    destination = (epilogue,) + out + (work.m0 + rows, work.n0 + columns)
    join_splits(total, rows * BLOCK_N + columns, live, partials_ptr, counters_ptr, splits, finish, destination)


@gluon.jit(**UNSPECIALIZED)
def qserve_ring_kernel(
    a_tma: tma.tensor_descriptor,  # [M, K]
    kernel_tma: tma.tensor_descriptor,  # [N/32, K/8, 32] words
    scales_tma: tma.tensor_descriptor,  # [K/128 · N/4] words
    zeros_tma: tma.tensor_descriptor,  # [K/128 · N/4] words
    wscales_ptr: gl.tensor,
    stride_wscales: gl.tensor,
    ascales_ptr: gl.tensor,
    stride_ascales: gl.tensor,
    szs_ptr: gl.tensor,
    stride_szs: gl.tensor,
    ssums_ptr: gl.tensor,
    stride_ssums: gl.tensor,
    out_ptr: gl.tensor,  # [M, N]
    stride_om: gl.tensor,
    stride_on: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    partials_ptr: gl.tensor,
    counters_ptr: gl.tensor,
    splits: gl.tensor,
    STAGES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    BLOCK_M: gl.constexpr = a_tma.block_type.shape[0]
    m0, n0, first, end = unit_of_work(M, N, gl.cdiv(K, _STEP), splits, BLOCK_M, 32 * gl.num_warps())
    work = _Work(m0, n0, first, end, N)
    a_ring = allocate_ring(a_tma, STAGES)
    descriptors: gl.tuple = (kernel_tma,)
    rings: gl.tuple = (allocate_ring(kernel_tma, STAGES),)
    if scales_tma is not None:
        descriptors += (scales_tma, zeros_tma)
        rings += (allocate_ring(scales_tma, STAGES), allocate_ring(zeros_tma, STAGES))
    barriers = allocate_barriers(STAGES)
    vectors = wscales_ptr, stride_wscales, ascales_ptr, stride_ascales, szs_ptr, stride_szs, ssums_ptr, stride_ssums
    gl.warp_specialize(
        [
            (
                _compute,
                (
                    a_ring,
                    barriers,
                    rings,
                    work,
                    vectors,
                    (out_ptr, stride_om, stride_on),
                    M,
                    partials_ptr,
                    counters_ptr,
                    splits,
                    PDL,
                ),
            ),
            (produce, (a_tma, a_ring, barriers, descriptors, rings, work, gl.constexpr(_coordinates), PDL)),
        ],
        [1],
        [PRODUCER_REGISTERS],
    )


def plan_ring(plan: Plan, problem: Problem, args: QServeArgs, config: Config) -> None:
    require_aligned(args.in_feats, args.kernel, args.zeros, args.scales_i8)
    m, n, k, _ = problem
    shape, block_n = shape_of(problem), config["BLOCK_N"]
    schedule = Schedule.of(plan, shape, ring.tiling(shape, config), torch.int32)
    plan.launch(
        qserve_ring_kernel,
        (schedule.programs,),
        descriptor(args.in_feats, config["BLOCK_M"], _STEP.value),
        descriptor(args.kernel.view(torch.int32).view(n // 32, k // 8, 32), block_n // 32, _STEP.value // 8, 32),
        *(
            None if matrix is None else descriptor(matrix.view(torch.int32).view(-1), block_n // 4)
            for matrix in (args.scales_i8, args.zeros)
        ),
        *(*vector_arguments(args), args.out, *args.out.stride(), m, n, k),
        *(schedule.partials, schedule.counters, schedule.splits),
        **ring.options(config),
    )
    plan_join(plan, problem, args, config, schedule)
