"""The pipeline for very few rows, without tensor cores. Programs are so narrow that none needs to split K."""

import triton
import triton.language as tl

from ..core.device import Device
from ..core.matrix import at, matrix
from ..core.numerics import widen
from ..core.overlap import await_inputs
from ..core.plan import Plan
from ..core.spec import Config, Variant
from ..gemm.dense import prefetch_share, product_of
from ..gemm.epilogue import evaluate, fetch, store
from ..gemm.grid import grid_tile, on_grid
from ..gemm.operands import Operands, Shape
from ..gemm.product import Output, Product, Tokens, named_by_parts
from ..gemm.tile import channels_of, moved, rows_of
from ..gemm.weights.plain import prefetch_rows, read_rows

_KNOBS = {
    "BLOCK_N": (1, 2, 4, 8),
    "BLOCK_K": (1024, 2048, 8192),
    "num_warps": (4, 8),
    "prefetch_mb": (0, 4, 8, 16),
}


@triton.jit(repr=named_by_parts("rowwise"))
def _rowwise_kernel(product: Product, THREADS: tl.constexpr, PDL: tl.constexpr) -> None:
    tile = moved(grid_tile(product, tl.program_id(0) // product.M), tl.program_id(0) % product.M, 0)
    if tile.m0 == 0:
        prefetch_rows(product, tile, tl.arange(0, THREADS), PDL)
    await_inputs(PDL)
    row, channels = rows_of(tile, tl.arange(0, 1)), channels_of(tile, tl.arange(0, product.BLOCK_N))
    acc = tl.zeros((product.BLOCK_N, product.BLOCK_K), tl.float32)
    for k0 in range(0, product.K, product.BLOCK_K):
        offs_k = (k0 + tl.arange(0, product.BLOCK_K))[None, :]
        a = tl.load(at(product.tokens.matrix, 0, tile.m0, offs_k), offs_k < product.K, other=0.0)
        acc += widen(a) * widen(read_rows(product.weights, 0, channels, k0, product.K, product.BLOCK_K))
    store(product, tile, evaluate(product, tl.sum(acc, 1), fetch(product, tile, row, channels)), row, channels)


def plan_rowwise(plan: Plan, problem: object, args: Operands, config: Config) -> None:
    product = product_of(args, 1, config["BLOCK_N"], config["BLOCK_K"])
    product = on_grid(plan, product, triton.cdiv(product.K, product.BLOCK_K), band=None)
    product = product._replace(prefetch_bytes=prefetch_share(args, config, product.N))
    # A launch takes under 4 µs, so each parameter that is read and each division before the first load counts.
    programs, tiles = product.tiles.units, product.tiles._replace(units=None, steps=tl.constexpr(product.tiles.steps))
    if product.M == 1:
        product = product._replace(M=tl.constexpr(1), tokens=Tokens(matrix(args.a[0])), out=Output(matrix(args.out[0])))
    warps = config["num_warps"]
    plan.launch(_rowwise_kernel, (programs,), product._replace(tiles=tiles), 32 * warps, num_warps=warps)


def _valid(shape: Shape, config: Config, device: Device) -> bool:
    return shape.m <= 16 and config["BLOCK_N"] * config["BLOCK_K"] <= 2048 * config["num_warps"]


def _shortlist(shape: Shape, device: Device) -> dict[str, tuple[int, ...]]:
    return {"prefetch_mb": (4, 8, 16) if shape.n > 512 else (8,)}


def _promising(shape: Shape, config: Config, device: Device) -> bool:
    return shape.m == 1 or shape.m * shape.n <= 2048


def _heuristic(shape: Shape, device: Device) -> Config | None:
    outputs, long = shape.m * shape.n, shape.k > 2048
    if shape.m > 16 or shape.k < 1024:
        return None
    if long and outputs <= 512:
        return {"BLOCK_N": 2, "BLOCK_K": 8192, "num_warps": 8, "prefetch_mb": 8}
    if outputs <= (1024 if long else 256):
        return {"BLOCK_N": 1, "BLOCK_K": 2048, "num_warps": 8, "prefetch_mb": 8}
    if (shape.m == 1 and shape.k >= 2048) or (outputs <= 2048 and not long):
        return {"BLOCK_N": 4, "BLOCK_K": 2048, "num_warps": 4, "prefetch_mb": 4}
    return None


ROWWISE = Variant(
    name="rowwise",
    knobs=_KNOBS,
    plan=plan_rowwise,
    heuristic=_heuristic,
    valid=_valid,
    promising=_promising,
    shortlist=_shortlist,
    misfit=lambda shape, config, device: 1.0 if _heuristic(shape, device) else 2.0,
)
