"""`tilefit bench`."""

from dataclasses import asdict
from typing import Annotated

import typer

from tilefit.db.settings import seconds
from tilefit.tuner.engines.peers import ENGINES, locate_engine
from tilefit.tuner.results import Benched, in_order_of
from tilefit.tuner.run.request import Request, Selectors

from ..bench_tables import note_refusals, print_scores, print_tables, print_totals
from ..options import AsJson, Database, Imports, Timeout
from ..output import microseconds, note, print_json
from ..progress import exit_on_trouble, follow, note_time
from ..selection import BatchSizes, Dp, Ep, Model, Op, Quant, Suite, Tp, Words, Workload

Engine = Annotated[
    str | None,
    typer.Option(
        "--engine",
        metavar="NAME",
        help="With --model, vllm runs the model with and without the plugin, and sglang times the kernels that its "
        "plugin launches. With an operator, --suite or --workload, vllm's own kernels join each race.",
    ),
]
_PANEL = "With --engine vllm --model"
Layers = Annotated[
    int | None,
    typer.Option("--layers", metavar="N", min=1, help="Run only the model's first layers.", rich_help_panel=_PANEL),
]
Backends = Annotated[
    list[str] | None,
    typer.Option(
        "--backend",
        metavar="KIND=NAME",
        help="Also run one of vLLM's other backends, as in linear=humming or moe=triton. It may be repeated.",
        rich_help_panel=_PANEL,
    ),
]


def bench(
    op: Op = None,
    fields: Words = None,
    model: Model = None,
    tp: Tp = 1,
    ep: Ep = 1,
    dp: Dp = 1,
    batch_sizes: BatchSizes = None,
    quant: Quant = None,
    workload: Workload = None,
    suite: Suite = False,
    engine: Engine = None,
    layers: Layers = None,
    backends: Backends = None,
    timeout: Timeout = None,
    imports: Imports = None,
    db: Database = None,
    as_json: AsJson = False,
) -> None:
    """Time a model in vLLM with and without the plugin, or time kernels against their peers and the hardware."""
    engine = engine and engine.strip().lower()
    selectors = Selectors(model, tp, ep, dp, batch_sizes, quant, workload, None if model is None else engine)
    if selectors.engine == "vllm" and op is None and not suite:
        from ..model_bench import bench_model

        return bench_model(selectors, layers, backends or (), seconds("--timeout", timeout), db, as_json)
    if layers or backends:
        raise ValueError("--layers and --backend need --engine vllm and a --model, without an operator or --suite")
    # With a model, an engine that has no live peers still narrows the problems.
    rival = engine if model is None or engine in ENGINES else None
    if rival is not None:
        locate_engine(rival)
    request = Request(
        op=op,
        words=fields or (),
        selectors=selectors,
        suite=suite,
        imports=imports or (),
        db=db,
        timeout=seconds("--timeout", timeout),
    )
    with request.open() as (session, store, jobs):
        from tilefit.tuner.workloads.suite import RECORDED_ON, entries, recorded_times, scores

        if rival is not None:
            session.check_engine(rival)
        listed = [entry for entry in entries() if entry.job in jobs] if suite else []
        timed = session.bench(jobs, store, recorded_times(listed, session.device), engine=rival)
        results = in_order_of(jobs, follow([session.device], "Benchmarking", timed, len(jobs), _line))
    if as_json:
        print_json([asdict(result) for result in results])
    else:
        print_tables(results)
        if model is not None or workload is not None:
            print_totals(jobs, results)
        if suite and (found := scores(listed, results)):
            print_scores(found)
    if suite and session.device.name != RECORDED_ON:
        note(f"The suite's recorded times are from {RECORDED_ON}, so they are not compared with this card.")
    elif as_json and any(result.recorded for result in results):
        note('The "recorded" times were taken earlier and back to back, and the others between other kernels.')
    note_refusals(results, in_full=rival is not None)
    if not store.advice and any(result.us for result in results):
        note(f"Run {results[0].run_id} is stored in {store.location}.")
    note_time(session.seconds, session.binaries, request.made)
    exit_on_trouble(results, store.advice)


def _line(result: Benched) -> str:
    return f"{microseconds(result.us)} µs" if result.us else "failed"
