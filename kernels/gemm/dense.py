"""From a dense product's arguments and config to its `Product`, and to a launch of the portable pipeline."""

from typing import Any

import triton
import triton.language as tl

from ..core.matrix import matrix
from ..core.plan import ALIGNMENT, MAX_COUNTERS, Plan, fits_tma
from ..core.spec import Config
from ..formats.blockwise import block_scales
from .epilogue import Epilogue
from .epilogues.scaled import scaled
from .grid import on_grid
from .operands import Operands, Shape
from .portable import launch_portable, tile_descriptors
from .product import Output, Product, Tokens
from .split_k import COUNTERS_PER_TILE, can_split
from .weights.plain import Plain


def product_of(args: Operands, block_m: int, block_n: int, block_k: int) -> Product:
    shape, tokens, weights = Shape.of(args), Tokens(matrix(args.a)), Plain(matrix(args.b))
    epilogue = scaled(args.scale_a, args.scale_b, args.bias)
    if groups := args.groups:
        tokens = tokens._replace(scales=block_scales(args.scale_a, groups.a_m, groups.a_k))
        weights = weights._replace(scales=block_scales(args.scale_b, tl.constexpr(groups.b_n), groups.b_k))
        epilogue = scaled(bias=args.bias)
    sizes = shape.m, shape.n, shape.k, block_m, block_n, block_k, shape.segment
    return Product(tokens, weights, epilogue, Output(matrix(args.out)), *sizes)


def prefetch_share(args: Operands, config: Config, rows: int) -> int:
    """The bytes to prefetch from each of `rows` runs of weights."""
    if not fits_tma(args.b) or args.b.shape[-1] * args.b.element_size() % ALIGNMENT:
        return 0
    return triton.cdiv(config["prefetch_mb"] << 20, rows * 128) * 128


def scheduled(
    plan: Plan, product: Product, args: Operands, config: Config, steps: int, spare: bool = False
) -> tuple[Product, dict[str, Any]]:
    """The product on the grid that the config asks for, and the launch's `programs` and `paired`."""
    shape = Shape.of(args)
    splits = max(1, triton.cdiv(steps, max(1, triton.cdiv(steps, config["split_k"]))))
    product = on_grid(plan, product, steps, config["band"], splits, spare=spare)
    programs = plan.device.programs(product.tiles.units, config["programs_per_sm"])
    rows = min(shape.batch * product.N * splits, max(programs, 1) * product.BLOCK_N)
    promotes = shape.promotes(config["split_k"]) and plan.device.arch == 90
    product = product._replace(PROMOTE=promotes, prefetch_bytes=prefetch_share(args, config, rows))
    return product, {"programs": programs, "paired": splits == 1 and shape.m > product.BLOCK_M}


def split_is_valid(shape: Shape, config: Config) -> bool:
    tile = config["BLOCK_M"], config["BLOCK_N"]
    return config["split_k"] == 1 or (can_split(*tile) and shape.tiles(*tile) * COUNTERS_PER_TILE <= MAX_COUNTERS)


def plan_portable(
    plan: Plan, problem: object, args: Operands, config: Config, epilogue: Epilogue | None = None
) -> None:
    """An `epilogue` takes the place of the arguments' scales and bias."""
    product = product_of(args, config["BLOCK_M"], config["BLOCK_N"], block_k := config["BLOCK_K"])
    segment = product.SEGMENT if product.SEGMENT % block_k else block_k
    steps = triton.cdiv(product.K, segment) * triton.cdiv(segment, block_k)
    tokens = tile_descriptors(plan, args.a, block_k, product.BLOCK_M)
    weights = tile_descriptors(plan, args.b, block_k, product.BLOCK_N)
    # Narrow tiles belong to products so small that fetching a descriptor costs more than it saves.
    if tokens and weights and args.a.dim() == 2 and product.BLOCK_N >= 64 and segment == block_k:
        product = product.by_tma(tokens, weights)
    product, launch = scheduled(plan, product._replace(epilogue=epilogue or product.epilogue), args, config, steps)
    launch_portable(plan, product, warps=config["num_warps"], stages=config["num_stages"], **launch)
