"""How a packed product is cut into tiles and ranges of K, and overlapped with the launches around it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from tilefit.kernels.core.device import Device
from tilefit.kernels.core.plan import Plan
from tilefit.kernels.core.spec import Config
from tilefit.kernels.products.tiling import sum_partials, tile_origin

_MOST_SPLITS = 16
_BAND = tl.constexpr(8)


class Shape(NamedTuple):
    """All that the choice of a config depends on."""

    m: int
    n: int
    k: int
    bits: int
    activation_bytes: int
    group: int
    """How many consecutive `k` share a scale."""

    def tiles(self, config: Config) -> int:
        return -(-self.m // config["BLOCK_M"]) * -(-self.n // config["BLOCK_N"])

    def steps(self, config: Config) -> int:
        return -(-self.k // config["BLOCK_K"])

    def splits(self, config: Config, device: Device) -> int:
        """Into how many ranges K is cut, so that each SM gets up to `programs_per_sm` programs."""
        wanted = config["programs_per_sm"] * device.sm_count // max(self.tiles(config), 1)
        return max(1, min(wanted, self.steps(config), _MOST_SPLITS))


class Schedule(NamedTuple):
    programs: int
    partials: torch.Tensor | None
    counters: torch.Tensor | None
    splits: int
    lead: int
    """By how many steps prefetching runs ahead."""

    @classmethod
    def of(cls, plan: Plan, shape: Shape, config: Config, dtype: torch.dtype) -> "Schedule":
        tiles, splits = shape.tiles(config), shape.splits(config, plan.device)
        partials = counters = None
        if splits > 1 and tiles:
            partials = plan.empty((tiles, splits, config["BLOCK_M"] * config["BLOCK_N"]), dtype)
            counters = plan.counters(tiles)
        step_bytes = shape.n * splits * config["BLOCK_K"] * shape.bits // 8
        lead = triton.cdiv(config["prefetch_mb"] << 20, max(step_bytes, 1))
        return cls(tiles * splits, partials, counters, splits, lead)


@triton.jit
def unit_of_work(
    M: tl.tensor, N: tl.tensor, steps: tl.tensor, splits: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's first row and column, and its range of steps."""
    m0, n0 = tile_origin(tl.program_id(0) // splits, M, N, _BAND, BLOCK_M, BLOCK_N)
    split = tl.program_id(0) % splits
    return m0, n0, split * steps // splits, (split + 1) * steps // splits


@triton.jit
def await_writes(PDL: tl.constexpr) -> None:
    """The first half of `await_inputs`, for kernels that call `release_next` later."""
    if PDL:
        gdc_wait()


@triton.jit
def release_next(steps_left: tl.tensor, lead: tl.tensor, PDL: tl.constexpr) -> None:
    """Lets the next launch start in this one's last steps, so that its prefetches keep memory busy between the two."""
    if PDL:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.le.s32 p, $1, $2; @p griddepcontrol.launch_dependents; mov.u32 $0, 0; }",
            "=r,r,r",
            [steps_left, lead],
            tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def join_splits(
    acc: tl.tensor,
    within: tl.tensor,
    live: tl.tensor,
    partials_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    splits: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The tile's sum over all of K, and whether this program has it. `within` numbers the tile's elements."""
    finishes = True
    if partials_ptr is not None:
        tile = tl.program_id(0) // splits
        partials = partials_ptr + tile * splits * acc.numel + within
        tl.store(partials + tl.program_id(0) % splits * acc.numel, acc, live)
        tl.debug_barrier()
        finishes = tl.atomic_add(counters_ptr + tile, 1) == splits - 1
        if finishes:
            tl.store(counters_ptr + tile, 0)
            acc = sum_partials(partials, live, splits, acc.numel)
    return acc, finishes
