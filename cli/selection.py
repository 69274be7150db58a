"""The arguments that choose problems, which several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from tilefit.tuner.workloads import Job


def _option(name: str, metavar: str, text: str, **settings: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel="Which problems", **settings)


Op = Annotated[
    str | None,
    typer.Argument(metavar="[OP]", help="An operator. With --model or --workload, only its problems are kept."),
]
Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...", help="Its problem, as in m=1,16 n=4096 k=7168. With none, its usual problems."
    ),
]
Model = Annotated[str | None, _option("--model", "MODEL", "A config.json, its folder, a hub id or a preset's name.")]
Tp = Annotated[int, _option("--tp", "N", "How many GPUs share the model.", min=1)]
Ep = Annotated[int, _option("--ep", "N", "Experts are dealt out ep ways, and each is split tp/ep ways.", min=1)]
Dp = Annotated[int, _option("--dp", "N", "Attention is split tp/dp ways.", min=1)]
BatchSizes = Annotated[
    str | None, _option("--batch-sizes", "LIST", "Token counts, as in 1,16,256. A model's default is 1,2,4,...,8192.")
]
Quant = Annotated[
    str | None,
    _option("--quant", "FORMAT", "Replaces the model's format: fp8, fp8-block, int8, awq, gptq, qserve or none."),
]
Workload = Annotated[Path | None, _option("--workload", "FILE", "Recorded traffic, or a CSV, JSON or YAML list.")]


def selected(op: str | None, words: list[str] | None, **selectors: Any) -> "list[Job]":
    """The jobs that a command line names. `selectors` are the keywords of `select`."""
    from tilefit.tuner.workloads import parse_words, select

    return select(op, parse_words(words or []), **selectors)
