"""`tilefit report`."""

import enum
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tilefit.cli.output import AsJson, Database, Imports, print_json
from tilefit.cli.selection import BatchSizes, Dp, Ep, Model, Quant, Tp, Workload, selected

if TYPE_CHECKING:
    from tilefit.dashboards.gaps import Need
    from tilefit.dashboards.results import Results

_KINDS = {".html": "html", ".htm": "html", ".md": "markdown", ".markdown": "markdown", ".csv": "csv"}


class Table(enum.StrEnum):
    winners = "winners"
    trials = "trials"
    benchmarks = "benchmarks"
    coverage = "coverage"


def report(
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="A .html file gets the dashboard; a .md or .csv file gets tables.")
    ] = Path("report.html"),
    device: Annotated[str | None, typer.Option(metavar="NAME", help="Only this device, as in h100.")] = None,
    op: Annotated[str | None, typer.Option("--op", metavar="OP", help="Only this operator or kernel.")] = None,
    table: Annotated[
        Table | None,
        typer.Option(case_sensitive=False, help="By default CSV has the winners, and Markdown all but the trials."),
    ] = None,
    no_shipped: Annotated[bool, typer.Option("--no-shipped", help="Leave out the shipped results.")] = False,
    model: Model = None,
    tp: Tp = 1,
    ep: Ep = 1,
    dp: Dp = 1,
    batch_sizes: BatchSizes = None,
    quant: Quant = None,
    workload: Workload = None,
    imports: Imports = None,
    db: Database = None,
    as_json: AsJson = False,
) -> None:
    """Write the results as a dashboard, Markdown or CSV. With --model or --workload, coverage is of its problems."""
    target = out.expanduser()
    kind = _KINDS.get(target.suffix.lower())
    if kind is None:
        raise ValueError(f"--out must end in .html, .md or .csv, got {target}")
    if kind == "html" and table:
        raise ValueError("--table goes with a .csv or .md file; the dashboard shows every table")

    from tilefit.cli.today import loaded_kernels
    from tilefit.dashboards.results import Results
    from tilefit.db.location import uses_shipped
    from tilefit.kernels.core.device import default_torch_device, identify

    here = identify(default_torch_device())
    options = {
        "model": model,
        "tp": tp,
        "ep": ep,
        "dp": dp,
        "batch_sizes": batch_sizes,
        "quant": quant,
        "workload": workload,
    }
    selectors = {name: value for name, value in options.items() if value not in (None, 1)}
    results = Results(
        db,
        shipped=uses_shipped() and not no_shipped,
        device=device,
        op=op,
        kernels=loaded_kernels(imports),
        here=None if here.interprets else here.id,
    )
    text = _rendered(kind, table, results, _needs(results, selectors), selectors)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(text, encoding="utf-8", errors="replace", newline="")

    counts = {"winners": len(results.winners), "benchmarks": len(results.benchmarks)}
    if as_json:
        print_json({"file": target, "devices": list(map(results.device_name, results.devices)), **counts})
    elif any(counts.values()):
        print(f"Wrote {target}, from {counts['winners']:,} winners and {counts['benchmarks']:,} benchmarks.")
    else:
        print(f"Wrote {target}. There are no results yet: run `tilefit tune` or `tilefit bench`.")


def _needs(results: "Results", selectors: dict[str, Any]) -> "list[Need]":
    from tilefit.dashboards.gaps import needs
    from tilefit.kernels.core.registry import KERNELS

    if selectors and not selectors.keys() & {"model", "workload"}:
        raise ValueError("--tp, --ep, --dp, --quant and --batch-sizes need a --model or a --workload")
    if selectors:
        wanted = [(job.kernel, job.problem, job.op) for job in selected(None, None, **selectors)]
    else:
        wanted = [(kernel, problem, None) for kernel in KERNELS.values() for problem in kernel.usual]
    subjects = [results.subjects.of(kernel.name, kernel.stored(problem), op) for kernel, problem, op in wanted]
    return needs(results, subjects, alone=bool(selectors))


def _rendered(
    kind: str, table: Table | None, results: "Results", needs: "list[Need]", selectors: dict[str, Any]
) -> str:
    from tilefit.dashboards import frames, page, text

    if kind == "html":
        flags = (word for name, value in selectors.items() for word in (f"--{name.replace('_', '-')}", str(value)))
        return page.as_html(results, needs, shlex.join(flags))
    makers = {
        Table.winners: lambda: frames.winners(results),
        Table.trials: lambda: frames.trials(results),
        Table.benchmarks: lambda: frames.benchmarks(results),
        Table.coverage: lambda: frames.coverage(results, needs),
    }
    if kind == "csv":
        return text.as_csv(makers[table or Table.winners]())
    names = [table] if table else [Table.benchmarks, Table.winners, Table.coverage]
    return text.as_markdown({name.value: makers[name]() for name in names})


COMMANDS = [report]
