"""The arguments of a grouped product, and its launch in the portable pipeline."""

import itertools
from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl

from ..core.matrix import matrix
from ..core.plan import Plan, fits_tma
from ..formats.blockwise import block_scales
from ..formats.fp8 import BLOCK, SCALE_BLOCK
from ..gemm.epilogues.scaled import scaled
from ..gemm.portable import launch_portable, tile_descriptors
from ..gemm.product import Output, Product, Tokens
from ..gemm.weights.plain import Plain
from .schedule import Depths, Groups, padded
from .tiling import Tiling

_PREFETCHED_BYTES = 16 << 20


class Grouped(NamedTuple):
    """`out[r] = activation(a[r] @ w[e]ᵀ)`, scaled and biased, for the rows `r` of each group `e`."""

    a: torch.Tensor
    """[M, K], or [E, M, K] with "masks". `out` and `scale_a` have the same leading axes."""
    w: torch.Tensor
    """[E, N, K]"""
    out: torch.Tensor
    sizes: torch.Tensor | None
    """With more than E entries, the weights are those of the last E groups. None makes every row of a mask live."""
    sizes_are: Literal["ends", "counts", "masks"] = "ends"
    scale_a: torch.Tensor | None = None
    """[M, 1], or [M, blocks of K] if `blockwise`."""
    scale_w: torch.Tensor | None = None
    """[E, N, 1], or [E, blocks of N, blocks of K] if `blockwise`."""
    blockwise: bool = False
    bias: torch.Tensor | None = None
    """[E, N]. An int32 bias is added before the scales."""
    activation: str = "none"
    gated: bool = False
    """`w` has 2N rows, and the second half's product multiplies the activated first half's."""
    sources: torch.Tensor | None = None
    """For each row of `out`, its row of `a` and `scale_a`."""
    scale_out: torch.Tensor | None = None
    """[M, tile columns]. The result is rounded to `rounding`, then each tile's rows are quantized to fp8."""
    rounding: tl.dtype | None = None
    splits: int = 1
    """With more than one, `out` is [splits, M, N] and gets the partial sum over each range of K."""
    settled: bool = False
    """Whether an earlier product of the same plan has waited for `sizes` and `w`."""


def product_of(args: Grouped, block_m: int, block_n: int, block_k: int) -> Product:
    """Without its scheduler."""
    tokens, weights = Tokens(matrix(args.a), sources=args.sources), Plain(matrix(args.w))
    vectors = [None if each is None or args.blockwise else each[..., 0] for each in (args.scale_a, args.scale_w)]
    if args.blockwise:
        tokens = tokens._replace(scales=block_scales(args.scale_a, 1, BLOCK))
        weights = weights._replace(scales=block_scales(args.scale_w, SCALE_BLOCK, BLOCK))
    epilogue = scaled(vectors[0], vectors[1], args.bias, args.activation)._replace(GATED=args.gated)
    out = Output(matrix(args.out), scales=matrix(args.scale_out), ROUNDING=args.rounding)
    sizes = args.out.shape[-2], args.out.shape[-1], args.a.shape[-1], block_m, block_n, block_k
    return Product(tokens, weights, epilogue, out, *sizes, SEGMENT=BLOCK if args.blockwise else 0)


def plan_rows(plan: Plan, args: Grouped, tiling: Tiling, expected_rows: int) -> None:
    read = BLOCK if args.blockwise else tiling.BLOCK_K
    product = product_of(args, tiling.BLOCK_M, tiling.BLOCK_N, read)
    tokens = tile_descriptors(plan, args.a, read, tiling.BLOCK_M, tiling.TAIL_M) if args.sources is None else ()
    weights = tile_descriptors(plan, args.w, read, tiling.BLOCK_N)
    # wgmma transposes only 16-bit operands, and TMA starts a row only at a multiple of 16 bytes.
    if not weights and args.w.element_size() == 2 and not args.gated:
        weights = tile_descriptors(plan, args.w.mT, tiling.BLOCK_N, read)
        product = product._replace(weights=product.weights._replace(TRANSPOSED=True))
    groups = Groups.of(args.sizes, args.sizes_are, len(args.w), triton.cdiv(product.K, tiling.BLOCK_K))
    groups = groups._replace(SPLITS=args.splits, SETTLED=args.settled)
    product = product.by_tma(tokens, weights)._replace(TAIL_M=tiling.TAIL_M, tiles=groups)
    if args.out.numel():
        programs = tiling.programs(plan.device, max(expected_rows, 1), len(args.w), product.N * args.splits)
        if args.settled and fits_tma(args.w):
            product = product._replace(prefetch_bytes=_PREFETCHED_BYTES // (programs * tiling.BLOCK_N * 128) * 128)
        warps, stages = tiling.num_warps, tiling.num_stages
        launch_portable(plan, product, programs, warps, stages, tiling.BLOCK_K // read, num_stages=stages)


def plan_depths(plan: Plan, args: Grouped, tiling: Tiling) -> None:
    """Here `w` is one `[N, K]` matrix, and `out` is `[E, M, N]`."""
    product = product_of(args, tiling.BLOCK_M, tiling.BLOCK_N, tiling.BLOCK_K)
    groups = len(args.out)
    product = product._replace(tiles=Depths(matrix(args.sizes), groups, args.sizes_are, padded(groups), product.M))
    tiles = groups * triton.cdiv(product.M, tiling.BLOCK_M) * triton.cdiv(product.N, tiling.BLOCK_N)
    programs = plan.device.programs(tiles, tiling.programs_per_sm)
    launch_portable(plan, product, programs, tiling.num_warps, tiling.num_stages, num_stages=tiling.num_stages)


def runs(sizes: torch.Tensor, counts: bool = False) -> list[slice]:
    """Each group's part of the axis, from the groups' ends or counts."""
    ends = (sizes.cumsum(0) if counts else sizes).tolist()
    return [slice(start, end) for start, end in itertools.pairwise([0, *ends])]
