"""The configs that are worth a trial. Each costs two compiles, so batch sizes share them as far as they can."""

import itertools

from tilefit.kernels.core.device import Device
from tilefit.kernels.core.spec import Config

from .layer import Problem

_KNOBS = "BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages"
_HEIGHTS = 16, 32, 64, 128
_THREADS_PER_WARP = 32


def tilings(problem: Problem, device: Device, height: int | None = None) -> list[Config]:
    """`height` is the `BLOCK_SIZE_M` that they must have."""
    rows = problem.m * problem.topk / (problem.experts * problem.ep)  # For each expert.
    heights = [height] if height else [each for each in _HEIGHTS if min(rows / 2, 64) <= each <= max(4 * rows, 16)]
    # A few tokens leave SMs idle unless tiles are narrow, and hide the memory's latency only behind a deep pipeline.
    is_sparse = problem.m * problem.topk / problem.ep * problem.n < 64 * device.sm_count
    widths = [*[32] * is_sparse, 64, 128, *[256] * (not problem.block and not is_sparse)]
    stages = [3, 4, 5, 6] if is_sparse else [2, 3, 4, 5]
    groups = (1, 16, 64) if rows > _HEIGHTS[-1] else (1, 16)
    values = itertools.product(heights, widths, _depths(problem), groups, (4, 8), stages)
    configs = (dict(zip(_KNOBS, each, strict=True)) for each in values)
    return [config for config in configs if _fits(problem, config, device)]


def _depths(problem: Problem) -> list[int]:
    if problem.quant == "fp8-block":
        return [problem.block]  # A step of the loop applies one scale.
    if problem.is_weight_only:  # This kernel reads weights past the end of a last, partial step.
        return [depth for depth in (32, 64, 128) if problem.n % depth == problem.k % depth == 0]
    return [64, 128, 256]


def _fits(problem: Problem, config: Config, device: Device) -> bool:
    """Leaves out what would overflow shared memory or spill registers, which is also what takes longest to compile."""
    height, width, depth, _, warps, stages = config.values()
    stage_bytes = depth * (height * problem.activation_bits + width * problem.weight_bits) // 8
    sums = height * width // (warps * _THREADS_PER_WARP)  # For each thread.
    most_sums = 64 if problem.block or problem.quant == "int8" else 128  # Those hold a second tile in registers.
    return stages * stage_bytes <= device.shared_memory and sums <= most_sums and (warps == 4 or sums >= 32)
