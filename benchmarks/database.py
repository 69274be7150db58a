"""How the first lookup and the readers scale, up to 100,000 winners and a million trials.

    python benchmarks/database.py [--db URL-of-an-empty-database] [--winners 25000,50000,100000]

The rows are made up. Each figure comes from a new process. A lookup includes its imports, and is the median of five.
"""

import argparse
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tilefit.db.records import Cost, DeviceId, Fields, Finalist, KernelFacts, Race, Run, SearchLog, Trial

DEVICE = DeviceId("h100-80gb-hbm3", 90, 132)
# The worst case: a lookup indexes one kernel on one device, and here every race is of that one.
KERNEL = KernelFacts(
    name="product", batch="m", sizes=("n", "k"), defaults={}, fingerprints={"portable": "0" * 16}, triton="3.6.0"
)
TRIALS_PER_WINNER = 10
BATCH_SIZES = 10


def problem(number: int) -> Fields:
    shape, batch = divmod(number, BATCH_SIZES)
    return {"m": 2**batch, "n": 128 * (1 + shape // 100), "k": 128 * (1 + shape % 100), "dtype": "float8_e4m3fn"}


def results(run: Run, number: int) -> Iterator[Race | SearchLog]:
    draw = random.Random(number)
    knobs = {"variant": "portable", "BLOCK_K": 128, "num_warps": 4, "programs_per_sm": 0, "split_k": 1}
    configs = [knobs | {"BLOCK_M": 16 << i % 4, "BLOCK_N": 32 << i // 4, "num_stages": 4} for i in range(10)]
    shared: dict[str, Any] = {"run_id": run.id, "kernel": KERNEL.name, "problem": problem(number)}
    finalists = tuple(Finalist(config, 10 + draw.random(), draw.random(), "0" * 16) for config in configs[:4])
    race = Race(**shared, device=DEVICE, triton="3.6.0", finalists=finalists, heuristic_us=12.5, cost=Cost(10**8))
    yield race
    trials = tuple(Trial(i, configs[i], "ok", 10 + draw.random()) for i in range(TRIALS_PER_WINNER))
    yield SearchLog(id=race.id, trials=trials, **shared)


def peak_mib() -> float:
    """Unlike `getrusage`, this does not start from the parent's peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024


def gauges() -> tuple[float, float, float]:
    return time.perf_counter(), time.process_time(), peak_mib()


def probe(what: str, db: str) -> None:
    """Prints the elapsed seconds, CPU seconds and MiB that one operation takes."""
    before = gauges()
    if what == "lookup":
        from tilefit.db.lookup import Catalog

        # A launch takes four races, which brings in other shapes as well.
        found = list(itertools.islice(Catalog(db, shipped=False).matches(KERNEL, problem(4), DEVICE), 4))
        assert [match.source for match in found] == ["user", "nearest", "nearest", "nearest"]
    else:
        from tilefit.db.store import Store

        store = Store(db, read_only=True)
        before = gauges()
        assert store.searches()
    print(json.dumps([now - then for now, then in zip(gauges(), before, strict=True)]))


def measure(what: str, db: str) -> str:
    command = [sys.executable, __file__, "--probe", what, "--db", db]
    samples = [json.loads(subprocess.check_output(command)) for _ in range(5 if what == "lookup" else 1)]
    seconds, cpu, memory = map(statistics.median, zip(*samples, strict=True))
    return f"{seconds:.2f} s ({cpu:.2f} s CPU), {memory:.0f} MiB"


def main(db: str, sizes: list[int]) -> None:
    from tilefit.db.store import Store

    store, run = Store(db), Run(kind="tune", device=DEVICE, versions={})
    if store.runs():
        raise SystemExit(f"{store.location} holds results, and this would add made-up ones; name an empty database")
    store.add([run])
    print("| Winners | Trials | First lookup | Reading every trial |\n| ---: | ---: | ---: | ---: |")
    for have, size in itertools.pairwise([0, *sizes]):
        for start in range(have, size, 1000):
            store.add(each for number in range(start, min(start + 1000, size)) for each in results(run, number))
        print(f"| {size:,} | {size * TRIALS_PER_WINNER:,} | {measure('lookup', db)} | {measure('trials', db)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--db", help="by default a temporary SQLite file")
    parser.add_argument("--winners", default="25000,50000,100000")
    parser.add_argument("--probe", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.probe:
        probe(options.probe, options.db)
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(options.db or f"{folder}/scale.sqlite", sorted(map(int, options.winners.split(","))))
