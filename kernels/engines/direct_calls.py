"""Makes the code that Inductor generates call our operators without PyTorch's dispatcher.

An eager prefill is bound by the host, and the dispatcher has nothing left to do once a graph has been compiled.
"""

from collections.abc import Callable
from typing import Any

from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen


def call_directly(*operators: str) -> None:
    """For operators that return new tensors, and whose schemas have no defaults."""
    for name in operators:
        CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.tilefit.{name}.default"] = CustomCodegen(python=_write_call)


def _write_call(node: Any, write_line: Callable[[str], None]) -> None:
    arguments = ", ".join(node.codegen_args())
    write_line(f"{node.get_name()} = {node.python_kernel_name}.undispatched({arguments})")
