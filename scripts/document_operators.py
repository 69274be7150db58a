"""Writes the reference part of docs/operators.md from the specs and the public functions' docstrings."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path

import tilefit.kernels
from tilefit.db.records import words
from tilefit.kernels.core.registry import KERNELS, OPERATORS
from tilefit.kernels.core.spec import Kernel

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
MARKER = "<!-- `make docs` writes everything below this line. -->"
WIDTH = 120


def function_entry(name: str) -> Iterator[str]:
    function = getattr(tilefit.kernels, name)
    if function.__name__ != name:
        yield f"`{name}` is another name for `{function.__name__}`."
        return
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    parameters = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    if len(name + parameters) > WIDTH:  # As ruff would, which formats the page's code too.
        parameters = f"(\n    {parameters[1:-1]}\n)"
    yield f"```python\n{name}{parameters}\n```"
    yield as_markdown(inspect.getdoc(function) or "")


def as_markdown(docstring: str) -> str:
    """Turns the indented `Args:` and `Returns:` sections into a list and a paragraph."""
    text = re.sub(
        r"(?m)^Returns:\n +(.)", lambda match: f"Returns {match[1].lower()}", docstring.replace("Args:\n", "")
    )
    text = re.sub(r"(?m)^    (\w+): ", r"- `\1`: ", text)
    return re.sub(r"(?m)^ {4,}", "  ", text)


def kernel_section(kernel: Kernel) -> Iterator[str]:
    yield f"### {kernel.summary}"
    for op in kernel.operators:
        if op in tilefit.kernels.__all__:  # Any other is reached through a function that an earlier section has.
            yield from function_entry(op)
    defaults = kernel.problem._field_defaults
    keys = [words({key: defaults[key]}) if key in defaults else key for key in kernel.problem._fields]
    variants = [
        f"`{variant.name}`" + "".join(f" (sm_{arch})" for arch in variant.architectures or ())
        for variant in kernel.variants
    ]
    yield f"Tuned as `{kernel.name} {' '.join(keys)}`. Variants: {', '.join(variants)}."


def reference() -> str:
    built_in = [each for each in KERNELS.values() if each.examples]
    blocks = [block for kernel in sorted(built_in, key=lambda each: each.name) for block in kernel_section(kernel)]
    blocks.append("### Packers")
    for name in tilefit.kernels.__all__:
        if name not in OPERATORS and re.search("pack", name):
            blocks += function_entry(name)
    return "\n\n".join(blocks)


def page() -> str:
    return f"{PAGE.read_text().partition(MARKER)[0]}{MARKER}\n\n{reference()}\n"


if __name__ == "__main__":
    PAGE.write_text(page())
