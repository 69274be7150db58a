"""Tunes the toy kernel with the real compile pool and a made-up H100, and prints what happened as JSON."""

import json
import math
import os
import sys
import time

import toys

from tilefit.db.fallback import FallbackStore
from tilefit.db.store import Store
from tilefit.kernels.core.device import Device
from tilefit.tuner.measure.measurer import Host, RaceTimes
from tilefit.tuner.measure.timers import Timing
from tilefit.tuner.run import machine
from tilefit.tuner.run.session import Session
from tilefit.tuner.settings import Settings
from tilefit.tuner.workers import pool
from tilefit.tuner.workers.compiler import Compiler
from tilefit.tuner.workers.handler import Handler

BEST_BLOCK = 256


def us_of(config):
    return 10 + abs(math.log2(config["BLOCK"] / BEST_BLOCK))


class Measurer(Handler):
    def __init__(self, connection):
        super().__init__(connection)
        self.held = set()

    def describe(self):
        return Host(Device("h100", 90, 132), 80 << 30, {}, frozenset())

    def warm_up(self):
        pass

    def prepare(self, ref):
        self.held.add(ref.values[0])
        with open(os.environ["HELD"], "a") as log:
            print(json.dumps(sorted(self.held)), file=log)

    def release(self, ref):
        self.held.remove(ref.values[0])
        return {}

    def trial(self, ref, candidate, best_us, seconds):
        return us_of(candidate.config)

    def race(self, ref, candidates, *others):
        return RaceTimes([Timing(us_of(each.config), 0) for each in candidates], {}, {})


class ShortLivedCompiler(Compiler):
    lifetime = 3


def plan_in_the_pool(plan, problem, args, config):
    if os.getpid() != int(os.environ["TUNER"]):
        if config["FAULT"] == "kills_compiler":
            os.abort()
        if config["FAULT"] == "stalls_compiler":
            time.sleep(3600)
    toys.plan(plan, problem, args, config)


def main(database):
    os.environ["TUNER"] = str(os.getpid())
    pool._MEASURER = "pretend_gpu:Measurer"
    pool._COMPILER = "pretend_gpu:ShortLivedCompiler"
    store = FallbackStore(database)
    with Session(pool=pool.Pool.for_tuning(interpret_without_gpu=False)) as session:
        healthy = toys.kernel(toys.variant(blocks=(64, 128, 256, 512)))
        results = list(session.tune([toys.job(healthy, m) for m in (1, 16, 64, 128, 1024)], store))
        binaries = session.binaries

        # The healthy config's binary exists by now, so a short limit cannot catch it on a busy machine.
        session._machine.builds._seconds = machine._LAUNCH_SECONDS
        faults = "none", "uncompilable", "kills_compiler", "stalls_compiler"
        faulty = toys.kernel(toys.variant(faults=faults, plan=plan_in_the_pool), name="faulty")
        results += session.tune([toys.job(faulty, m) for m in (1, 2)], store, Settings(sampler="exhaustive"))
    searches = sorted(Store(database).searches(), key=lambda search: search.problem["m"])
    print(
        json.dumps(
            {
                "winners": [[each.op, each.config] for each in results],
                "binaries": binaries,
                "trials": {f"{each.kernel} {each.problem['m']}": each.trials for each in searches},
            }
        )
    )


if __name__ == "__main__":
    main(sys.argv[1])
