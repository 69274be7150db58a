"""A config of a kernel that declares its launches in a `Plan`."""

from dataclasses import dataclass
from functools import partial

from tilefit.kernels.core.binaries import Binary
from tilefit.kernels.core.device import Device
from tilefit.kernels.core.program import Runner, plan_config
from tilefit.kernels.core.spec import Args, Config, Kernel, Problem

from ..measure.inputs import Inputs
from .base import Candidate, Loaded


@dataclass(frozen=True)
class PlannedConfig(Candidate):
    config: Config

    def binaries(self, kernel: Kernel, problem: Problem, layout: Args, device: Device) -> list[Binary]:
        plan = plan_config(kernel, problem, layout, self.config, device)
        return [Binary.of(launch, device.arch) for launch in plan.launches]

    def load(self, inputs: Inputs) -> Loaded:
        runner = Runner(inputs.kernel, inputs.problem, inputs.copies[0], self.config)
        return Loaded([partial(runner, args) for args in inputs.copies], inputs.expectation)
