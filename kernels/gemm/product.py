"""A product as its kernel sees it: `out = epilogue(tokens @ weightsᵀ)`, for the tiles that a scheduler names.

Triton 3.6 turns the constants in a tuple into tensors once it is assigned or returned. So kernels only pass these on.
No field may be called `values` or `type`, which are attributes of its tuples.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton.language as tl

from ..core.arguments import Constant, Varying
from ..core.matrix import Matrix
from ..formats.blockwise import BlockScales


class Tokens(NamedTuple):
    """The activations, `[slabs, M, K]`."""

    matrix: Matrix
    scales: BlockScales | None = None
    sources: Any = None
    """For each row of the output, its row here."""
    descriptors: tuple[Any, ...] = ()
    """If TMA reads them: one for a tile, and one for its tail."""


class Output(NamedTuple):
    matrix: Matrix
    descriptor: Any = None
    scales: Any = None
    """With these, a tile is rounded to `ROUNDING`, and then each of its rows is quantized to fp8."""
    ROUNDING: Constant = None


class Splits(NamedTuple):
    """Into how many ranges K is cut, and where their sums meet."""

    ranges: Varying = tl.constexpr(1)
    longer: Varying = tl.constexpr(0)
    """How many of the first ranges have one more step."""
    partials: Any = None
    counters: Any = None
    """None if a second launch adds the partial sums."""


class Product(NamedTuple):
    tokens: Any
    """`Tokens`, or None in a launch that reads none."""
    weights: Any
    """A tuple from `weights/`, with the functions that the pipeline calls."""
    epilogue: Any
    out: Output
    M: Varying
    N: Any
    K: Any
    BLOCK_M: Constant
    BLOCK_N: Constant
    BLOCK_K: Constant
    SEGMENT: Constant = 0
    """No block scale changes within a run of this many `k`. 0 if there are none."""
    PROMOTE: Constant = False
    """Whether each step's sum leaves the tensor cores, to be added in fp32."""
    TAIL_M: Constant = 0
    """The most rows that a group's last tile takes beyond `BLOCK_M`."""
    tiles: Any = None
    """The scheduler."""
    splits: Splits = Splits()
    prefetch_bytes: Varying = None
    """Of each channel's weights in a program's first tile, asked of L2 while the kernel ahead still runs."""
    admits_late: Varying = tl.constexpr(0)
    """Whether, in Gluon, the next launch may start only at this one's last loads."""
    LOADS_EARLY: Constant = False
    """Whether a grid's ring is filled with weights before the wait, because the kernel ahead has waited for them."""
    COPYING_THREADS: Constant = 0
    """How many threads of the ring's producer copy scales or gathered rows, and so arrive at its barriers."""

    def by_tma(self, tokens: tuple[Any, ...], weights: tuple[Any, ...]) -> "Product":
        """With these descriptors for its tokens and its plain weights."""
        return self._replace(
            tokens=self.tokens._replace(descriptors=tokens), weights=self.weights._replace(descriptors=weights)
        )


def named_by_parts(pipeline: str) -> Callable[[Any], str]:
    """For `jit(repr=...)`, so that a profile tells one kernel's products apart."""

    def name(specialization: Any) -> str:
        product = specialization.signature["product"]
        parts = (type(each).__name__.lower() for each in (product.tiles, product.weights) if isinstance(each, tuple))
        return "_".join(["tilefit", pipeline, *parts])

    return name
