"""The knobs of a grouped product: which values go together, which are worth a trial, and a first guess."""

from typing import NamedTuple

from triton import cdiv

from ..core.device import Device
from ..core.spec import Config

KNOBS = {
    "BLOCK_M": (16, 32, 64, 128),
    "TAIL_M": (0, 32),
    "BLOCK_N": (64, 128, 256),
    "BLOCK_K": (32, 64, 128, 256),
    "num_warps": (4, 8),
    "num_stages": (1, 2, 3, 4, 5, 6),
    "programs_per_sm": (0, 1, 2, 3, 4),
}

_SPARE_BYTES = 2048
_SPARE_REGISTERS = 64
_REGISTERS_PER_SM = 65536


class Work(NamedTuple):
    """All that the choice of a tiling depends on."""

    rows: int
    """The live rows that are expected, in all groups together."""
    groups: int
    n: int
    k: int
    itemsize: int
    blockwise: bool = False
    gated: bool = False
    splits_k: bool = False

    @property
    def rows_per_group(self) -> float:
        return self.rows / max(self.groups, 1)

    @property
    def block_m(self) -> int:
        """The least that holds most groups whole, so that their weights are read once.

        Blockwise scales make a program wait for each step's product. Two programs of 64 rows fill each other's waits,
        which was 17% faster on an H200 than one of 128.
        """
        tallest = 64 if self.blockwise or self.itemsize == 4 else 128
        return next((rows for rows, mean in ((16, 9), (32, 20), (64, 56)) if self.rows_per_group <= mean), tallest)


class Tiling(NamedTuple):
    BLOCK_M: int
    TAIL_M: int
    """The most rows that a group's last tile takes beyond `BLOCK_M`."""
    BLOCK_N: int
    BLOCK_K: int
    num_warps: int
    num_stages: int
    programs_per_sm: int
    """0 gives each expected tile its own program."""

    @classmethod
    def of(cls, config: Config) -> "Tiling":
        return cls(*(config[knob] for knob in cls._fields))

    def programs(self, device: Device, rows: int, groups: int, n: int) -> int:
        if self.programs_per_sm:
            return self.programs_per_sm * device.sm_count
        return (rows + min(rows, groups) * (self.BLOCK_M - 1)) // self.BLOCK_M * cdiv(n, self.BLOCK_N)

    def stage_bytes(self, work: Work) -> int:
        scales = (
            (self.BLOCK_M + self.TAIL_M + max(32, self.BLOCK_N // 256 * 256)) * 4 * (self.BLOCK_K // 128)
            if work.blockwise
            else 0
        )
        return (self.BLOCK_M + self.TAIL_M + self.BLOCK_N * (1 + work.gated)) * self.BLOCK_K * work.itemsize + scales

    def shared_bytes(self, work: Work) -> int:
        return self.stage_bytes(work) * self.num_stages + _SPARE_BYTES

    def sums_per_thread(self, work: Work) -> int:
        """Registers that hold accumulators. Blockwise scales need one more tile, for the step's own product."""
        rows = (self.BLOCK_M + self.TAIL_M) * (1 + work.gated) + self.BLOCK_M * work.blockwise
        return rows * self.BLOCK_N // (32 * self.num_warps)

    def resident(self, work: Work, device: Device) -> int:
        """About how many programs an SM holds at once."""
        registers = min(255, self.sums_per_thread(work) + _SPARE_REGISTERS) * 32 * self.num_warps
        fitting = min(device.shared_memory // self.shared_bytes(work), _REGISTERS_PER_SM // registers)
        return max(1, min(fitting, KNOBS["programs_per_sm"][-1]))

    def is_valid(self, work: Work, device: Device) -> bool:
        return (
            self.BLOCK_M > self.TAIL_M
            and not (work.splits_k and self.TAIL_M)
            and self.shared_bytes(work) <= device.shared_memory
            and self.sums_per_thread(work) <= (32 if work.itemsize == 4 else 192)
            and (not work.blockwise or self.BLOCK_K >= 128)
        )

    def is_promising(self, work: Work, device: Device) -> bool:
        guessed = guess(work, device, self.BLOCK_M)
        steps = cdiv(work.k, self.BLOCK_K)
        short_tile = self.BLOCK_M in (16, 32)
        longer = self.BLOCK_K == 2 * guessed.BLOCK_K and short_tile and steps > 1
        narrower = self.BLOCK_N * 2 == guessed.BLOCK_N and short_tile and _is_small(work, device, 4)
        # With few steps, finding a tile and filling the pipeline are much of its time.
        wider = self.BLOCK_N == 2 * guessed.BLOCK_N < 2 * work.n and (
            self.BLOCK_N <= 128 or not short_tile or steps <= 8
        )
        return (
            self.BLOCK_M in _heights(work)
            and (self.TAIL_M, self.num_warps) == (guessed.TAIL_M, guessed.num_warps)
            and (self.BLOCK_N == guessed.BLOCK_N or narrower or wider)
            and (self.BLOCK_K == guessed.BLOCK_K or longer)
            and self.sums_per_thread(work) <= 160
            and min(3, steps) <= self.num_stages <= min(steps + 1, 6 if short_tile and not longer else 4)
            and self.num_stages != 5
            and self.programs_per_sm in (0, self.resident(work, device))
        )


def _is_small(work: Work, device: Device, waves: int) -> bool:
    """Whether tiles of 128 columns would be fewer than `waves` for each SM."""
    return min(work.rows, work.groups) * cdiv(work.n, 128) < waves * device.sm_count


def _heights(work: Work) -> tuple[int, ...]:
    """The guess, and the neighbour that the load is nearer to."""
    if work.rows_per_group <= 4 or work.rows_per_group > 96:
        return (work.block_m,)
    lower = work.block_m == 128 or (work.block_m > 16 and work.rows_per_group <= work.block_m / 2)
    return work.block_m, work.block_m // 2 if lower else work.block_m * 2


def guess(work: Work, device: Device, block_m: int | None = None) -> Tiling:
    block_m = block_m or work.block_m
    block_k = 128 // work.itemsize
    if work.itemsize == 4:
        tiling = Tiling(min(block_m, 64), 0, 64, block_k, 4, 3, 0)
    elif block_m == 128:
        block_n = (128 if work.blockwise or work.n <= 128 else 256) // (1 + work.gated)
        tiling = Tiling(128, 0 if work.splits_k else 32, block_n, block_k, 8, 4, 0)
    else:
        few = _is_small(work, device, 2) and work.rows_per_group <= block_m
        stages = 6 if few else 4
        # With a single step, finding a tile is most of its time.
        wide = work.k <= block_k and block_m <= 32 and work.n > 128
        tiling = Tiling(block_m, 0, 64 if few or work.gated else 256 if wide else 128, block_k, 4, stages, 0)
    tiling = tiling._replace(num_stages=min(tiling.num_stages, cdiv(work.k, block_k) + 1))
    while tiling.shared_bytes(work) > device.shared_memory:
        tiling = tiling._replace(num_stages=tiling.num_stages - 1)
    # Long tiles end more evenly if the hardware hands them out: by 3 to 15% on an H100.
    long = work.k >= 16 * block_k and not (work.blockwise and work.rows_per_group > block_m)
    return tiling._replace(programs_per_sm=0 if long else tiling.resident(work, device))


def invariant(work: Work, device: Device) -> Tiling:
    """One tiling for every load, so that a row's bits depend on nothing but the row."""
    return guess(work._replace(rows=32 * work.groups), device, 64)
