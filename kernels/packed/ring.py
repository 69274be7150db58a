"""What the Gluon wgmma products share: one warp fills a ring of stages by TMA, and the others unpack and multiply.

A step is two chunks. Each is unpacked into registers while the wgmma of the one before still runs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from tilefit.kernels.core.device import Device
from tilefit.kernels.core.hopper import sync_threads, tma_load
from tilefit.kernels.core.overlap import admit_kernel_behind, await_kernel_ahead
from tilefit.kernels.core.plan import Descriptor, Plan
from tilefit.kernels.core.spec import Args, Config, Problem, Variant
from tilefit.kernels.packed.schedule import Shape
from tilefit.kernels.packed.variants import JOINS, ShapeOf, token_blocks, warps_of

PRODUCER_REGISTERS = gl.constexpr(40)
_STEP_BYTES = 128
_SCRATCH_BYTES = 18 * 1024  # For the barriers, and for moving sums between threads.


@gluon.jit
def allocate_ring(descriptor: tma.tensor_descriptor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(descriptor.dtype, [STAGES] + descriptor.block_type.shape, descriptor.layout)


@gluon.jit
def allocate_barriers(STAGES: gl.constexpr) -> gl.tuple:
    """For each stage, one that says it is full and one that says it is empty."""
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(STAGES):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(empty.index(slot), count=1)
    fence_async_shared()
    return full, empty


@gluon.jit
def produce(
    a_tma: tma.tensor_descriptor,
    a_ring: gl.shared_memory_descriptor,
    barriers: gl.tuple,
    descriptors: gl.tuple,
    rings: gl.tuple,
    work: gl.tuple,
    COORDINATES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """`COORDINATES(work, step)` says where each of the weights' descriptors is read."""
    STAGES: gl.constexpr = a_ring.shape[0]
    full, empty = barriers
    await_kernel_ahead(PDL)
    for step in range(work.first, work.end):
        slot = (step - work.first) % STAGES
        mbarrier.wait(empty.index(slot), (step - work.first) // STAGES & 1 ^ 1)
        mbarrier.expect(full.index(slot), a_tma.block_type.nbytes + _bytes_of(descriptors.type))
        coordinates = COORDINATES(work, step)
        for i in gl.static_range(len(descriptors)):
            tma_load(descriptors[i], coordinates[i], full.index(slot), rings[i].index(slot))
        tma_load(a_tma, [work.m0, step * a_ring.shape[2]], full.index(slot), a_ring.index(slot))


@gluon.constexpr_function
def _bytes_of(descriptors: Any) -> int:
    return sum(each.block_type.nbytes for each in descriptors.types)


@gluon.jit
def halves(words: gl.tensor) -> gl.tuple:
    """A step's `[rows, words]` as two chunks."""
    return gl.split(words.reshape(words.shape[0], 2, words.shape[1] // 2).permute(0, 2, 1))


@gluon.jit
def consume(
    acc: gl.tensor,
    a_ring: gl.shared_memory_descriptor,
    barriers: gl.tuple,
    rings: gl.tuple,
    work: gl.tuple,
    READ: gl.constexpr,
    UNPACK: gl.constexpr,
    PDL: gl.constexpr,
) -> gl.tensor:
    """`READ(work, rings, slot)` gives the two chunks of a stage, and `UNPACK` makes one of them an operand."""
    STAGES: gl.constexpr = a_ring.shape[0]
    CHUNK: gl.constexpr = a_ring.shape[2] // 2
    LEFT: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 32 // a_ring.dtype.primitive_bitwidth)
    full, empty = barriers
    await_kernel_ahead(PDL)
    admit_kernel_behind(PDL)
    slot, phase = gl.to_tensor(0), gl.to_tensor(0)
    # If the loop might not run, the zeros would reach the last wait, and ptxas would wait after every wgmma.
    gl.assume(work.end - work.first > 0)
    for step in range(work.end - work.first):
        mbarrier.wait(full.index(slot), phase)
        chunks = READ(work, rings, slot)
        tokens = a_ring.index(slot).permute((1, 0))
        for i in gl.static_range(2):
            weights = gl.convert_layout(UNPACK(chunks[i]), LEFT, assert_trivial=True)
            acc = warpgroup_mma_wait(1, (warpgroup_mma(weights, tokens.slice(i * CHUNK, CHUNK), acc, is_async=True),))
            if i == 0:
                sync_threads()  # One thread arrives for all, so every warp must have finished with the last stage.
                mbarrier.arrive(empty.index(gl.where(slot == 0, STAGES, slot) - 1), pred=step > 0)
        wraps = slot == STAGES - 1
        slot, phase = gl.where(wraps, 0, slot + 1), phase ^ wraps.to(gl.int32)
    return warpgroup_mma_wait(0, (acc,))


@gluon.constexpr_function
def wgmma_layout(warps: int, tokens: int, bits: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, tokens, 256 // bits])


def descriptor(tensor: torch.Tensor, *block: int) -> Descriptor:
    """Swizzled, unless it is of a flat run of scales."""
    swizzle = 128 if len(block) > 1 else 0
    return Descriptor(tensor, block, gl.NVMMASharedLayout(swizzle, 8 * tensor.element_size(), rank=len(block)))


def tiling(shape: Shape, config: Config) -> Config:
    """The config as `Schedule` reads it."""
    return config | {"BLOCK_K": _STEP_BYTES // shape.activation_bytes, "prefetch_mb": 0}


def options(config: Config) -> dict[str, int]:
    # The producer takes a warpgroup's registers at launch, and hands most of them over.
    small = config["BLOCK_M"] <= 32
    registers = (80 if small else 128) if warps_of(config) == 4 else (104 if small else 168)
    return {"STAGES": config["num_stages"], "num_warps": warps_of(config), "maxnreg": registers}


def _shared_bytes(shape: Shape, config: Config) -> int:
    block_n = config["BLOCK_N"]
    stage = config["BLOCK_M"] * _STEP_BYTES + block_n * _STEP_BYTES // shape.activation_bytes // 2 + 4 * block_n + 256
    return config["num_stages"] * stage + _SCRATCH_BYTES


def _resident(shape: Shape, config: Config, device: Device) -> int:
    """How many programs fit an SM."""
    by_registers = 2048 // (options(config)["maxnreg"] * (warps_of(config) + 4))
    return min(by_registers, (device.shared_memory + 1024) // (_shared_bytes(shape, config) + 1024))


def ring(
    shape_of: ShapeOf,
    plan: Callable[[Plan, Problem, Args, Config], None],
    sources: Sequence[Any],
    takes: Callable[[Problem], bool] = lambda problem: True,
    **more_knobs: Sequence[int],
) -> Variant:
    def valid(problem: Problem, config: Config, device: Device) -> bool:
        shape, warps = shape_of(problem), warps_of(config)
        warp_channels = config["BLOCK_N"] // warps
        return (
            takes(problem)
            and shape.n * shape.k < 2**35
            and warps >= 4
            and warp_channels in (16, 32)
            and warp_channels * config["BLOCK_M"] <= 4096
            and (config["BLOCK_M"] <= 128 or warps == 8)
            and _resident(shape, config, device) > 0
        )

    def heuristic(problem: Problem, device: Device) -> Config | None:
        shape = shape_of(problem)
        config: Config = {
            "BLOCK_M": token_blocks(shape.m)[-1] if shape.m <= 128 else 128,
            "BLOCK_N": 128,
            "num_stages": 4,
        }
        config |= {"programs_per_sm": 2 if shape.m <= 32 else 1, "join": "last" if shape.m <= 32 else "apart"}
        config |= dict.fromkeys(more_knobs, 4)
        config["num_stages"] = 8 if shape.m <= 32 else 4
        return config if valid(problem, config, device) else None

    def shortlist(problem: Problem, device: Device) -> dict[str, Sequence[Any]]:
        return {"BLOCK_M": token_blocks(problem.m), "join": JOINS if problem.m <= 64 else ("apart",)}

    def promising(problem: Problem, config: Config, device: Device) -> bool:
        shape, tiled = shape_of(problem), tiling(shape_of(problem), config)
        resident = _resident(shape, config, device)
        deeper = [depth for depth in knobs["num_stages"] if depth > config["num_stages"]][:1]
        deepest = all(_resident(shape, config | {"num_stages": depth}, device) < resident for depth in deeper)
        return (
            shape.worth_splitting(tiled, device)
            and deepest
            and config["programs_per_sm"] <= resident
            and config["num_stages"] > 2
            and (shape.m > 32 or config["BLOCK_N"] <= 128)
        )

    knobs: dict[str, Sequence[Any]] = {
        "BLOCK_M": (16, 32, 64, 128, 256),
        "BLOCK_N": (64, 128, 256),
        **more_knobs,
        "num_stages": (2, 3, 4, 6, 8),
        "programs_per_sm": (0, 1, 2, 3),
        "join": JOINS,
    }
    return Variant(
        name="ring",
        knobs=knobs,
        plan=plan,
        sources=sources,
        heuristic=heuristic,
        valid=valid,
        shortlist=shortlist,
        promising=promising,
        architectures=(90,),
        needs_proof=True,
    )
