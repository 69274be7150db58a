"""`tilefit shapes`."""

from tilefit.db import records
from tilefit.tuner.run.request import Request, Selectors

from ..options import AsJson, Imports
from ..output import note, print_json, print_table
from ..selection import BatchSizes, Dp, Engine, Ep, Model, Op, Quant, Tp, Words, Workload


def shapes(
    op: Op = None,
    words: Words = None,
    model: Model = None,
    tp: Tp = 1,
    ep: Ep = 1,
    dp: Dp = 1,
    batch_sizes: BatchSizes = None,
    quant: Quant = None,
    workload: Workload = None,
    engine: Engine = None,
    imports: Imports = None,
    as_json: AsJson = False,
) -> None:
    """List the problems that a model or a workload runs, and how often. The JSON is itself a workload."""
    selectors = Selectors(model, tp, ep, dp, batch_sizes, quant, workload, engine)
    jobs = Request(op=op, words=words or (), selectors=selectors, imports=imports or ()).jobs()
    totals = ["count", "missed"] if any(job.missed for job in jobs) else ["count"]
    if as_json:
        print_json(
            [
                {"op": job.op, "problem": job.problem._asdict(), **{key: getattr(job, key) for key in totals}}
                for job in jobs
            ]
        )
        return

    # Problems that differ only in their batch size share a row, written as the words that select them.
    rows: dict[tuple[object, ...], list[dict[str, object]]] = {}
    for job in jobs:
        rows.setdefault((job.op, job.shape, *(getattr(job, key) for key in totals)), []).append(job.problem._asdict())
    print_table(
        ["op", "problem", *totals],
        [(name, _listed(problems), *counts) for (name, _, *counts), problems in rows.items()],
        numeric=totals,
    )
    note(f"{len(jobs)} problem{'s' * (len(jobs) != 1)}")


def _listed(problems: list[dict[str, object]]) -> str:
    values = {key: list(dict.fromkeys(problem[key] for problem in problems)) for key in problems[0]}
    return records.words({key: each[0] if len(each) == 1 else ",".join(map(str, each)) for key, each in values.items()})


COMMANDS = [shapes]
