"""What the parent does with one problem on a session's workers."""

import contextlib
import pkgutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilefit.db.records import Cost, words
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.spec import Config

from ..engines.peers.checked import EngineSubject
from ..measure.inputs import copy_count, size_of
from ..measure.measurer import Host
from ..workers.child import reason_of
from ..workers.compiler import Build, Builds
from ..workers.crew import Crew
from ..workers.pickling import Parcels
from ..workers.worker import Task, Ticket
from ..workloads import Job

_LAUNCH_SECONDS = 10
_COMPILE_OVER_LAUNCH = 6
_INTERPRETED_SECONDS_PER_MIB = 30
_MAX_INTERPRETED_BYTES = 8 << 20
_MAX_INTERPRETED_FLOPS = 1 << 30
_MEMORY_SHARE_OF_INPUTS = 1 / 2  # The rest is for the reference.


class ProblemFailed(Exception):
    """Nothing more can be learnt about this problem. The others go on."""


@contextlib.contextmanager
def failing_alone(activity: str) -> Iterator[None]:
    """For calls of a kernel's own functions, which may be a user's and may raise anything."""
    try:
        yield
    except Exception as error:
        raise ProblemFailed(f"{activity} failed: {reason_of(error)}") from error


class Demand(NamedTuple):
    job: Job
    cost: Cost
    memory: int
    """What all the copies of its inputs take, in bytes."""


class Station:
    """A crew, and what it has learnt that outlasts a problem."""

    def __init__(self, crew: Crew, timeout: float | None) -> None:
        described = crew.finish(crew.host.settled())
        if described.fault:
            raise RuntimeError(f"the measuring worker did not start: {described.fault.reason}")
        self.crew = crew
        self.host: Host = described.value
        self.timeout = timeout
        self.parcels = Parcels(self.host.built_in)
        self.builds = Builds(crew, self.host.device, _COMPILE_OVER_LAUNCH * max(timeout or 0, _LAUNCH_SECONDS))
        self.seconds: dict[str, float] = defaultdict(float)

    def demand(self, job: Job) -> Demand:
        """Refuses a problem that this machine cannot hold."""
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
        self.parcels.subject(job.kernel, job.problem)
        return Demand(job, cost, size * copy_count(cost, size, memory))

    def abandon(self) -> None:
        self.crew.abandon()
        self.builds.forget_unfinished()


class Berth:
    """One problem's use of a station, from making its inputs to dropping them."""

    def __init__(self, station: Station, demand: Demand, engine: str | None = None) -> None:
        """`engine` says where the `Engine` is whose kernels may race too."""
        self.job, self.cost, _ = demand
        self.device = station.host.device
        self._station = station
        self._measurer = station.crew.measurer
        self._subject = station.parcels.subject(self.job.kernel, self.job.problem)
        self._measured = EngineSubject(self._subject, engine) if engine else self._subject
        peers = pkgutil.resolve_name(engine).peers_of(self.job.kernel, self.job.problem) if engine else ()
        self.engine_peers = [peer.name for peer in peers]
        self._layout = self.job.kernel.make_args(self.job.problem, Draw("meta"))
        allowance = _INTERPRETED_SECONDS_PER_MIB * self.cost.bytes / 2**20 if self.device.interprets else 0
        self._seconds = station.timeout or _LAUNCH_SECONDS + allowance
        self._prepared = self._measurer.ask("prepare", self._measured)

    def require_inputs(self) -> None:
        if fault := self._prepared.fault:
            raise ProblemFailed(f"making its inputs and reference failed: {fault.reason}")

    def build(self, config: Config) -> Build:
        return self._station.builds.start(self._subject, self.job.kernel, self.job.problem, self._layout, config)

    def trial(self, config: Config, best_us: float) -> Ticket:
        return self._measurer.ask("trial", self._measured, config, best_us, self._seconds)

    def race(self, configs: Sequence[Config], peers: Sequence[str] = (), *, one_by_one: bool = False) -> Task[Ticket]:
        """A settled ticket for `Standings`, whose fault, if it has one, names a contender."""
        yield from self._prepared.settled()
        self.require_inputs()
        ticket = yield from self._measurer.ask(
            "race", self._measured, configs, peers, one_by_one, self._seconds
        ).settled()
        if ticket.fault and ticket.fault.culprit is None:
            if one_by_one:
                raise ProblemFailed(f"timing {'; '.join(map(words, configs))} failed: {ticket.fault.reason}")
            return (yield from self.race(configs, peers, one_by_one=True))
        return ticket

    def idle_measurer(self) -> Task[None]:
        while self._measurer.busy:
            yield

    def release(self) -> Task[None]:
        ticket = yield from self._measurer.ask("release", self._measured).settled()
        for activity, seconds in (ticket.value or {}).items():
            self._station.seconds[activity] += seconds
