"""Graph passes that move the residual add and RMSNorm into the next layer's quantizer, or into a launch of ours."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Graph, Node

from tilefit.kernels.core.dtypes import HALF
from tilefit.kernels.quantization.norm import PLAIN_OPERATOR
from tilefit.kernels.quantization.row_kernels import WIDEST_WHOLE

from .graphs import examples, insert_call
from .quantized_linear import blockwise_linear, normed_blockwise_linear, normed_per_token_linear, per_token_linear
from .quantized_mlp import normed_quantized_mlp, quantized_mlp

_NORMED = {
    blockwise_linear.op: normed_blockwise_linear.op,
    per_token_linear.op: normed_per_token_linear.op,
    quantized_mlp.op: normed_quantized_mlp.op,
}


class NormOps(NamedTuple):
    """An engine's operators. Further arguments of theirs must be None."""

    plain: Any
    """`(x, gains, eps)`."""
    adding: Any
    """`(x, residual, gains, eps)`, which gives the normalized sum, and the sum."""


class _Norm(NamedTuple):
    arguments: tuple[Any, ...]
    """As the adding operator takes them, keywords last."""
    totals: list[Node]


def fuse_norms(graph: Graph, ops: NormOps) -> None:
    for linear in [node for node in graph.nodes if node.target in _NORMED]:
        x, *operands = linear.args
        gated = linear.target is not quantized_mlp.op and operands.pop()
        # Values that nothing else reads can stay in registers.
        if not gated and len(x.users) == 1 and (norm := _norm_behind(x, ops)) and _fits_our_kernel(norm.arguments):
            _replace(norm, linear, _NORMED[linear.target], *operands)
    stable_topological_sort(graph)  # A sum may have had readers ahead of the linear layer.
    graph.eliminate_dead_code()


def replace_norms(graph: Graph, ops: NormOps, is_ours: Callable[[Node], bool]) -> None:
    """Those whose values are `is_ours`. Inductor's own kernels would not overlap the launches around them."""
    for values in [node for node in graph.nodes if node.target in (operator.getitem, ops.plain) and is_ours(node)]:
        norm = _norm_behind(values, ops)
        if norm and _fits_our_kernel(norm.arguments):
            _replace(norm, values, PLAIN_OPERATOR.op)
    stable_topological_sort(graph)
    graph.eliminate_dead_code()


def _norm_behind(values: Any, ops: NormOps) -> _Norm | None:
    source: Any = next(iter(values.args), None)
    if values.target is operator.getitem and source.target is ops.adding and values.args[1] == 0:
        totals = [user for user in source.users if user.args == (source, 1)]
        return _Norm((*source.args, *source.kwargs.values()), totals) if len(source.users) == len(totals) + 1 else None
    if values.target is ops.plain and source.target is torch.ops.aten.add.Tensor and not source.kwargs:
        return _Norm((*source.args, *values.args[1:], *values.kwargs.values()), [source])
    return None


def _fits_our_kernel(arguments: tuple[Any, ...]) -> bool:
    x, residual, gains, eps, *options = examples(arguments)
    if not all(isinstance(each, torch.Tensor) for each in (x, residual, gains)) or any(options):
        return False
    alike = (
        x.dtype == residual.dtype == gains.dtype in HALF and x.shape == residual.shape and gains.shape == x.shape[-1:]
    )
    has_rows = x.dim() == 2 or (x.is_contiguous() and residual.is_contiguous())
    return alike and has_rows and isinstance(eps, float) and x.shape[-1] <= WIDEST_WHOLE


def _replace(norm: _Norm, node: Node, ours: Any, *operands: Any) -> None:
    """`ours` gives what `node` does, and the sum."""
    result, total = insert_call(node, ours, *norm.arguments[:4], *operands)
    node.replace_all_uses_with(result)
    for each in norm.totals:
        each.replace_all_uses_with(total)
