"""A hash of what a kernel computes, which comments and formatting do not change."""

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import triton.language as tl


def fingerprint(jitted: Iterable[Any]) -> str:
    """Covers the given jitted functions, the jitted helpers they call and the global constants they read."""
    pieces: set[str] = set()
    seen: set[FunctionType] = set()
    pending = [function for each in jitted if (function := _python_function(each))]
    while pending:
        function = pending.pop()
        if function in seen or function.__module__.partition(".")[0] == "triton":
            continue
        seen.add(function)
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
        pieces.add(_spell(tree))
        for name, value in _globals_read(tree, function):
            if helper := _python_function(value):
                pending.append(helper)
            elif isinstance(value, tl.constexpr) and type(value.value) is not bool:
                # Global booleans tell the interpreter from a GPU, and one source has one fingerprint on both.
                pieces.add(f"{name}={value.value}")
    return hashlib.sha256("\n".join(sorted(pieces)).encode()).hexdigest()[:16]


def _python_function(value: Any) -> FunctionType | None:
    function = getattr(value, "fn", None) if type(value).__module__.startswith("triton") else None
    return function if isinstance(function, FunctionType) else None


def _globals_read(tree: ast.AST, function: FunctionType) -> Iterator[tuple[str, Any]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            yield node.id, function.__globals__.get(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            module = function.__globals__.get(node.value.id)
            if isinstance(module, ModuleType) and not module.__name__.startswith("triton"):
                yield node.attr, getattr(module, node.attr, None)


def _spell(node: Any) -> str:
    """Like `ast.dump`, but without docstrings and the same on every Python version."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return ""
    if isinstance(node, ast.AST):
        children = (f"{name}={text}" for name, child in ast.iter_fields(node) if (text := _spell(child)))
        return f"{type(node).__name__}({','.join(children)})"
    if isinstance(node, list):
        return ",".join(filter(None, map(_spell, node)))
    return "" if node is None else repr(node)
