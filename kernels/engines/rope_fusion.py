"""A graph pass that makes one launch of the norms of each head and the rotary embedding that reads them."""

from typing import Any

import torch
from torch.fx import Graph, Node

from tilefit.kernels.core.dtypes import FLOATS, HALF
from tilefit.kernels.movement.rope import OPERATOR

from .graphs import VIEWS, examples, insert_call


def fuse_rope(graph: Graph, norm: Any, rotary: Any) -> None:
    """The engine's operators are `norm(x, gains, eps)` and `rotary(positions, query, key, head, table, is_neox)`."""
    for node in [each for each in graph.nodes if each.target is rotary and len(each.args) == 6]:
        positions, query, key, head, table, is_neox = node.args
        norms = [_norm_behind(each, norm, head) for each in (query, key)]
        if not (is_neox and norms[0] and norms[1] and _are_plain(*examples((positions, table)))):
            continue
        (queries, query_gains, eps), (keys, key_gains, key_eps) = norms[0], norms[1]
        if eps == key_eps and examples(queries).dtype == examples(keys).dtype:
            results = insert_call(node, OPERATOR.op, queries, keys, query_gains, key_gains, eps, positions, table)
            for user in list(node.users):
                user.replace_all_uses_with(results[user.args[1]])
    graph.eliminate_dead_code()


def _are_plain(positions: torch.Tensor, table: torch.Tensor) -> bool:
    return positions.dim() == 1 and positions.dtype in (torch.int32, torch.int64) and table.dtype in FLOATS


def _norm_behind(values: Any, norm: Any, head: Any) -> tuple[Node, Node, float] | None:
    """The `[tokens, heads · head]` that `values` are the norm of, head by head, with its gains and epsilon."""
    normed = values
    while normed.target in VIEWS and len(normed.users) == 1:
        normed = normed.args[0]
    if normed.target is not norm or len(normed.users) > 1:
        return None
    source, gains, eps, *options = normed.args + tuple(normed.kwargs.values())
    while source.target in VIEWS and examples(source).dim() != 2:
        source = source.args[0]
    x, weights, result = examples((source, gains, values))
    fits = weights is not None and x.dtype == weights.dtype in HALF and weights.shape == (head,) and not any(options)
    is_whole = x.dim() == result.dim() == 2 and x.shape[1] == result.shape[1]
    return (source, gains, eps) if fits and is_whole and isinstance(eps, float) else None
