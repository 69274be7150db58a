"""What a session's problems share: the device, the workers, and the binaries compiled so far."""

from collections import defaultdict
from typing import NamedTuple

from tilefit.db.records import Cost
from tilefit.kernels.core.draw import Draw

from ..measure.inputs import copy_count, size_of
from ..measure.measurer import Measurer
from ..workers.compiler import Builds
from ..workers.pickling import PickledKernels
from ..workers.pool import Pool
from ..workloads import Job

_LAUNCH_SECONDS = 10
_COMPILE_OVER_LAUNCH = 6
_INTERPRETED_SECONDS_PER_MIB = 30
_MAX_INTERPRETED_BYTES = 8 << 20
_MAX_INTERPRETED_FLOPS = 1 << 30
_MEMORY_SHARE_OF_INPUTS = 1 / 2  # The rest is for the reference.


class SizedJob(NamedTuple):
    job: Job
    cost: Cost
    memory: int
    """What all the copies of its inputs take, in bytes."""


class Machine:
    def __init__(self, pool: Pool, timeout: float | None) -> None:
        self.pool = pool
        (self.measurer,) = pool.dedicated
        described = self.measurer.call(Measurer.describe)
        self.measurer.call(Measurer.warm_up)
        if fault := pool.wait(described).fault:
            raise RuntimeError(f"the measuring worker did not start: {fault.reason}")
        self.host = described.value
        self.kernels = PickledKernels(self.host.built_in)
        self.builds = Builds(pool, self.host.device, _COMPILE_OVER_LAUNCH * max(timeout or 0, _LAUNCH_SECONDS))
        self.seconds: dict[str, float] = defaultdict(float)
        """Where the measuring worker's time has gone."""
        self._timeout = timeout

    def sized(self, job: Job) -> SizedJob:
        """Raises ValueError for a problem that this machine cannot hold, or cannot send to its workers."""
        cost = job.kernel.cost(job.problem)
        try:
            size = size_of(job.kernel.make_args(job.problem, Draw("meta")))
        except (RuntimeError, OverflowError, TypeError):
            if cost.bytes < 1 << 50:
                raise
            size = cost.bytes  # More than PyTorch can count.
        device, memory = self.host.device, self.host.memory
        if device.interprets and (size > _MAX_INTERPRETED_BYTES or cost.flops > _MAX_INTERPRETED_FLOPS):
            raise ValueError(
                f"{job} has {size / 2**20:,.1f} MiB of arguments and {cost.flops / 2**30:,.2f} GFLOP. Without a GPU, "
                f"kernels run in Triton's interpreter, whose limit is {_MAX_INTERPRETED_BYTES >> 20} MiB and "
                f"{_MAX_INTERPRETED_FLOPS >> 30} GFLOP; try sizes of a few hundred"
            )
        if not device.interprets and size > memory * _MEMORY_SHARE_OF_INPUTS:
            raise ValueError(
                f"{job} has {size / 2**30:,.1f} GiB of arguments, above the limit of "
                f"{memory * _MEMORY_SHARE_OF_INPUTS / 2**30:.1f} GiB, which is half the memory of {device.name}"
            )
        self.kernels.refer_to(job.kernel, job.problem)
        return SizedJob(job, cost, size * copy_count(cost, size, memory))

    def launch_seconds(self, cost: Cost) -> float:
        """How long one candidate may run."""
        allowance = _INTERPRETED_SECONDS_PER_MIB * cost.bytes / 2**20 if self.host.device.interprets else 0
        return self._timeout or _LAUNCH_SECONDS + allowance
