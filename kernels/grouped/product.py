"""The arguments of a grouped product, and the launch of its portable kernel."""

import itertools
from typing import Any, Literal, NamedTuple

import torch
import triton.language as tl

from ..core.plan import Descriptor, Plan, fits_tma
from ..formats.fp8 import SCALE_BLOCK
from .rows import rows_kernel
from .schedule import padded_groups
from .tiling import Tiling


class Product(NamedTuple):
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


def strides_of(tensor: torch.Tensor | None, axes: int) -> tuple[int, ...]:
    """With zeros for the leading axes that it lacks."""
    strides = () if tensor is None else tensor.stride()
    return (0,) * (axes - len(strides)) + strides


def _source(plan: Plan, tensor: torch.Tensor, rows: int, step: int) -> tuple[Any, str]:
    """A `[slabs, rows, K]` operand as a descriptor where TMA can read it, and how the kernel is to read it."""
    if plan.device.has_tma and tensor.element_size() <= 2 and fits_tma(tensor):
        return Descriptor(tensor, (1, rows, step)), "tma"
    return tensor, "pointers"


def plan_rows(plan: Plan, product: Product, tiling: Tiling, expected_rows: int) -> None:
    experts, (*_, m, n), k = len(product.w), product.out.shape, product.a.shape[-1]
    groups = experts if product.sizes is None else len(product.sizes)
    step = SCALE_BLOCK.value if product.blockwise else tiling.BLOCK_K
    a = a_tail = product.a
    read_a = "pointers"
    if product.sources is None:
        slabs = product.a if product.a.dim() == 3 else product.a[None]
        a, read_a = _source(plan, slabs, tiling.BLOCK_M, step)
        a_tail, _ = _source(plan, slabs, tiling.TAIL_M, step)
    w, read_w = _source(plan, product.w, tiling.BLOCK_N, step)
    # wgmma transposes only 16-bit operands, and TMA starts a row only at a multiple of 16 bytes.
    if read_w == "pointers" and product.w.element_size() == 2 and not product.gated:
        columns, how = _source(plan, product.w.mT, step, tiling.BLOCK_N)
        if how == "tma":
            w, read_w = columns, "tma_transposed"
    plan.launch(
        rows_kernel,
        (
            tiling.programs(plan.device, max(expected_rows, 1), experts, n * product.splits)
            if product.out.numel()
            else 0,
        ),
        a,
        a_tail if tiling.TAIL_M else None,
        w,
        product.out,
        product.sizes,
        product.scale_a,
        product.scale_w,
        product.bias,
        product.sources,
        product.scale_out,
        groups,
        groups - experts,
        m,
        n,
        k,
        *strides_of(product.a, 3),
        *product.w.stride(),
        *strides_of(product.out, 3),
        *strides_of(product.scale_a, 3),
        *strides_of(product.scale_w, 3),
        *strides_of(product.bias, 2),
        *strides_of(product.sizes, 1),
        SIZES=product.sizes_are,
        GROUPS=padded_groups(groups),
        READ_A=read_a,
        READ_W=read_w,
        SUM=tl.int32 if product.a.dtype == torch.int8 else tl.float32,
        BLOCKWISE=product.blockwise,
        ACTIVATION=product.activation,
        GATED=product.gated,
        ROUNDING=product.rounding,
        BLOCK_M=tiling.BLOCK_M,
        TAIL_M=tiling.TAIL_M,
        BLOCK_N=tiling.BLOCK_N,
        BLOCK_K=tiling.BLOCK_K,
        SPLITS=product.splits,
        STAGES=tiling.num_stages,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
    )


def runs(sizes: torch.Tensor, counts: bool = False) -> list[slice]:
    """Each group's part of the axis, from the groups' ends or counts."""
    ends = (sizes.cumsum(0) if counts else sizes).tolist()
    return [slice(start, end) for start, end in itertools.pairwise([0, *ends])]
