"""The arguments that choose problems, which several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer


def _option(name: str, metavar: str | None, text: str, **settings: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel="Which problems", **settings)


Op = Annotated[
    str | None,
    typer.Argument(metavar="OP", help="An operator. With --model or --workload, only its problems are kept."),
]
Words = Annotated[
    list[str] | None,
    typer.Argument(metavar="KEY=VALUE", help="Its problem, as in m=1,16 n=4096 k=7168. With none, its usual problems."),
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
    _option(
        "--quant",
        "FORMAT",
        "Instead of the model's: fp8[-block|-tensor], int8, awq, gptq, mxfp4, nvfp4, qserve[-channel] or none.",
    ),
]
Workload = Annotated[Path | None, _option("--workload", "FILE", "Recorded traffic, or a CSV, JSON or YAML list.")]
Engine = Annotated[
    str | None, _option("--engine", "NAME", "vllm or sglang: only what that engine's plugin launches for the model.")
]
Suite = Annotated[bool, _option("--suite", None, "The benchmark suite: real shapes of each family.")]
Stale = Annotated[
    bool, _option("--stale", None, "Race stale problems' finalists again, and search only where they lost ground.")
]
