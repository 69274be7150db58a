"""Makes the code that Inductor generates call our operators without PyTorch's dispatcher.

An eager prefill is bound by the host. Once a graph has been compiled, the dispatcher has nothing left to do, and the
arguments' layouts need not be read at each call.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import sympy
from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen


def call_directly(*operators: str) -> None:
    """For operators that take a tensor first, return new tensors, and have no lists in their schemas.

    A default must be that of the bound function too, since the call may leave it out.
    """
    for name in operators:
        CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.tilefit.{name}.default"] = CustomCodegen(python=_write_call)


def _write_call(node: Any, write_line: Callable[[str], None]) -> None:
    arguments, layout = ", ".join(node.codegen_args()), _known_layout(node)
    call = f"with_known_layout({layout!r}, {arguments})" if layout else f"undispatched({arguments})"
    write_line(f"{node.get_name()} = {node.python_kernel_name}.{call}")


def _known_layout(node: Any) -> str | None:
    """A name for the arguments' layouts and scalars, unless they vary in a way that the first one's shape hides."""
    tensors = [(each.get_device(), each.get_dtype(), each.get_size(), each.get_stride()) for each in node.inputs]
    numbers = [*node.constant_args, *(each for _, _, sizes, strides in tensors for each in (*sizes, *strides))]
    varying = {symbol for each in numbers if isinstance(each, sympy.Expr) for symbol in each.free_symbols}
    if not varying <= set(node.inputs[0].get_size()):
        return None
    return hashlib.sha256(repr(node.unflatten_args(tensors, node.constant_args)).encode()).hexdigest()[:16]
