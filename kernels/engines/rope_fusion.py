"""A graph pass that makes one call of each head's norm, its rotary embedding and the write to the KV cache.

It works on Dynamo's graph, because the engine cuts the write out before Inductor sees anything. That graph is not
functional, and keeps the calls as the model spelled them.
"""

import operator
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from tilefit.kernels.core.dtypes import FLOATS, HALF

_DATA = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
"""Dynamo's call for `weight.data`."""
_RESHAPES = "view", "reshape", "flatten", "unflatten"
_WRITE_NOTHING = *_RESHAPES, "transpose", "unsqueeze", "to", "size", operator.getitem, torch.Size, torch.empty, _DATA


class HeadOps(NamedTuple):
    norm: Any
    """`(x, gains, eps, *options)`"""
    rotaries: Collection[Any]
    """Each is `(positions, query, key, head, table, is_neox)`."""
    write: Any
    """`(key, value, layer)`, whose result only orders it before attention."""
    attention: Any
    """`(query, key, ...)`"""
    fused: Any
    """`(query, key, value, layer, positions, table, query_gains, key_gains, eps)`, which gives the query and key."""


class _Rotation(NamedTuple):
    query: Node
    key: Node
    positions: Node | None
    angles: tuple[Node, ...]
    """A table by position, or else the cosines and the sines of each token."""


class _Norm(NamedTuple):
    source: Node
    gains: Node | None = None
    eps: float = 0.0


def fuse_rope(graph: Graph, ops: HeadOps) -> None:
    """Only attention reads our call's results: it runs between CUDA graphs, which could not follow their addresses."""
    tables: dict[tuple[Node, ...], Node] = {}
    for write in [node for node in graph.nodes if node.target is ops.write]:
        attention = write.next
        if attention.target is not ops.attention or not _share_heads(write, attention):
            continue
        query, key = attention.args[:2]
        rotation = _by_operator(query, key, ops) or _by_arithmetic(query, key)
        if not rotation or not _example(rotation.query).dtype == _example(rotation.key).dtype == _example(key).dtype:
            continue
        norms = _norms_behind(rotation, _example(key).shape[2], ops)
        inputs = {*norms[0][:2], *norms[1][:2], rotation.positions, *rotation.angles}
        replaced = {write, *_computing(query, inputs), *_computing(key, inputs)}
        if _can_move(replaced, attention):
            if rotation.angles not in tables:
                tables[rotation.angles] = _table(*rotation.angles)
            _replace(write, norms, rotation.positions, tables[rotation.angles], ops)
            for node in sorted(replaced, reverse=True):
                graph.erase_node(node)


def _example(node: Any) -> Any:
    return node.meta.get("example_value")


def _has_shape(node: Node, *shape: Any) -> bool:
    """A plain comparison of symbolic sizes would add a guard, or raise."""
    return statically_known_true(sym_eq(tuple(_example(node).shape), shape))


def _share_heads(write: Node, attention: Node) -> bool:
    if len(write.args) != 3 or len(attention.args) < 2 or write.args[0] is not attention.args[1]:
        return False
    query, key, value = map(_example, (attention.args[0], *write.args[:2]))
    alike = all(each.dim() == 3 and each.dtype == key.dtype for each in (query, key, value))
    return alike and key.dtype in HALF and key.shape[1:] == value.shape[1:] and query.shape[2] == key.shape[2]


def _before_reshapes(node: Any) -> Any:
    while node.target in _RESHAPES and _example(node).dtype == _example(node.args[0]).dtype:
        node = node.args[0]
    return node


def _stored(node: Any) -> Any:
    """The weight or the table itself. A cast of a table would be run whole at every step, and only lose precision."""
    while node.target in ("to", _DATA):
        source = node.args[0]
        if _example(source).device != _example(node).device or _example(source).dtype not in FLOATS:
            break
        node = source
    return node


def _operands(node: Any, target: Any, *last: Any) -> Any:
    """The arguments before `last`, if `node` is a call of `target` that ends in those. Otherwise none."""
    if not isinstance(node, Node) or node.target != target:
        return ()
    count = len(node.args) - len(last)
    return node.args[:count] if node.args[count:] == last else ()


def _by_operator(query: Any, key: Any, ops: HeadOps) -> _Rotation | None:
    """As the engine's own models rotate."""
    calls = [_operands(_before_reshapes(each), operator.getitem, index) for index, each in enumerate((query, key))]
    if not calls[0] or calls[0] != calls[1] or (call := calls[0][0]).target not in ops.rotaries or call.kwargs:
        return None
    positions, queries, keys, head, table, is_neox = call.args
    by_token = all(
        _has_shape(before, tokens, heads * head) or _has_shape(before, tokens, heads, head)
        for before, (tokens, heads, _) in ((queries, _example(query).shape), (keys, _example(key).shape))
    )
    is_plain = _example(positions).dim() == 1 and _example(positions).dtype in (torch.int32, torch.int64)
    if is_neox is True and by_token and is_plain and head == _example(key).shape[2]:
        return _Rotation(queries, keys, positions, (_stored(table),))
    return None


def _by_arithmetic(query: Any, key: Any) -> _Rotation | None:
    """As the models that the engine takes from `transformers` do, which include Llama and Qwen2."""
    match _rotated(query), _rotated(key):
        case (queries, cos, sin), (keys, key_cos, key_sin) if cos is key_cos and sin is key_sin:
            tokens, _, head = _example(key).shape
            if all(_has_shape(each, 1, tokens, head) and _repeats_its_half(each) for each in (cos, sin)):
                return _Rotation(queries, keys, None, (cos, sin))
    return None


def _rotated(heads: Any) -> tuple[Node, Node, Node] | None:
    """`x [1, tokens, heads, head]`, `cos` and `sin`, if `heads` are `x · cos + [−second half, first half] · sin`."""
    try:  # A call of another kind has no operands to unpack.
        (total,) = _operands(_before_reshapes(heads), "transpose", 1, 2)
        (x, cos), (swapped, sin) = (_operands(each, operator.mul) for each in _operands(total, operator.add))
        (cos,), (sin,) = (_operands(each, "unsqueeze", 1) for each in (cos, sin))
        (source,) = _operands(x, "transpose", 1, 2)
        ((negated, first),) = _operands(swapped, torch.cat)
        (second,) = _operands(negated, operator.neg)
    except ValueError:
        return None
    half = _example(heads).shape[2] // 2
    halves = (first, slice(half)), (second, slice(half, None))
    is_swap = all(_operands(each, operator.getitem, (..., part)) == (x,) for each, part in halves)
    is_swap = is_swap and swapped.kwargs == {"dim": -1}
    return (source, cos, sin) if is_swap and _has_shape(source, 1, *_example(heads).shape) else None


def _repeats_its_half(angles: Any) -> bool:
    """Whether the two halves of its last axis are sure to be equal, as our table takes them to be."""
    match angles:
        case Node(target="to" | "cos" | "sin", args=(source, *_)) | Node(target=operator.mul, args=(source, float())):
            return _repeats_its_half(source)
        case Node(target=torch.cat, args=((first, second),), kwargs={"dim": -1}):
            return first is second
    return False


def _norms_behind(rotation: _Rotation, head: int, ops: HeadOps) -> tuple[_Norm, _Norm]:
    """A norm of another kind stays where it is, and the rotation alone is ours."""

    def behind(values: Node) -> _Norm | None:
        norm = _before_reshapes(values)
        if norm.target is not ops.norm:
            return None
        source, gains, eps, *options = norm.args + tuple(norm.kwargs.values())
        if gains is None or not isinstance(eps, float) or any(options):
            return None
        x, weights = _example(source), _example(gains := _stored(gains))
        fits = weights.shape == x.shape[-1:] == (head,) and weights.dtype == x.dtype == _example(values).dtype
        return _Norm(source, gains, eps) if fits else None

    query, key = behind(rotation.query), behind(rotation.key)
    return (query, key) if query and key and query.eps == key.eps else (_Norm(rotation.query), _Norm(rotation.key))


def _computing(node: Node, inputs: Collection[Node | None]) -> Iterator[Node]:
    """The calls that make `node` of `inputs`. Sizes are not among them."""
    if node not in inputs and not isinstance(_example(node), torch.Size | torch.SymInt):
        yield node
        for each in node.all_input_nodes:
            yield from _computing(each, inputs)


def _can_move(replaced: set[Node], attention: Node) -> bool:
    """Nothing else may read their results, nor change their inputs on the way to attention."""
    if any(node.op == "placeholder" or not node.users.keys() <= {*replaced, attention} for node in replaced):
        return False
    node = min(replaced)
    while node in replaced or node.target in _WRITE_NOTHING:
        node = node.next
    return node is attention


def _insert(before: Node, function: Any, *args: Any, example: Any = None) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(function, args)
    if example is None:
        examples: Any = map_arg(args, _example)
        with _example(node.all_input_nodes[0]).fake_mode:
            example = function(*examples)
    node.meta["example_value"] = example
    return node


def _table(first: Node, *others: Node) -> Node:
    """Of cosines and sines, it is made once, where they are."""
    if not others:
        return first
    before, half = max(first, *others).next, _example(first).shape[2] // 2
    halves = [_insert(before, operator.getitem, each, (0, slice(None), slice(half))) for each in (first, *others)]
    return _insert(before, torch.cat, halves, 1)


def _replace(write: Node, norms: tuple[_Norm, _Norm], positions: Node | None, table: Node, ops: HeadOps) -> None:
    attention = write.next
    examples = tuple(map(_example, attention.args[:2]))
    sources = [
        _insert(write, torch.reshape, norm.source, (-1, *example.shape[1:]))
        for norm, example in zip(norms, examples, strict=True)
    ]
    arguments = *sources, *write.args[1:], positions, table, norms[0].gains, norms[1].gains, norms[0].eps
    call = _insert(write, ops.fused, *arguments, example=examples)
    for index, example in enumerate(examples):
        attention.update_arg(index, _insert(write, operator.getitem, call, index, example=example))
    # The results order the two calls now.
    attention.kwargs = {name: value for name, value in attention.kwargs.items() if value is not write}
