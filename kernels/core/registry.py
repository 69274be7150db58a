"""The known kernels, by their own names and their operators'."""

import difflib
from typing import NamedTuple

from tilefit.db.autotuned import HOW_TO_TUNE, is_autotuned
from tilefit.db.records import Fields

from .spec import Kernel


class Target(NamedTuple):
    """What a name on the command line stands for."""

    op: str
    kernel: Kernel
    fixed: Fields


KERNELS: dict[str, Kernel] = {}
OPERATORS: dict[str, Target] = {}


def declare(kernel: Kernel) -> Kernel:
    for name in {kernel.name, *kernel.operators}:
        if name in KERNELS or name in OPERATORS:
            raise ValueError(f"the name {name!r} is taken by another kernel or operator")
    KERNELS[kernel.name] = kernel
    OPERATORS.update({op: Target(op, kernel, fixed) for op, fixed in kernel.operators.items()})
    return kernel


def find(name: str) -> Target:
    if name in OPERATORS:
        return OPERATORS[name]
    if name in KERNELS:
        return Target(name, KERNELS[name], {})
    if is_autotuned(name):
        raise ValueError(f"there is no operator {name!r}; to tune a kernel under triton.autotune, {HOW_TO_TUNE}")
    similar = difflib.get_close_matches(name, [*OPERATORS, *KERNELS], n=1)
    advice = f"did you mean {similar[0]}?" if similar else "`tilefit ops` lists them."
    raise ValueError(f"there is no operator {name!r}; {advice} A kernel of your own needs --import")
