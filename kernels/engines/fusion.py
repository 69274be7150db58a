"""The compiler passes for what precedes our layers: it moves into their quantizers, or gets launches of ours."""

import inspect
import sys
from typing import Any

import torch

from . import direct_calls, gate_fusion, graphs, norm_fusion, quantized_linear, quantized_mlp, rope_fusion, silu_fusion

_LINEAR = quantized_linear.blockwise_linear.op, quantized_linear.per_token_linear.op
_UNQUANTIZED_INPUTS = {
    *("tilefit::awq_gemm", "tilefit::gated_awq_gemm", "tilefit::fp4_w4a16_gemm", "tilefit::few_tokens_linear"),
    *("vllm::moe_forward", "vllm::moe_forward_shared"),
}


def prepare() -> None:
    """Patterns cannot be traced once a compilation is under way."""
    silu_fusion.patterns()
    silu_fusion.unquantized_pattern(_is_read_unquantized)


def fuse(graph: torch.fx.Graph, norms: norm_fusion.NormOps | None) -> None:
    """Without `norms`, those stay the engine's."""
    for layer in (node for node in graph.nodes if node.target in _LINEAR):
        while _merges_leading_axes(view := layer.args[0]):
            layer.update_arg(0, view.args[0])
            layer.meta.pop("eager_input_vals", None)  # Inductor would give the input the view's strides.
    graph.eliminate_dead_code()
    silu_fusion.patterns().apply(graph)
    gate_fusion.fuse_8bit_mlps(graph)
    if norms:
        norm_fusion.fuse_norms(graph, norms)


def replace_unquantized(graph: torch.fx.Graph, norms: norm_fusion.NormOps | None) -> None:
    """Only before layers that take their input as it is. Elsewhere the engine may fuse them with a quantizer."""
    silu_fusion.unquantized_pattern(_is_read_unquantized).apply(graph)
    gate_fusion.fuse_4bit_gates(graph)
    if norms:
        norm_fusion.replace_norms(graph, norms, _is_read_unquantized)


def _is_read_unquantized(node: torch.fx.Node) -> bool:
    return not _UNQUANTIZED_INPUTS.isdisjoint(graphs.readers(node))


def _merges_leading_axes(node: Any) -> bool:
    """Our layers do that themselves, and such a view hides what comes before it."""
    if node.target not in graphs.VIEWS:
        return False
    source = node.args[0].meta["val"]
    return source.dim() > 1 and source.shape[-1] == node.meta["val"].shape[-1] and source.is_contiguous()


def source() -> str:
    """Of all that shapes a compiled graph, for the key of a cache."""
    passes = gate_fusion, norm_fusion, rope_fusion, silu_fusion
    modules = sys.modules[__name__], direct_calls, graphs, quantized_linear, quantized_mlp, *passes
    return "".join(map(inspect.getsource, modules))
