"""Registering an operator twice: with a result of its own, and filling the caller's."""

import functools
from collections.abc import Callable

import torch

from ..core.operator import Operator


def with_out_operator(name: str, inputs: str, bind: Callable[..., torch.Tensor]) -> tuple[Operator, Operator]:
    """`name` and `name_out`, from the schema of the inputs and a `bind` whose last parameter is an optional `out`."""

    @functools.wraps(bind)
    def fill(*arguments: object) -> None:
        bind(*arguments)

    return Operator(name, f"({inputs}) -> Tensor", bind), Operator(
        f"{name}_out", f"({inputs}, Tensor(a!) out) -> ()", fill
    )
