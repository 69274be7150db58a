"""What the Gluon decode products share. Weights stream from global memory into `mma.sync` operands, warp by warp.

A warp takes 32 channels and 128 values of `k` a step. The warps of a program divide K among themselves, so a narrow
weight fills the card with few partial sums in global memory or none, and the main loop has no barrier.
"""

from collections.abc import Callable
from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ..core.device import Device
from ..core.overlap import admit_kernel_behind, await_kernel_ahead, prefetch
from ..core.plan import Plan
from ..core.spec import Args, Config, Problem, Variant
from .schedule import Schedule, Shape
from .variants import ShapeOf

WARP_K = gl.constexpr(128)
_WARP_CHANNELS = 32
_WARPS_PER_SM = 16
_OVERLAPS = (("early", 4), ("late", 4), ("late", 8), ("late", 12))


@gluon.constexpr_function
def mma_layout(warps_k: int, warps_n: int) -> Any:
    """For sums `[warps along K, channels, tokens]`."""
    return gl.NVMMADistributedLayout([2, 0], [warps_k, warps_n, 1], [1, 16, 8])


@gluon.constexpr_function
def tile_layout(warps_k: int, warps_n: int, rows: int, width: int) -> Any:
    """For `[warps along K, 1 or 4 rows, columns]`. As in a dot's operand, each four lanes have `width` columns."""

    def doublings(start: int, count: int, dim: int) -> list[list[int]]:
        return [[(start << i) * (d == dim) for d in range(3)] for i in range(count.bit_length() - 1)]

    lanes = doublings(rows // 4, 4, 1) + doublings(width, 8, 2)
    warps = doublings(8 * width, warps_n, 2) + doublings(1, warps_k, 0)
    return gl.DistributedLinearLayout(doublings(1, width, 2), lanes, warps, [], [warps_k, rows, 8 * width * warps_n])


@gluon.jit
def axis(SIZE: gl.constexpr, DIM: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Indices along one dimension of a 3-D layout."""
    if DIM == 0:
        indices = gl.arange(0, SIZE, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None][:, :, None]
    elif DIM == 1:
        indices = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))[None, :][:, :, None]
    else:
        indices = gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))[None, :][:, None, :]
    return indices


@gluon.jit
def multiply(weights: gl.tensor, a: gl.tensor, acc: gl.tensor) -> gl.tensor:
    """Compiles only if every value is already in the thread that needs it."""
    WIDTH: gl.constexpr = 32 // a.dtype.primitive_bitwidth
    left = gl.convert_layout(weights, gl.DotOperandLayout(0, acc.type.layout, WIDTH), assert_trivial=True)
    return mma_v2(left, gl.convert_layout(a, gl.DotOperandLayout(1, acc.type.layout, WIDTH), assert_trivial=True), acc)


@gluon.jit
def _release_next(steps_left: gl.tensor, lead: gl.tensor, PDL: gl.constexpr) -> None:
    """Lets the next launch start in this one's last steps, so that its prefetches keep memory busy between the two."""
    if PDL:
        gl.inline_asm_elementwise(
            "{ .reg .pred p; setp.le.s32 p, $1, $2; @p griddepcontrol.launch_dependents; mov.u32 $0, 0; }",
            "=r,r,r",
            [steps_left, lead],
            gl.int32,
            is_pure=False,
            pack=1,
        )


@gluon.jit
def accumulate(
    acc: gl.tensor,
    context: gl.tuple,
    activations: gl.tuple,
    first: gl.tensor,
    end: gl.tensor,
    lead: gl.tensor,
    early: gl.tensor,
    PREFETCH: gl.constexpr,
    LOAD: gl.constexpr,
    MULTIPLY: gl.constexpr,
    STAGES: gl.constexpr,
    PDL: gl.constexpr,
) -> gl.tensor:
    """Runs the steps. `PREFETCH` goes `lead` steps ahead of `MULTIPLY`, and `LOAD` `STAGES - 1`.

    The next launch is admitted at once if `early`. Otherwise that waits for the last steps, and prefetching does not
    wait for the launch ahead.
    """
    if early != 0:
        await_kernel_ahead(PDL)
        admit_kernel_behind(PDL)
    for step in range(first, min(first + lead, end)):
        PREFETCH(context, step)
    _prefetch_activations(*activations)
    await_kernel_ahead(PDL)
    ring: gl.tuple = ()
    for j in gl.static_range(STAGES - 1):
        ring += (LOAD(context, first + j, end),)
    # A deeper ring would gain nothing: all these loads count on one scoreboard, so a wait for one is a wait for all.
    for step in range(first, end):
        ring += (LOAD(context, step + STAGES - 1, end),)
        if (lead > 0) & (step + lead < end):
            PREFETCH(context, step + lead)
        _release_next(end - step, lead + STAGES, PDL)
        acc = MULTIPLY(context, ring[0], acc)
        ring = ring[1:]
    return acc


@gluon.jit
def _prefetch_activations(a_ptr: gl.tensor, stride_am: gl.tensor, M: gl.tensor, K: gl.tensor) -> None:
    """Every program is about to want the same rows, so each fetches a few sectors of them."""
    SECTOR: gl.constexpr = 256 // a_ptr.dtype.element_ty.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    sector = gl.program_id(0) * (32 * gl.num_warps()) + gl.arange(0, 32 * gl.num_warps(), LAYOUT)
    if gl.program_id(0) * (32 * gl.num_warps()) < M * (K // SECTOR):
        row = gl.minimum(sector // (K // SECTOR), M - 1).to(gl.int64)
        prefetch(a_ptr + row * stride_am + sector % (K // SECTOR) * SECTOR, True)


@gluon.constexpr_function
def _summing_layout(warps_k: int, warps_n: int) -> Any:
    return gl.BlockedLayout([warps_k, 1, 1], [1, 1, 32], [1, warps_k, warps_n], [2, 1, 0])


@gluon.jit
def output_indices(WARPS_K: gl.constexpr, BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The tile's rows and columns, in the layout that `sum_warps` gives."""
    LAYOUT: gl.constexpr = gl.SliceLayout(0, _summing_layout(WARPS_K, BLOCK_N // 32))
    rows = gl.arange(0, BLOCK_M, gl.SliceLayout(1, LAYOUT))
    return rows[:, None], gl.arange(0, BLOCK_N, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def sum_warps(sums: gl.tensor) -> gl.tensor:
    """`[warps along K, tokens, channels]` to `[tokens, channels]`."""
    return gl.sum(gl.convert_layout(sums, _summing_layout(sums.shape[0], sums.shape[2] // 32)), 0)


def _tiling(config: Config) -> Config:
    warps_k = config["num_warps"] * _WARP_CHANNELS // config["BLOCK_N"]
    return config | {"BLOCK_K": WARP_K.value * warps_k, "join": "last"}


def _registers(shape: Shape, config: Config) -> int:
    """A thread's allowance. At 128, sixteen warps fit an SM: one program's, or eight and the next launch's eight."""
    needed = 48 + config["num_stages"] * (20 + config["BLOCK_M"] * shape.activation_bytes)
    return 128 if needed <= 128 else 255


def launch_stream(
    plan: Plan, function: Any, shape: Shape, config: Config, dtype: torch.dtype, *args: Any, **constants: Any
) -> None:
    tiling = _tiling(config)
    schedule = Schedule.of(plan, shape, tiling, dtype)
    step_bytes = shape.n * schedule.splits * tiling["BLOCK_K"] // 2
    lead = -(-config["prefetch_mb"] * 2**20 // step_bytes)
    plan.launch(
        function,
        (schedule.programs,),
        *(*args, shape.m, shape.n, shape.k, *schedule[1:], lead, int(config["admit"] == "early")),
        **constants,
        **{knob: config[knob] for knob in ("BLOCK_M", "BLOCK_N", "num_warps")},
        WARPS_K=tiling["BLOCK_K"] // WARP_K.value,
        STAGES=config["num_stages"],
        maxnreg=_registers(shape, config),
    )


def _token_block(m: int) -> int:
    return 8 if m <= 8 else 16


def _guess(shape: Shape, device: Device) -> Config:
    """The narrowest tiles that give each SM one, or most of them two to four, with as many warps as then fit."""
    widths = [width for width in (32, 64, 128) if shape.n % width == 0] or [32]
    per_sm = {width: shape.n // width / device.sm_count for width in widths}
    even = (width for width, tiles in per_sm.items() if tiles <= 1 or 1.4 < tiles <= 2 or 2.8 < tiles <= 4)
    block_n = next(even, widths[-1])
    waves = -(-shape.n // (block_n * device.sm_count))
    with_work = -(-shape.k // WARP_K.value) * block_n // _WARP_CHANNELS
    warps = next((count for count in (16, 8) if count * waves <= _WARPS_PER_SM and count <= with_work), 4)
    config: Config = {"BLOCK_M": _token_block(shape.m), "BLOCK_N": block_n, "num_warps": warps}
    deep = waves > 1 and _registers(shape, config | {"num_stages": 2}) == 128
    return config | {"num_stages": 1 + deep, "programs_per_sm": 1, "prefetch_mb": 4, "admit": "late"}


def _promising(shape: Shape, config: Config, device: Device) -> bool:
    guess, tiling = _guess(shape, device), _tiling(config)
    splits = shape.splits(tiling, device)
    warps_per_sm = shape.tiles(tiling) * splits * config["num_warps"] / device.sm_count
    if config["num_warps"] == 4:
        fills = splits == 1 and 6 < warps_per_sm <= _WARPS_PER_SM
    else:
        fills = _registers(shape, config) == 128 and 10 < warps_per_sm < 2 * _WARPS_PER_SM
    same_binary = all(config[knob] == guess[knob] for knob in ("BLOCK_N", "num_warps"))
    # Wider tiles pay for their partial sums only by sharing more than eight rows of activations.
    return (config["admit"], config["prefetch_mb"]) in _OVERLAPS and (
        same_binary or (fills and (splits == 1 or shape.m > 8))
    )


def stream(
    shape_of: ShapeOf,
    plan: Callable[[Plan, Problem, Args, Config], None],
    source: Any,
    best_up_to: int,
    takes: Callable[[Problem], bool] = lambda problem: True,
) -> Variant:
    def valid(problem: Problem, config: Config, device: Device) -> bool:
        shape = shape_of(problem)
        whole_tiles = shape.n % config["BLOCK_N"] == 0 and shape.k % WARP_K.value == 0
        short_offsets = shape.n * shape.k < 2**33
        fits = config["num_warps"] * _registers(shape, config) <= 2048
        return takes(problem) and shape.m <= config["BLOCK_M"] and whole_tiles and short_offsets and fits

    def heuristic(problem: Problem, device: Device) -> Config | None:
        config = _guess(shape_of(problem), device)
        return config if problem.m <= best_up_to and valid(problem, config, device) else None

    return Variant(
        name="stream",
        knobs={
            "BLOCK_M": (8, 16),
            "BLOCK_N": (32, 64, 128),
            "num_warps": (4, 8, 16),
            "num_stages": (1, 2),
            "programs_per_sm": (0, 1, 2),
            "prefetch_mb": (0, 4, 8, 12),
            "admit": ("early", "late"),
        },
        plan=plan,
        sources=(source,),
        heuristic=heuristic,
        valid=valid,
        shortlist=lambda problem, device: {"BLOCK_M": (_token_block(problem.m),), "programs_per_sm": (1,)},
        promising=lambda problem, config, device: _promising(shape_of(problem), config, device),
        misfit=lambda problem, config, device: 1.0 if _promising(shape_of(problem), config, device) else 2.0,
        architectures=(90,),
        needs_proof=True,
    )
