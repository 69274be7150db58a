"""`engine-configs` on a made-up H100. The pool really compiles, and the engine's launches must find those binaries."""

import math
import sys
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from tilefit.kernels.core.device import Device
from tilefit.tuner.engines import moe_configs
from tilefit.tuner.engines.moe_configs.measurer import EngineMeasurer
from tilefit.tuner.measure.measurer import Host, RaceTimes
from tilefit.tuner.measure.timers import Timing
from tilefit.tuner.workers import pool


class Measurer(EngineMeasurer):
    def describe(self):
        driver = mock.Mock(get_current_device=lambda: 0, get_current_target=lambda: GPUTarget("cuda", 90, 32))
        triton.runtime.driver.set_active(driver)
        CompiledKernel._init_handles = lambda self: None
        CompiledKernel.run = self._count_launch
        triton.knobs.compilation.listener = self._require_cached
        return Host(Device("h100", 90, 132), 80 << 30, {}, frozenset())

    def trial(self, ref, candidate, best_us, seconds):
        self._launches = 0
        candidate.load(self._inputs_of(ref)).calls[0]()
        assert self._launches == 2
        return self.us_of(ref, candidate.config)

    def race(self, ref, candidates, *others):
        return RaceTimes([Timing(self.us_of(ref, each.config), 0) for each in candidates], {}, {})

    def us_of(self, ref, config):
        return 10 + math.log2(config.get("BLOCK_SIZE_N", 1024)) - config.get("down.USE_TMA", 0)

    def _count_launch(self, *arguments):
        self._launches += 1

    def _require_cached(self, *, cache_hit, **others):
        assert cache_hit, "the measuring worker had to compile"


def main(location, *arguments, measurer="pretend_engine_gpu:Measurer"):
    """`location` is the `MoeEngine` that stands for every engine."""
    moe_configs.ENGINES.update(dict.fromkeys(moe_configs.ENGINES, location))
    from tilefit.cli import main
    from tilefit.cli.commands import engine_configs

    for_tuning = pool.Pool.for_tuning
    pool.Pool.for_tuning = lambda **_: for_tuning(measurer=measurer, interpret_without_gpu=False)
    engine_configs.require_installed = lambda name: None
    main(["engine-configs", *arguments])


if __name__ == "__main__":
    main(*sys.argv[1:])
