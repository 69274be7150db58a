"""A made-up database with something for every view of a report."""

import dataclasses
from datetime import timedelta

from results import FACTS, H100, RUN, START, benchmark, problem, race, with_trials

from tilefit.dashboards.results import Results
from tilefit.dashboards.subjects import KernelInfo
from tilefit.db.records import WHOLE_MODEL, Cost, DeviceId, Finalist, SearchLog, Trial
from tilefit.db.store import Store

H200 = DeviceId("h200", 90, 132)
INTERPRETER = DeviceId("cpu-interpreter", 0, 4)
KERNELS = {"product": KernelInfo(FACTS, {"fp8_mm": {"dtype": "fp8"}, "int8_mm": {"dtype": "int8"}})}
CEILINGS = {"memory": 2e12, "fp8": 1e15, "launch": 0.5}
MARKUP = '</script><img src=x onerror=alert(1)> <a href="x">a</a> | [b](c) *d* &amp; %{x}'


def config(block):
    return {"variant": "portable", "BLOCK": block}


def cost(m):
    """Its limit is 8 µs up to m=80, and m/10 µs from there."""
    return Cost(16_000_000, m * 10**8, "fp8")


def run(name, kind="tune", device=H100, day=0):
    ceilings = CEILINGS if device.arch else {}
    created = START + timedelta(days=day)
    return dataclasses.replace(RUN, id=name, kind=kind, device=device, ceilings=ceilings, created=created)


def raced(during, m, us, *, heuristic_us=None, fingerprint="today", **changes):
    finalists = Finalist(config(32), us, 0.05, fingerprint), Finalist(config(64), us * 1.1, 0.05, fingerprint)
    origin = {"run_id": during.id, "device": during.device, "created": during.created}
    return race(m, heuristic_us=heuristic_us, cost=cost(m), **{"finalists": finalists} | origin | changes)


def benched(during, m, us, *rivals, **changes):
    """Each rival is a role, a name and a time."""
    shared = {"run_id": during.id, "op": "fp8_mm", "problem": problem(m), "cost": cost(m), "spread": 0.05} | changes
    others = [benchmark(role=role, name=name, us=time, **shared) for role, name, time in rivals]
    return [benchmark(role="tuned", name="user", config=config(32), us=us, **shared), *others]


def model_benched(during, model, phase, tokens, us, **arms):
    """One step of `bench --engine vllm --model`. Each keyword is an arm of vLLM's, with its time."""
    step = {"model": model, "layers": 8, "phase": phase, "m": tokens}
    shared = {"run_id": during.id, "op": WHOLE_MODEL, "kernel": WHOLE_MODEL, "problem": step, "cost": Cost(0)}
    others = [benchmark(name=arm, us=time, **shared) for arm, time in arms.items()]
    return [benchmark(role="tuned", name="tilefit", us=us, **shared), *others]


def fill(where):
    tune, bench = run("tune-h100"), run("bench-h100", "bench", day=1)
    other, slow = run("tune-h200", device=H200), run("tune-cpu", device=INTERPRETER)
    tried = [
        Trial(0, config(16), "ok", 20.0),
        Trial(1, config(128), "compile_error", None, MARKUP),
        Trial(2, config(32), "ok", 10.0),
        Trial(3, config(64), "ok", 11.0),
        Trial(4, config(8), "wrong", None, "=1+1"),
    ]
    crashed = (Trial(0, config(16), "crash", None, "illegal access"),)
    records = [
        *with_trials(raced(tune, 16, 10.0, heuristic_us=20.0), tried),
        raced(tune, 1024, 200.0, heuristic_us=200.0, fingerprint="yesterday"),
        raced(tune, 16, 12.0, heuristic_us=15.0, fields={"dtype": "int8", "bias": True}),
        SearchLog(run_id=tune.id, kernel="product", problem=problem(7), trials=crashed),
        *benched(bench, 16, 10.0, ("heuristic", "heuristic", 20.0), ("peer", "torch", 30.0)),
        *benched(bench, 1024, 200.0, ("peer", "torch", 400.0), ("recorded", MARKUP, 100.0)),
        raced(other, 16, 8.0, heuristic_us=8.0),
        raced(slow, 16, 54321.0, heuristic_us=60000.0),
    ]
    Store(where).add([tune, bench, other, slow, *records])
    return where


def read(where, **filters):
    return Results(where, shipped=False, kernels=KERNELS, **filters)
