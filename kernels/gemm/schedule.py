"""How a dense product's work is cut into tiles and ranges of K, and how its first weights are prefetched."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..core.overlap import prefetch
from ..core.plan import ALIGNMENT, MAX_COUNTERS, Plan, fits_tma
from ..core.spec import Config
from .estimate import SPLITS, tiling_of
from .operands import Operands, Shape
from .split_k import COUNTERS_PER_TILE, can_split

SCHEDULE_KNOBS = {
    "split_k": SPLITS,
    "programs_per_sm": (0, 1, 2, 3),
    "band": (2, 4, 8, 16, 32),
    "prefetch_mb": (0, 1, 4, 6, 16),
}


class Schedule(NamedTuple):
    """A unit of work is one tile over one of `splits` ranges of K."""

    programs: int
    splits: int
    steps_per_split: int
    partials: torch.Tensor | None
    counters: torch.Tensor | None
    prefetch_bytes: int
    """Of each weight row of a program's first unit."""
    paired: bool
    """Whether neighbouring programs read the same weights."""

    @classmethod
    def of(cls, plan: Plan, args: Operands, config: Config, steps: int, *, one_binary: bool = False) -> "Schedule":
        """With `one_binary` an unsplit launch gets stand-ins for the workspace, and so shares a split one's binary."""
        shape = Shape.of(args)
        block_m, block_n = config["BLOCK_M"], config["BLOCK_N"]
        tiles = shape.tiles(block_m, block_n)
        steps_per_split = max(1, triton.cdiv(steps, config["split_k"]))
        splits = max(1, triton.cdiv(steps, steps_per_split))
        programs = min(tiles * splits, config["programs_per_sm"] * plan.device.sm_count or tiles * splits)
        partials = counters = None
        if splits > 1 or (one_binary and can_split(block_m, block_n)):
            dtype = torch.int32 if shape.dtype == torch.int8 and not shape.segment else torch.float32
            counters = plan.counters(tiles * COUNTERS_PER_TILE if splits > 1 else 1)
            partials = plan.empty((tiles, splits, block_m * block_n), dtype) if splits > 1 else counters.view(dtype)
        rows = min(shape.batch * shape.n * splits, max(programs, 1) * block_n)
        paired = splits == 1 and shape.m > block_m
        return cls(programs, splits, steps_per_split, partials, counters, prefetch_share(args, config, rows), paired)


def prefetch_share(args: Operands, config: Config, rows: int) -> int:
    """The bytes to prefetch from each of `rows` runs of weights."""
    if not fits_tma(args.b) or args.b.shape[-1] * args.b.element_size() % ALIGNMENT:
        return 0
    return triton.cdiv(config["prefetch_mb"] << 20, rows * 128) * 128


def scale_strides(scale: torch.Tensor | None) -> tuple[int, int]:
    """Along the operand's rows, and along K."""
    if scale is None:
        return 0, 0
    return scale.stride(0), scale.stride(1) if scale.dim() == 2 else 0


@triton.jit
def prefetch_weights(
    b_ptr: tl.tensor,
    stride_bn: tl.tensor,
    thread: tl.tensor,
    n0: tl.tensor,
    N: tl.tensor,
    k0: tl.tensor,
    k_end: tl.tensor,
    prefetch_bytes: tl.tensor,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Starts a tile's weights on their way to L2 while the kernel ahead still runs. `thread` counts the threads."""
    if PDL:
        # A bulk prefetch would take fewer instructions, but it holds up the running kernel's own TMA loads.
        ITEM_BYTES: tl.constexpr = b_ptr.dtype.element_ty.primitive_bitwidth // 8
        k_end = min(k_end, k0 + prefetch_bytes // ITEM_BYTES)
        for k in range(k0, k_end, 1024 // ITEM_BYTES):
            columns = tl.minimum(k + thread % 16 * (64 // ITEM_BYTES), k_end - 1)
            for first in range(n0, n0 + BLOCK_N, thread.shape[0] // 16):
                prefetch(b_ptr + tl.minimum(first + thread // 16, N - 1).to(tl.int64) * stride_bn + columns, PDL)


def split_is_valid(shape: Shape, config: Config) -> bool:
    block_m, block_n, split_k = tiling_of(config)
    counters = shape.tiles(block_m, block_n) * COUNTERS_PER_TILE
    return split_k == 1 or (can_split(block_m, block_n) and counters <= MAX_COUNTERS)
