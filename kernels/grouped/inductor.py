"""Lowering `torch._grouped_mm` to our kernel under `torch.compile`, for those who ask."""

import functools
import logging
from typing import Any

import torch

from ..core.device import identify
from ..core.plan import ALIGNMENT
from .torch_form import OPERATOR, check_options

_log = logging.getLogger("tilefit.inductor")
_HOOKS = ("post_grad_custom_post_pass", "post_grad_custom_pre_pass")
_LEAST_ARCH = 80


def inductor_options() -> dict[str, Any]:
    """Options under which `torch.compile(model, options=inductor_options())` runs `torch._grouped_mm` on `grouped_mm`.

    Results keep PyTorch's strides. A call that `grouped_mm` does not take stays with PyTorch, and the
    `tilefit.inductor` logger warns with the reason. A graph pass that Inductor's global config names still runs.
    """
    from torch._inductor import config

    for hook in _HOOKS:
        if not getattr(config, hook):
            return {hook: _new_pass()}
    raise RuntimeError(f"tilefit needs one of Inductor's {' and '.join(_HOOKS)}, but both are set")


@functools.cache
def _pass_class() -> type:
    """Made on first use, since importing Inductor takes seconds."""
    from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

    class LowerGroupedMM(CustomGraphPass):
        def __call__(self, graph: torch.fx.Graph) -> None:
            lower_grouped_mm(graph)

        def uuid(self) -> bytes:
            return get_hash_for_files((__file__,))

        def __reduce__(self) -> tuple[Any, ...]:
            return _new_pass, ()

    return LowerGroupedMM


def _new_pass() -> Any:
    return _pass_class()()


def lower_grouped_mm(graph: torch.fx.Graph) -> None:
    aten = torch.ops.aten
    for node in graph.find_nodes(op="call_function", target=aten._scaled_grouped_mm.default):
        _log.warning("tilefit leaves %s to PyTorch: grouped_mm takes no scales", node.name)
    for node in graph.find_nodes(op="call_function", target=aten._grouped_mm.default):
        try:
            _lower(graph, node)
        except (TypeError, ValueError, NotImplementedError) as reason:
            _log.warning("tilefit leaves %s to PyTorch: %s", node.name, reason)


def _lower(graph: torch.fx.Graph, node: Any) -> None:
    """Raises, with the graph unchanged, for a call that we do not take."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false, sym_eq

    given = dict(zip(("self", "mat2", "offs", "bias", "out_dtype"), node.args, strict=False)) | node.kwargs
    inputs = given["self"], given["mat2"], given.get("offs")
    mat_a, mat_b, offs, bias = torch.fx.node.map_arg((*inputs, given.get("bias")), lambda each: each.meta["val"])
    check_options(mat_a, bias, given.get("out_dtype"))
    device = identify(mat_a.device)
    if not device.interprets and device.arch < _LEAST_ARCH:
        raise NotImplementedError(f"grouped_mm needs sm_{_LEAST_ARCH} or later, but {device.name} is sm_{device.arch}")

    wanted = node.meta["val"]
    for row_multiple in (1, ALIGNMENT // wanted.element_size()):
        with wanted.fake_mode:
            padded = OPERATOR.op(mat_a, mat_b, offs, row_multiple)
        if guard_or_false(sym_eq(padded.stride(), wanted.stride())):
            break
    else:
        raise NotImplementedError(f"grouped_mm cannot give a result with strides {wanted.stride()}")

    def call(target: Any, value: Any, *arguments: Any) -> torch.fx.Node:
        with graph.inserting_before(node):
            added = graph.call_function(target, arguments)
        added.meta["val"] = value
        return added

    result = call(OPERATOR.op, padded, *inputs, row_multiple)
    if row_multiple > 1:
        width = wanted.shape[-1]
        if not isinstance(width, int):
            width = call(torch.ops.aten.sym_size.int, width, inputs[1], mat_b.dim() - 1)
        result = call(torch.ops.aten.slice.Tensor, wanted, result, -1, 0, width)
    node.replace_all_uses_with(result)
    graph.erase_node(node)
