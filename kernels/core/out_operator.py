"""Registering an operator twice: with a result of its own, and filling the caller's."""

import functools
import inspect
from collections.abc import Callable, Sequence

import torch

from .operator import Operator


def with_out_operator(
    name: str, inputs: str, bind: Callable[..., torch.Tensor], in_place: Sequence[str] = ()
) -> tuple[Operator, Operator]:
    """`name` and `name_out`, from the schema of the inputs and a `bind` whose last parameter is an optional output."""

    @functools.wraps(bind)
    def fill(*arguments: object) -> None:
        bind(*arguments)

    *_, out = inspect.signature(bind).parameters
    return (
        Operator(name, f"({inputs}) -> Tensor", bind),
        Operator(f"{name}_out", f"({inputs}, Tensor(a!) {out}) -> ()", fill, in_place),
    )
