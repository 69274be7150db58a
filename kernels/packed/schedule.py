"""How a packed product is cut into tiles and ranges of K."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..core.device import Device
from ..core.matrix import matrix
from ..core.plan import Plan, Unsupported, fits_tma
from ..core.spec import Args, Config, Problem
from ..gemm.epilogue import Epilogue
from ..gemm.grid import on_grid
from ..gemm.product import Output, Product, Tokens

_MOST_SPLITS = 16
STREAM_K = "stream_k"
"""The `join` by which K is not split evenly, but programs share the tiles at which their equal runs meet."""


class Shape(NamedTuple):
    """All that the choice of a config depends on."""

    m: int
    n: int
    k: int
    bits: int
    activation_bytes: int
    group: int
    """How many consecutive `k` share a scale."""
    along_k: bool = False
    """Whether the weights' rows run along K, so that they need reordered tokens."""

    def tiles(self, config: Config) -> int:
        return -(-self.m // config["BLOCK_M"]) * -(-self.n // config["BLOCK_N"])

    def steps(self, config: Config) -> int:
        return -(-self.k // config["BLOCK_K"])

    def splits(self, config: Config, device: Device) -> int:
        """Into how many ranges K is cut, so that each SM gets up to `programs_per_sm` programs."""
        if config.get("join") == STREAM_K:
            return 1
        wanted = config["programs_per_sm"] * device.sm_count // max(self.tiles(config), 1)
        return max(1, min(wanted, self.steps(config), _MOST_SPLITS))


WeightsOf = Callable[[Problem, Args, Config], Any]
"""Gives the tuple of a format, for one pipeline."""


class Packed(NamedTuple):
    """What all variants of a packed kernel need from it."""

    shape_of: Callable[[Problem], Shape]
    tokens_of: Callable[[Plan, Problem, Args], torch.Tensor]
    epilogue_of: Callable[[Args], Epilogue]

    def product(self, plan: Plan, problem: Problem, args: Args, weights: Any, tiling: Config, band: Any = 8) -> Product:
        """With a program for each unit of work."""
        shape, tokens = self.shape_of(problem), Tokens(matrix(self.tokens_of(plan, problem, args)))
        sizes = *shape[:3], tiling["BLOCK_M"], tiling["BLOCK_N"], tiling["BLOCK_K"]
        product = Product(tokens, weights, self.epilogue_of(args), Output(matrix(args.out)), *sizes)
        return on_grid(plan, product, shape.steps(tiling), band, shape.splits(tiling, plan.device), tiling["join"])


def require_aligned(*tensors: torch.Tensor | None, contiguous: bool = True) -> None:
    if not all(each is None or (fits_tma(each) and (each.is_contiguous() or not contiguous)) for each in tensors):
        raise Unsupported("the weights must be contiguous and, like the rows of the activations, aligned")
