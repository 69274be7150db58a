"""The compiler pass that moves what precedes our linear layers into their quantizers."""

import inspect
import sys
from typing import Any

import torch

from . import direct_calls, graphs, norm_fusion, quantized_linear, rope_fusion, silu_fusion

_LINEAR = quantized_linear.blockwise_linear.op, quantized_linear.per_token_linear.op


def fuse(graph: torch.fx.Graph, norms: norm_fusion.NormOps | None) -> None:
    """Without `norms`, those stay the engine's."""
    for layer in (node for node in graph.nodes if node.target in _LINEAR):
        while _merges_leading_axes(view := layer.args[0]):
            layer.update_arg(0, view.args[0])
            layer.meta.pop("eager_input_vals", None)  # Inductor would give the input the view's strides.
    graph.eliminate_dead_code()
    silu_fusion.patterns().apply(graph)
    if norms:
        norm_fusion.fuse_norms(graph, norms)


def _merges_leading_axes(node: Any) -> bool:
    """Our layers do that themselves, and such a view hides what comes before it."""
    if node.target not in graphs.VIEWS:
        return False
    source = node.args[0].meta["val"]
    return source.dim() > 1 and source.shape[-1] == node.meta["val"].shape[-1] and source.is_contiguous()


def source() -> str:
    """Of all that shapes a compiled graph, for the key of a cache."""
    modules = sys.modules[__name__], direct_calls, graphs, norm_fusion, quantized_linear, rope_fusion, silu_fusion
    return "".join(map(inspect.getsource, modules))
