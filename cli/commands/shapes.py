"""`tilefit shapes`."""

import textwrap
from typing import TYPE_CHECKING

from tilefit.db import records
from tilefit.tuner.results import needed_fields
from tilefit.tuner.run.request import Request, Selectors

from ..options import AsJson, Imports
from ..output import LONGEST_WORD, note, print_json, print_table
from ..selection import BatchSizes, Dp, Engine, Ep, Model, Op, Quant, Tp, Words, Workload

if TYPE_CHECKING:
    from tilefit.tuner.workloads import Job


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
                | ({} if job.count else {"alternative": True})
                for job in jobs
            ]
        )
        return

    # Problems that differ only in their batch size share a row, written as the words that select them.
    rows: dict[tuple[object, ...], list[Job]] = {}
    for job in jobs:
        rows.setdefault((job.op, job.shape, *(getattr(job, key) for key in totals)), []).append(job)
    print_table(
        ["op", "problem", *totals],
        [(name, words, *counts) for (name, _, *counts), alike in rows.items() for words in _listed(alike)],
        numeric=totals,
    )
    note(f"{len(jobs)} problem{'s' * (len(jobs) != 1)}")
    if not all(job.count for job in jobs):
        note("A count of 0 marks another path, which is tuned too: the other phase, or experts run product by product.")


def _listed(jobs: "list[Job]") -> list[str]:
    """Several, if the batch sizes are too many for a line."""
    fields, batch = needed_fields(jobs[0]), jobs[0].kernel.batch
    if batch is None:
        return [records.words(fields)]
    lines = textwrap.wrap(" ".join(str(job.batch) for job in jobs), LONGEST_WORD - len(f"{batch}="))
    return [records.words(fields | {batch: line.replace(" ", ",")}) for line in lines]
