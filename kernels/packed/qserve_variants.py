"""The QServe kernel's arguments, and its format in each pipeline."""

from typing import NamedTuple

import torch

from ..core.plan import Plan
from ..core.spec import Config, Problem
from ..formats.qserve import QSERVE_GROUP
from ..gemm.epilogue import Epilogue
from ..gemm.epilogues.scaled import scaled
from ..gemm.epilogues.zero_point import zero_point
from ..gemm.weights.qserve import QServe, as_words
from ..gemm.weights.qserve_ring import QServeStages, qserve_stages
from ..gemm.weights.qserve_stream import QServeStream
from .ring import ring
from .ring_tiles import Tiling
from .schedule import Packed, Shape, require_aligned
from .stream import stream
from .variants import dense, fused

# Tokens, channels, warps, and the step's cost with scales per channel and per group.
_RING_TILES = (
    *((16, 128, 4, 0.17, 0.24), (32, 128, 4, 0.18, 0.26), (64, 128, 4, 0.22, 0.3)),
    *((128, 128, 4, 0.37, 0.41), (128, 256, 8, 0.63, 0.72)),
)


class QServeArgs(NamedTuple):
    in_feats: torch.Tensor
    kernel: torch.Tensor
    wscales: torch.Tensor
    ascales: torch.Tensor
    out: torch.Tensor
    w_szs: torch.Tensor | None = None
    a_ssums: torch.Tensor | None = None
    zeros: torch.Tensor | None = None
    scales_i8: torch.Tensor | None = None


def shape_of(problem: Problem) -> Shape:
    return Shape(problem.m, problem.n, problem.k, 4, 1, QSERVE_GROUP)


def _tokens(plan: Plan, problem: Problem, args: QServeArgs) -> torch.Tensor:
    return args.in_feats


def _epilogue(args: QServeArgs) -> Epilogue:
    if args.w_szs is None or args.a_ssums is None:
        return scaled(args.ascales, args.wscales)
    return zero_point(args.ascales, args.wscales, args.a_ssums, args.w_szs)


def _portable(problem: Problem, args: QServeArgs, config: Config) -> QServe:
    tensors = as_words(args.kernel), as_words(args.zeros), as_words(args.scales_i8)
    return QServe(*tensors, problem.n, EVEN_K=problem.k % config["BLOCK_K"] == 0)


def _of_groups(args: QServeArgs) -> list[torch.Tensor]:
    require_aligned(args.kernel, args.zeros, args.scales_i8)
    return [each for each in (args.scales_i8, args.zeros) if each is not None]


def _staged(problem: Problem, args: QServeArgs, config: Config) -> QServeStages:
    return qserve_stages(args.kernel, _of_groups(args), config["BLOCK_N"])


def _streamed(problem: Problem, args: QServeArgs, config: Config) -> QServeStream:
    of_groups = tuple(each.view(torch.int32) for each in _of_groups(args))
    return QServeStream(args.kernel.view(torch.int32), of_groups)


def _ring_tiles(problem: Problem) -> tuple[Tiling, ...]:
    return tuple(Tiling(m, n, warps, costs[problem.per_group]) for m, n, warps, *costs in _RING_TILES)


_PACKED = Packed(shape_of, _tokens, _epilogue)
VARIANTS = (
    stream(_PACKED, _streamed, best_up_to=8),
    ring(_PACKED, _staged, _ring_tiles),
    dense(_PACKED, _portable, lambda problem: 1024 if problem.per_group else 4096),
    fused(_PACKED, _portable),
)
