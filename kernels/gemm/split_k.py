"""Adding up a tile whose K was split among several programs."""

import triton
import triton.language as tl

from .product import Splits

COUNTERS_PER_TILE = 2


def can_split(block_m: int, block_n: int) -> bool:
    """Larger tiles lose more to their partial sums than they gain."""
    return block_m * block_n <= 64 * 128


@triton.jit
def sum_partials(pointers: tl.tensor, live: tl.tensor, splits: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """Adds a tile's partial sums in a fixed order, with several loads in flight."""
    UNROLL: tl.constexpr = max(1, min(8, 8192 // pointers.numel))
    total = tl.load(pointers, live, other=0, cache_modifier=".cg")
    wanted = live.to(tl.int32) * splits
    for first in range(1, splits, UNROLL):
        for j in tl.static_range(UNROLL):
            total += tl.load(pointers + (first + j) * stride, wanted > first + j, other=0, cache_modifier=".cg")
    return total


@triton.jit
def partials_of(splits: Splits, number: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Where the partial sums of a tile of `SIZE` elements start."""
    return splits.partials + tl.cast(number, tl.int64) * splits.ranges * SIZE


@triton.jit
def store_partial(
    splits: Splits, acc: tl.tensor, number: tl.tensor, split: tl.tensor, within: tl.tensor, live: tl.tensor
) -> None:
    """`within` numbers the tile's elements."""
    tl.store(partials_of(splits, number, acc.numel) + split * acc.numel + within, acc, live)


@triton.jit
def join(
    splits: Splits, acc: tl.tensor, number: tl.tensor, split: tl.tensor, within: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The sum over all of K, and whether this program has it. The last of a tile's programs to get here does."""
    is_whole = True
    if splits.counters is not None and splits.ranges > 1:
        store_partial(splits, acc, number, split, within, live)
        tl.debug_barrier()
        is_whole = tl.atomic_add(splits.counters + number, 1) == splits.ranges - 1
        if is_whole:
            tl.store(splits.counters + number, 0)
            acc = sum_partials(partials_of(splits, number, acc.numel) + within, live, splits.ranges, acc.numel)
    return acc, is_whole
