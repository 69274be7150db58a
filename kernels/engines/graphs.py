"""What our compiler passes share in reading and changing an FX graph."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Node, map_arg

VIEWS = torch.ops.aten.view.default, torch.ops.aten.reshape.default


def examples(args: Any) -> Any:
    """With each node replaced by its fake tensor."""
    return map_arg(args, lambda node: node.meta["val"])


def readers(node: Node) -> Iterator[str]:
    """The names of the operators that read its values, through any views."""
    for user in node.users:
        # An operator that writes an argument is wrapped.
        target = user.args[0] if isinstance(user.target, HigherOrderOperator) and user.args else user.target
        if target in VIEWS:
            yield from readers(user)
        elif isinstance(target, OpOverload):
            yield target.name()


def insert_call(before: Node, function: Any, *args: Any) -> list[Node]:
    """Of an operator that takes a tensor first and gives several. Returns a node for each."""

    def call(function: Any, *args: Any) -> Node:
        node = before.graph.call_function(function, args)
        node.meta["val"] = function(*examples(args))
        return node

    with before.graph.inserting_before(before), args[0].meta["val"].fake_mode:
        results = call(function, *args)
        return [call(operator.getitem, results, index) for index in range(len(results.meta["val"]))]
