"""Compiles a captured call in the pool for a made-up H100, and prints whether launches then find the binaries."""

from types import SimpleNamespace

import torch
import triton
from autotuned import config, tuned_add
from triton.backends.compiler import GPUTarget

from tilefit.kernels.core.device import Device
from tilefit.kernels.core.draw import Draw
from tilefit.tuner.autotune.capture import captured
from tilefit.tuner.candidates.captured import CapturedLaunch, _BoundLaunch
from tilefit.tuner.workers.compiler import Builds
from tilefit.tuner.workers.pickling import PickledKernels
from tilefit.tuner.workers.pool import Pool

with Pool(shared="tilefit.tuner.workers.compiler:Compiler", interpret_without_gpu=False) as pool:
    driver = SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda device: 0)
    driver.get_current_target = lambda: GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(driver)
    found = []
    triton.knobs.compilation.listener = lambda cache_hit, **others: found.append(cache_hit)

    autotuner = tuned_add([config(64, maxnreg=64), config(128, num_warps=2)])
    named = {"total_ptr": torch.ones(101)[1:], "x_ptr": torch.ones(100), "n": 100, "grid": (1,), "warmup": True}
    configs = dict(zip("ab", autotuner.configs, strict=True))
    with captured(autotuner, configs, named) as (kernel, _):
        problem, kernels = kernel.problem(), PickledKernels(frozenset())
        ref = kernels.refer_to(kernel, problem)
        builds, layout = Builds(pool, Device("h100", 90, 132), 200), kernel.make_args(problem, Draw("meta"))
        for build in [builds.start(ref, kernel, problem, layout, CapturedLaunch(name, name)) for name in configs]:
            while not build.done:
                pool.poll()
            assert not build.fault, build.fault
        as_in_the_worker, _ = ref.open()
        for name, each in configs.items():
            _BoundLaunch(as_in_the_worker.recording, name, kernel.make_args(problem, Draw("cpu"))).load()
            autotuner.fn.run(**named, **each.all_kwargs())
    print(found)
