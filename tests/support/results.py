"""Made-up results, for tests of what stores and reads them."""

from datetime import UTC, datetime, timedelta

from tilefit.db.records import Benchmark, Cost, DeviceId, Finalist, KernelFacts, Race, Run, SearchLog, Trial
from tilefit.db.store import Store

H100 = DeviceId("h100", 90, 132)
START = datetime(2026, 1, 1, tzinfo=UTC)
FACTS = KernelFacts(
    name="product",
    batch="m",
    sizes=("n", "k"),
    defaults={"bias": False},
    fingerprints={"portable": "today", "gluon": "today"},
    triton="3.6.0",
)
RUN = Run(id="run", kind="tune", device=H100, versions={"triton": "3.6.0"}, ceilings={"memory": 3e12}, created=START)
TRIALS = (
    Trial(0, {"variant": "portable", "BLOCK": 16}, "ok", 1 / 3),
    Trial(1, {"variant": "portable", "BLOCK": 32}, "compile_error", None, "out of\n\t'shared' mémoire"),
)


def problem(m=16, **fields):
    return {"m": m, "n": 4096, "k": 4096, "dtype": "fp8", "bias": False, **fields}


def race(m=16, *, day=0, variants=("portable",), fingerprint="today", fields=None, **changes):
    finalists = tuple(Finalist({"variant": name, "BLOCK": 16}, 1 / 3, 0.01, fingerprint) for name in variants)
    values = {
        "run_id": RUN.id,
        "kernel": FACTS.name,
        "problem": problem(m, **(fields or {})),
        "device": H100,
        "triton": "3.6.0",
        "finalists": finalists,
        "heuristic_us": 0.7,
        "cost": Cost(2**33, 2**45, "fp8"),
        "created": START + timedelta(days=day),
    }
    return Race(**values | changes)


def benchmark(**changes):
    values = {"run_id": RUN.id, "op": "product", "kernel": "product", "problem": problem(), "role": "peer"}
    return Benchmark(**values | {"name": "torch", "config": None, "us": 2.5, "spread": 0.1, "cost": Cost(8)} | changes)


def with_trials(won, trials=TRIALS):
    """A race and the search that it ended."""
    return [won, SearchLog(id=won.id, run_id=won.run_id, kernel=won.kernel, problem=won.problem, trials=tuple(trials))]


def filled(where, *races):
    """A store with these races, each with its trials."""
    store = Store(where)
    store.add([RUN, *(record for each in races for record in with_trials(each))])
    return store


def contents(where):
    store = Store(where, read_only=True)
    searches = sorted(store.searches(), key=lambda search: search.id)
    return store.devices(), store.runs(), store.races(), searches, store.benchmarks()
