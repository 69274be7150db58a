"""`tilefit report`."""

import enum
import gc
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from tilefit.tuner.run.request import Selectors

from ..options import AsJson, Database, Imports
from ..output import print_json
from ..selection import BatchSizes, Dp, Engine, Ep, Model, Quant, Tp, Workload

_KINDS = {".html": "html", ".htm": "html", ".md": "markdown", ".markdown": "markdown", ".csv": "csv"}


class Table(enum.StrEnum):
    winners = "winners"
    trials = "trials"
    benchmarks = "benchmarks"
    coverage = "coverage"


def report(
    context: typer.Context,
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
    engine: Engine = None,
    imports: Imports = None,
    db: Database = None,
    as_json: AsJson = False,
) -> None:
    """Write the results as a dashboard, Markdown or CSV. With --model or --workload, only its problems are kept."""
    target = out.expanduser()
    kind = _KINDS.get(target.suffix.lower())
    if kind is None:
        raise ValueError(f"--out must end in .html, .md or .csv, got {target}")
    if kind == "html" and table:
        raise ValueError("--table goes with a .csv or .md file; the dashboard shows every table")

    selectors = Selectors(model, tp, ep, dp, batch_sizes, quant, workload, engine).given()
    if selectors.keys() - {"engine"} and model is None and workload is None:
        raise ValueError("--tp, --ep, --dp, --quant and --batch-sizes need a --model or a --workload")

    # What is read stays in use until the end, so collecting would only go through it again and again.
    gc.disable()
    context.call_on_close(gc.enable)

    from tilefit.dashboards.report import Report
    from tilefit.dashboards.results import Results
    from tilefit.db.files import replacing
    from tilefit.db.location import uses_shipped
    from tilefit.db.lookup import Catalog
    from tilefit.tuner.autotune.stored import imported_fingerprints

    from .. import report_inputs as inputs
    from ..report_models import bench_command, model_steps, shipped_calls

    shipped = uses_shipped() and not no_shipped
    results = Results(
        db,
        shipped=shipped,
        device=device,
        op=op,
        kernels=inputs.loaded_kernels(imports),
        fingerprints=imported_fingerprints() if imports else None,
        here=inputs.local_gpu(),
        selection=inputs.selection_of(selectors) if selectors else None,
        calls=shipped_calls() if kind == "html" else None,
    )
    made = Report(
        results, inputs.wanted_problems(results), inputs.repeated_flags(imports, results.location if db else None)
    )
    if kind == "html":
        launches = inputs.launch_inputs(results, Catalog(db, shipped=shipped, strict=True))
        models = model_steps(results, selectors, shipped)
        text = made.html(replace(launches, models=models, bench_command=bench_command(selectors)))
    else:
        text = made.csv(table) if kind == "csv" else made.markdown(table)
    with replacing(target) as partial:
        partial.write_text(text, encoding="utf-8", errors="replace", newline="")

    counts = {"winners": len(results.winners), "benchmarks": len(results.benchmarks)}
    if as_json:
        print_json({"file": target, "devices": list(map(results.device_name, results.devices)), **counts})
    elif any(counts.values()):
        print(f"Wrote {target}, from {counts['winners']:,} winners and {counts['benchmarks']:,} benchmarks.")
    else:
        narrowed = " for these problems" if selectors else ""
        print(f"Wrote {target}. There are no results{narrowed} yet: run `tilefit tune` or `tilefit bench`.")
