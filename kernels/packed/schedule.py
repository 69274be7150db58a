"""How a packed product is cut into tiles and ranges of K, and put together again."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..core.device import Device
from ..core.overlap import admit_kernel_behind, await_kernel_ahead
from ..core.plan import Plan, Unsupported, fits_tma
from ..core.spec import Config
from ..gemm.split_k import sum_partials
from ..gemm.tile_order import tile_origin

_MOST_SPLITS = 16
_BAND = tl.constexpr(8)
_JOINED = tl.constexpr(1024)  # Outputs for each program of a join apart.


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
    """None if a second launch joins the partial sums."""
    splits: int

    @classmethod
    def of(cls, plan: Plan, shape: Shape, config: Config, dtype: torch.dtype) -> "Schedule":
        tiles, splits = shape.tiles(config), shape.splits(config, plan.device)
        partials = counters = None
        if splits > 1 and tiles:
            partials = plan.empty((tiles, splits, config["BLOCK_M"] * config["BLOCK_N"]), dtype)
            counters = plan.counters(tiles) if config["join"] == "last" else None
        return cls(tiles * splits, partials, counters, splits)

    def join_programs(self) -> int:
        if self.partials is None or self.counters is not None:
            return 0
        return self.partials.numel() // self.splits // _JOINED.value


def require_aligned(a: torch.Tensor, *weights: torch.Tensor | None) -> None:
    if not fits_tma(a) or not all(each is None or (each.is_contiguous() and fits_tma(each)) for each in weights):
        raise Unsupported("the weights must be contiguous and, like the rows of the activations, aligned")


@triton.jit
def unit_of_work(
    M: tl.tensor, N: tl.tensor, steps: tl.tensor, splits: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's first row and column, and its range of steps."""
    m0, n0 = tile_origin(tl.program_id(0) // splits, M, N, _BAND, BLOCK_M, BLOCK_N)
    split = tl.program_id(0) % splits
    return m0, n0, split * steps // splits, (split + 1) * steps // splits


@triton.jit
def join_apart(
    partials_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    splits: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """In a launch of its own, so that every SM takes a share: a few rows' sums, their indices and their mask."""
    ROWS: tl.constexpr = _JOINED // BLOCK_N
    tile = tl.program_id(0) // (BLOCK_M // ROWS)
    m0, n0 = tile_origin(tile, M, N, _BAND, BLOCK_M, BLOCK_N)
    rows = (tl.program_id(0) % (BLOCK_M // ROWS) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, BLOCK_N)[None, :]
    live = (m0 + rows < M) & (n0 + columns < N)
    partials = partials_ptr + tile * splits * (BLOCK_M * BLOCK_N) + rows * BLOCK_N + columns
    admit_kernel_behind(PDL)
    await_kernel_ahead(PDL)
    return sum_partials(partials, live, splits, BLOCK_M * BLOCK_N), m0 + rows, n0 + columns, live
