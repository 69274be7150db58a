"""Mends Triton 3.6's types of nested tuples, without which it reads some of their constants as None.

It fills in a function's arguments leaf by leaf, and each time retypes only the innermost tuple. After a branch or a
loop, it rebuilds values from those stale types.
"""

from typing import Any

import triton
import triton.language as tl
from triton.compiler.code_generator import ASTFunction

from tilefit.db.records import minor_version


def _retyped(value: Any) -> Any:
    if isinstance(value, tl.tuple):
        for position, each in enumerate(value):
            value._setitem(position, _retyped(each))
    return value


def mend() -> None:
    if minor_version(triton.__version__) == "3.6":
        deserialize = ASTFunction.deserialize
        ASTFunction.deserialize = lambda self, function: _retyped(deserialize(self, function))
