"""`tilefit tune`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated

import typer

from tilefit.db.records import words
from tilefit.db.settings import seconds
from tilefit.tuner.results import Tuned, in_order_of
from tilefit.tuner.run.request import Request, Selectors
from tilefit.tuner.settings import Settings

from ..options import AsJson, Database, Imports, Sampler, Seed, Timeout, Trials
from ..output import microseconds, note, print_json, print_table, speed_up
from ..progress import exit_on_trouble, follow, note_time
from ..selection import BatchSizes, Dp, Engine, Ep, Model, Op, Quant, Stale, Suite, Tp, Words, Workload

Budget = Annotated[
    str | None, typer.Option(metavar="TIME", help="Stop after 90s, 5m, 1h... The most valuable problems go first.")
]
Force = Annotated[bool, typer.Option("--force", help="Tune again what your database already holds.")]
Ray = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT|local", help="Use every GPU of this Ray cluster or, with `local`, of this machine."
    ),
]


def tune(
    op: Op = None,
    fields: Words = None,
    model: Model = None,
    tp: Tp = 1,
    ep: Ep = 1,
    dp: Dp = 1,
    batch_sizes: BatchSizes = None,
    quant: Quant = None,
    workload: Workload = None,
    engine: Engine = None,
    suite: Suite = False,
    stale: Stale = False,
    trials: Trials = Settings.trials,
    sampler: Sampler = Settings.sampler,
    seed: Seed = Settings.seed,
    budget: Budget = None,
    timeout: Timeout = None,
    force: Force = False,
    ray: Ray = None,
    imports: Imports = None,
    db: Database = None,
    as_json: AsJson = False,
) -> None:
    """Find each problem's fastest config on this GPU, and store it for launches."""
    limit = seconds("--budget", budget)
    settings = Settings(trials=trials, sampler=sampler, seed=seed, force=force, recheck=stale, budget=limit)
    request = Request(
        op=op,
        words=fields or (),
        selectors=Selectors(model, tp, ep, dp, batch_sizes, quant, workload, engine),
        suite=suite,
        stale=stale,
        imports=imports or (),
        db=db,
        timeout=seconds("--timeout", timeout),
    )
    if ray is None:
        with request.open() as (session, store, jobs):
            from tilefit.tuner.run.session import distinct_races

            devices, jobs = [session.device], distinct_races(jobs)
            tuned = session.tune(jobs, store, request.remaining(settings))
            results = follow(devices, "Tuning", tuned, len(jobs), _line)
    else:
        with request.open_on_ray(ray, note) as (actors, store, wanted):
            devices, jobs = actors.devices, [job for each in wanted.values() for job in each]
            results = follow(devices, "Tuning", actors.tune(wanted, request.remaining(settings)), len(jobs), _line)
    ordered = results if budget else in_order_of(jobs, results)
    reached = [result for result in ordered if result.status != "unfinished"]
    if as_json:
        print_json([asdict(result) | {"saved_us": result.saved_us} for result in reached])
    elif reached:
        for device in dict.fromkeys(result.device for result in reached):
            if len(devices) > 1:
                print(f"\n{device}")
            _print_table([result for result in reached if result.device == device])
    if not results:
        note(
            f"Nothing is stale on {', '.join(each.name for each in devices)}." if stale else "There is nothing to tune."
        )
        return
    _summarize(results, force)
    if not store.advice and any(result.trials and result.config for result in results):
        note(f"Winners are stored in {store.location}.")
    if ray is None:
        note_time(session.seconds, session.binaries, request.made)
    exit_on_trouble(results, store.advice)


def _line(result: Tuned) -> str | None:
    if result.status == "unfinished":
        return None
    return f"{result.status}, {microseconds(result.us)} µs" if result.us else result.status


def _print_table(results: Sequence[Tuned]) -> None:
    numeric = "µs", "heuristic", "gain", "trials"
    rows = (
        (
            *(f"{result.op} {result.label}", result.status),
            *(microseconds(result.us), microseconds(result.heuristic_us), speed_up(result.heuristic_us, result.us)),
            *(result.trials, result.config and words(result.config)),
        )
        for result in results
    )
    print_table(("problem", "status", *numeric, "config"), rows, numeric=numeric)


def _summarize(results: Sequence[Tuned], force: bool) -> None:
    statuses = Counter(result.status for result in results)
    note(", ".join(f"{count} {status}" for status, count in statuses.items()).capitalize() + ".")
    if statuses["skipped"]:
        note("Skipped problems were tuned before; --force tunes them again.")
    if statuses["unfinished"]:
        note("The budget ran out." if force else "The budget ran out; the same command goes on from here.")
    if failures := sum((Counter(result.failures) for result in results), Counter()):
        note(f"Failed trials: {', '.join(f'{count} {cause}' for cause, count in failures.items())}.")
    if before := sum(result.previous_us * result.count for result in results if result.previous_us):
        saved = sum(result.saved_us for result in results)
        note(
            f"Estimated saving: {saved / 1e3:,.3f} ms of {before / 1e3:,.3f} ms ({saved / before:.1%}), "
            "as count × time against the configs that launches got before."
        )
