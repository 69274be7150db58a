"""What the Gluon decode products share. Weights stream from global memory into `mma.sync` operands, warp by warp.

A warp takes 32 channels and 128 values of `k` a step. The warps of a program divide K among themselves, so a narrow
weight fills the card with few partial sums in global memory or none, and the main loop has no barrier.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from tilefit.kernels.core.device import Device
from tilefit.kernels.core.overlap import admit_kernel_behind, await_kernel_ahead, prefetch
from tilefit.kernels.core.plan import Plan
from tilefit.kernels.core.spec import Args, Config, Problem, Variant
from tilefit.kernels.packed.schedule import Schedule, Shape, release_next
from tilefit.kernels.packed.variants import ShapeOf

WARP_K = gl.constexpr(128)
_WARP_CHANNELS = 32
_MOST_ROWS = 16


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
    """Runs the steps. `PREFETCH` goes `lead` steps ahead of `LOAD`, and that `STAGES - 1` ahead of `MULTIPLY`."""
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
        release_next(end - step, lead + STAGES, PDL)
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
    programs, *schedule = Schedule.of(plan, shape, _tiling(config), dtype)
    plan.launch(
        function,
        (programs,),
        *(*args, shape.m, shape.n, shape.k, *schedule, int(config["admit"] == "early")),
        **constants,
        **{knob: config[knob] for knob in ("BLOCK_M", "BLOCK_N", "num_warps")},
        WARPS_K=_tiling(config)["BLOCK_K"] // WARP_K.value,
        STAGES=config["num_stages"],
        LINE=config["prefetch_bytes"] // 4,
        maxnreg=_registers(shape, config),
    )


def _token_block(shape: Shape) -> int:
    return 8 if shape.m <= 8 else 16


def stream(
    shape_of: ShapeOf,
    plan: Callable[[Plan, Problem, Args, Config], None],
    source: Any,
    takes: Callable[[Problem], bool] = lambda problem: True,
) -> Variant:
    def valid(problem: Problem, config: Config, device: Device) -> bool:
        shape = shape_of(problem)
        whole_tiles = shape.n % config["BLOCK_N"] == 0 and shape.k % WARP_K.value == 0
        short_offsets = shape.n * shape.k < 2**33
        fits = config["num_warps"] * _registers(shape, config) <= 2048
        return takes(problem) and shape.m <= 2 * config["BLOCK_M"] and whole_tiles and short_offsets and fits

    def heuristic(problem: Problem, device: Device) -> Config | None:
        config: Config = {"BLOCK_M": 8, "BLOCK_N": 32, "num_warps": 8, "num_stages": 2, "programs_per_sm": 1}
        config |= {"prefetch_mb": 4, "prefetch_bytes": 64, "admit": "early"}
        return config if problem.m <= 8 and valid(problem, config, device) else None

    def shortlist(problem: Problem, device: Device) -> dict[str, Sequence[Any]]:
        return {
            "BLOCK_M": (_token_block(shape_of(problem)),) if problem.m <= _MOST_ROWS else (),
            "programs_per_sm": (1,),
            "prefetch_mb": (0, 4, 8),
        }

    def promising(problem: Problem, config: Config, device: Device) -> bool:
        shape, tiling = shape_of(problem), _tiling(config)
        splits = shape.splits(tiling, device)
        warps_per_sm = shape.tiles(tiling) * splits * config["num_warps"] / device.sm_count
        return (
            6 < warps_per_sm < 32
            and (config["num_stages"] == 2 or config["num_warps"] == 16)
            and (config["num_warps"] > 4 or splits == 1)
            and (
                config["prefetch_bytes"] == 64
                or (
                    config["prefetch_mb"],
                    config["num_warps"],
                    config["admit"],
                    shape.activation_bytes,
                    shape.m,
                    splits,
                )
                == (4, 8, "early", 2, 1, 1)
            )
            and (config["BLOCK_N"] == 32 or shape.m > 8 or splits == 1)
            and (config["admit"] == "late") == (config["prefetch_mb"] == 8)
        )

    return Variant(
        name="stream",
        knobs={
            "BLOCK_M": (8, 16),
            "BLOCK_N": (32, 64, 128),
            "num_warps": (4, 8, 16),
            "num_stages": (1, 2),
            "programs_per_sm": (0, 1, 2),
            "prefetch_mb": (0, 4, 8, 16),
            "prefetch_bytes": (32, 64, 128),
            "admit": ("early", "late"),
        },
        plan=plan,
        sources=(source,),
        heuristic=heuristic,
        valid=valid,
        shortlist=shortlist,
        promising=promising,
        architectures=(90,),
        needs_proof=True,
    )
