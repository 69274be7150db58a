"""Adding up a tile whose K was split among several programs."""

import triton
import triton.language as tl

COUNTERS_PER_TILE = 2


def can_split(block_m: int, block_n: int) -> bool:
    """Larger tiles lose more to their partial sums than they gain."""
    return block_m * block_n <= 64 * 128


@triton.jit
def sum_partials(pointers: tl.tensor, live: tl.tensor, splits: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Adds a tile's partial sums in a fixed order, with several loads in flight."""
    UNROLL: tl.constexpr = max(1, min(8, 8192 // pointers.numel))
    total = tl.load(pointers, live, other=0, cache_modifier=".cg")
    wanted = live.to(tl.int32) * splits
    for first in range(1, splits, UNROLL):
        for j in tl.static_range(UNROLL):
            total += tl.load(pointers + (first + j) * TILE, wanted > first + j, other=0, cache_modifier=".cg")
    return total


@triton.jit
def join_splits(
    acc: tl.tensor,
    within: tl.tensor,
    live: tl.tensor,
    partials_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    splits: tl.tensor,
    FINISH: tl.constexpr,
    destination: tl.tuple,
) -> None:
    """Calls `FINISH(total, *destination, live)` in the program that gets the tile's sum over all of K, if any does.

    `within` numbers the tile's elements.
    """
    if partials_ptr is None:
        FINISH(acc, *destination, live)
    else:
        tile = tl.program_id(0) // splits
        partials = partials_ptr + tile * splits * acc.numel + within
        tl.store(partials + tl.program_id(0) % splits * acc.numel, acc, live)
        if counters_ptr is not None:
            tl.debug_barrier()
            if tl.atomic_add(counters_ptr + tile, 1) == splits - 1:
                tl.store(counters_ptr + tile, 0)
                FINISH(sum_partials(partials, live, splits, acc.numel), *destination, live)
