"""Graph passes that move SiLU-and-multiply on into the product that gives its gates and ups.

They follow `silu_fusion`, and so find it in an operator of ours.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from tilefit.kernels.mlp import gated_4bit
from tilefit.kernels.movement import silu

from .graphs import VIEWS, examples
from .quantized_linear import blockwise_linear, per_token_linear
from .quantized_mlp import quantized_mlp


def fuse_8bit_mlps(graph: Graph) -> None:
    for down in [node for node in graph.nodes if node.target in (blockwise_linear.op, per_token_linear.op)]:
        gate_up = _sole_source(down, down.target)
        if not (gate_up and down.args[-1] and not gate_up.args[-1]):
            continue
        # Between a layer's scales and its `gated` there is at most a bias.
        has_bias = any(bias is not None for layer in (gate_up, down) for bias in layer.args[3:-1])
        if not has_bias and examples(gate_up.args[1]).dtype == examples(down.args[1]).dtype:
            down.args = *gate_up.args[:3], *down.args[1:3], down.target is blockwise_linear.op
            _retarget(down, quantized_mlp.op)
    graph.eliminate_dead_code()


def fuse_4bit_gates(graph: Graph) -> None:
    for node in [each for each in graph.nodes if each.target is silu.OPERATOR.op]:
        gate_up = _sole_source(node, torch.ops.tilefit.awq_gemm.default)
        if gate_up and all(bias is None for bias in gate_up.args[4:]):
            gate_up.args = gate_up.args[:4]
            with examples(node).fake_mode:
                gate_up.meta["val"] = gated_4bit.OPERATOR.op(*examples(gate_up.args))
            _retarget(gate_up, gated_4bit.OPERATOR.op)
            view: Any = node.args[0]
            if view is not gate_up:  # It gives the rows their leading axes back.
                view.args, view.meta["val"] = (gate_up, [*view.args[1][:-1], examples(node).shape[-1]]), examples(node)
                _retarget(view, torch.ops.aten.reshape.default)
            node.replace_all_uses_with(view)
    graph.eliminate_dead_code()


def _sole_source(node: Node, target: Any) -> Node | None:
    """The call of `target` whose rows only `node` reads, as its first argument."""
    source: Any = node.args[0]
    width = examples(source).shape[-1]
    while source.target in VIEWS and len(source.users) == 1:
        source = source.args[0]
    return (
        source if source.target is target and len(source.users) == 1 and examples(source).shape[-1] == width else None
    )


def _retarget(node: Node, target: Any) -> None:
    node.target = target
    node.meta.pop("eager_input_vals", None)  # Inductor would lay the new arguments out like the old.
