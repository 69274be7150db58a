"""The Gluon wgmma product for shuffled 4-bit weights. Four lanes read each word, and each takes one of its pairs."""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from ..core.hopper import descriptor
from ..core.plan import Plan
from ..core.spec import Config, Problem
from ..formats.gptq_unpack import by_row, in_channel_order, scale_pairs, zero_position
from ..gemm.ring import PRODUCER_REGISTERS, allocate_barriers, allocate_ring
from ..gemm.split_k import join_splits
from . import ring
from .gptq_kernels import GptqArgs, finish, plan_activations, plan_join, shape_of
from .ring import Tile, consume, halves, produce
from .schedule import Schedule, require_aligned, unit_of_work

_STEP = gl.constexpr(64)
_ZERO_WORDS = 32  # More than a tile needs, since TMA wants each stage at a multiple of 128 bytes.

TILES = (
    *(Tile(16, 64, 4, 0.13), Tile(16, 128, 4, 0.2), Tile(32, 64, 4, 0.145), Tile(32, 128, 8, 0.285)),
    *(Tile(64, 64, 4, 0.165), Tile(64, 128, 4, 0.245), Tile(128, 64, 4, 0.22)),
    *(Tile(128, 128, 4, 0.365), Tile(128, 128, 8, 0.395), Tile(256, 128, 8, 0.59)),
)


class _Work(NamedTuple):
    m0: gl.tensor
    n0: gl.tensor
    first: gl.tensor
    end: gl.tensor
    N: gl.tensor
    AWQ: gl.constexpr
    GROUP: gl.constexpr


@gluon.constexpr_function
def _pairs_layout(warps: int, channels: int, words: int) -> Any:
    """For `[rows of the dot, words, 4 pairs]`."""
    registers = [[8, 0, 0], *([0, 1 << i, 0] for i in range(words.bit_length() - 1))]
    registers += [[16 * warps, 0, 0]] * (channels > 16 * warps)
    lanes = [[0, 0, 1], [0, 0, 2], [1, 0, 0], [2, 0, 0], [4, 0, 0]]
    by_warp = [[16 << i, 0, 0] for i in range(warps.bit_length() - 1)]
    return gl.DistributedLinearLayout(registers, lanes, by_warp, [], [channels, words, 4])


@gluon.constexpr_function
def _output_layout(warps: int, tokens: int, channels: int) -> Any:
    """The sums where they are, with a thread's adjacent channels in adjacent registers, so that stores are wide."""
    width = channels // (8 * warps)
    registers = [[0, 1 << i] for i in range(width.bit_length() - 1)]
    registers += [[1, 0], *([1 << i, 0] for i in range(3, tokens.bit_length() - 1))]
    lanes = [[2, 0], [4, 0], *([0, width << i] for i in range(3))]
    by_warp = [[0, 8 * width << i] for i in range(warps.bit_length() - 1)]
    return gl.DistributedLinearLayout(registers, lanes, by_warp, [], [tokens, channels])


@gluon.jit
def _coordinates(work: gl.tuple, step: gl.tensor) -> gl.tuple:
    """Of the words, and of each chunk's scales and zeros."""
    first = step * _STEP // work.GROUP * work.N + work.n0
    second = (step * _STEP + _STEP // 2) // work.GROUP * work.N + work.n0
    return (step * (_STEP // 8), work.n0), (first,), (first // 8,), (second,), (second // 8,)


@gluon.jit
def _read_group(scales: gl.shared_memory_descriptor, zeros: gl.shared_memory_descriptor, AWQ: gl.constexpr) -> gl.tuple:
    """Zeros and scales, by row of the dot."""
    BLOCK_N: gl.constexpr = scales.shape[0]
    WARPS: gl.constexpr = gl.num_warps()
    rows = gl.full((BLOCK_N, 1), 0, gl.int32, gl.SliceLayout(2, _pairs_layout(WARPS, BLOCK_N, 1)))
    channels = in_channel_order(rows, WARPS).reshape(BLOCK_N)
    NIBBLES: gl.constexpr = channels.reshape(BLOCK_N // 8, 8).type.layout
    shifts = zero_position(gl.arange(0, 8, gl.SliceLayout(0, NIBBLES)), 4, AWQ)
    zero = zeros.slice(0, BLOCK_N // 8).load(gl.SliceLayout(1, NIBBLES))[:, None] >> shifts[None, :] & 15
    scale = scales.load(channels.type.layout)
    return by_row((zero + (0 if AWQ else 1)).reshape(1, BLOCK_N), WARPS), by_row(scale.reshape(1, BLOCK_N), WARPS)


@gluon.jit
def _read(work: gl.tuple, rings: gl.tuple, slot: gl.tensor) -> gl.tuple:
    BLOCK_N: gl.constexpr = rings[0].shape[2]
    WARPS: gl.constexpr = gl.num_warps()
    rows = gl.full((BLOCK_N, 8), 0, gl.int32, gl.SliceLayout(2, _pairs_layout(WARPS, BLOCK_N, 8)))
    words = rings[0].index(slot).load(in_channel_order(rows, WARPS).type.layout)
    low, high = halves(by_row(words, WARPS).reshape(BLOCK_N, 8))
    first = _read_group(rings[1].index(slot), rings[2].index(slot), work.AWQ)
    second = _read_group(rings[3].index(slot), rings[4].index(slot), work.AWQ) if len(rings) > 3 else first
    return (low, first), (high, second)


@gluon.jit
def _unpack(chunk: gl.tuple) -> gl.tensor:
    words, group = chunk
    BLOCK_N: gl.constexpr = words.shape[0]
    PAIRS: gl.constexpr = _pairs_layout(gl.num_warps(), BLOCK_N, 4)
    ROWS: gl.constexpr = gl.SliceLayout(1, gl.SliceLayout(2, PAIRS))
    shifts = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, PAIRS)))[None, :][:, None, :] * 4
    pairs = gl.convert_layout(words, gl.SliceLayout(2, PAIRS), assert_trivial=True)[:, :, None] >> shifts
    zeros = gl.convert_layout(group[0].reshape(BLOCK_N), ROWS, assert_trivial=True)[:, None][:, :, None]
    scales = gl.convert_layout(group[1].reshape(BLOCK_N), ROWS, assert_trivial=True)[:, None][:, :, None]
    return scale_pairs(pairs, zeros, scales, 4).reshape(BLOCK_N, _STEP // 2)


@gluon.jit
def _compute(
    a_ring: gl.shared_memory_descriptor,
    barriers: gl.tuple,
    rings: gl.tuple,
    work: gl.tuple,
    out_ptr: gl.tensor,
    M: gl.tensor,
    partials_ptr: gl.tensor,
    counters_ptr: gl.tensor,
    splits: gl.tensor,
    PDL: gl.constexpr,
) -> None:
    BLOCK_M: gl.constexpr = a_ring.shape[1]
    BLOCK_N: gl.constexpr = rings[0].shape[2]
    acc = gl.zeros((BLOCK_N, BLOCK_M), gl.float32, ring.wgmma_layout(gl.num_warps(), BLOCK_M, 16))
    total = in_channel_order(consume(acc, a_ring, barriers, rings, work, _read, _unpack, PDL), gl.num_warps())
    total = gl.convert_layout(total, _output_layout(gl.num_warps(), BLOCK_M, BLOCK_N), assert_trivial=True)
    rows = gl.arange(0, BLOCK_M, gl.SliceLayout(1, total.type.layout))[:, None]
    columns = gl.arange(0, BLOCK_N, gl.SliceLayout(0, total.type.layout))[None, :]
    live = (work.m0 + rows < M) & (work.n0 + columns < work.N)
    destination = (out_ptr, work.N, work.m0 + rows, work.n0 + columns)
    join_splits(total, rows * BLOCK_N + columns, live, partials_ptr, counters_ptr, splits, finish, destination)


@gluon.jit(do_not_specialize=["M", "splits"])
def gptq_ring_kernel(
    a_tma: tma.tensor_descriptor,  # [M, K]
    weight_tma: tma.tensor_descriptor,  # [K/8, N]
    scales_tma: tma.tensor_descriptor,  # [K/GROUP · N]
    zeros_tma: tma.tensor_descriptor,  # [K/GROUP · N/8]
    out_ptr: gl.tensor,  # [M, N]
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    partials_ptr: gl.tensor,
    counters_ptr: gl.tensor,
    splits: gl.tensor,
    AWQ: gl.constexpr,
    GROUP: gl.constexpr,
    STAGES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    BLOCK_M: gl.constexpr = a_tma.block_type.shape[0]
    BLOCK_N: gl.constexpr = weight_tma.block_type.shape[1]
    m0, n0, first, end = unit_of_work(M, N, K // _STEP, splits, BLOCK_M, BLOCK_N)
    a_ring = allocate_ring(a_tma, STAGES)
    descriptors: gl.tuple = (weight_tma, scales_tma, zeros_tma)
    rings: gl.tuple = (
        allocate_ring(weight_tma, STAGES),
        allocate_ring(scales_tma, STAGES),
        allocate_ring(zeros_tma, STAGES),
    )
    if GROUP % _STEP != 0:
        descriptors += (scales_tma, zeros_tma)
        rings += (allocate_ring(scales_tma, STAGES), allocate_ring(zeros_tma, STAGES))
    barriers = allocate_barriers(STAGES)
    gl.warp_specialize(
        [
            (
                _compute,
                (
                    a_ring,
                    barriers,
                    rings,
                    _Work(m0, n0, first, end, N, AWQ, GROUP),
                    out_ptr,
                    M,
                    partials_ptr,
                    counters_ptr,
                    splits,
                    PDL,
                ),
            ),
            (
                produce,
                (
                    a_tma,
                    a_ring,
                    barriers,
                    descriptors,
                    rings,
                    _Work(m0, n0, first, end, N, AWQ, GROUP),
                    gl.constexpr(_coordinates),
                    PDL,
                ),
            ),
        ],
        [1],
        [PRODUCER_REGISTERS],
    )


def plan_ring(plan: Plan, problem: Problem, args: GptqArgs, config: Config) -> None:
    a = plan_activations(plan, problem, args)
    require_aligned(a, args.weight, args.zeros, args.scales)
    shape = shape_of(problem)
    schedule = Schedule.of(plan, shape, ring.tiling(shape, config), torch.float32)
    plan.launch(
        gptq_ring_kernel,
        (schedule.programs,),
        descriptor(a, config["BLOCK_M"], _STEP.value),
        descriptor(args.weight, _STEP.value // 8, config["BLOCK_N"]),
        descriptor(args.scales.view(-1), config["BLOCK_N"]),
        descriptor(args.zeros.view(-1), _ZERO_WORDS),
        *(args.out, problem.m, problem.n, problem.k, schedule.partials, schedule.counters, schedule.splits),
        AWQ=problem.awq,
        GROUP=problem.group,
        **ring.options(config),
    )
    plan_join(plan, problem, args, config, schedule)
