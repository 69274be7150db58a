"""The Ray actor that wraps a tuning session on one GPU, and the driver's handle on it."""

import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Concatenate, NamedTuple

from tilefit.db.lookup import Catalog
from tilefit.kernels.core.device import Device
from tilefit.kernels.core.registry import KERNELS
from tilefit.kernels.custom import load_user_kernels

from ..run.session import Session
from ..settings import Settings
from ..workers.worker import Arguments, Value
from ..workloads import Job
from .work_units import Finished, run_work_unit

_START_WAIT_S = 180

Packed = tuple[str, str, tuple[Any, ...], float]
"""A job, with its kernel by name."""


class Placement(NamedTuple):
    """Where one actor runs."""

    node: str
    gpus: int
    position: int
    among: int
    """How many actors share the node's cores."""


def placements(nodes: Sequence[Mapping[str, Any]]) -> list[Placement]:
    """One for each GPU. A cluster that has none gets one for each node, which runs the interpreter."""
    gpus = {node["NodeID"]: int(node["Resources"].get("GPU", 0)) for node in nodes if node["Alive"]}
    on_gpus = [Placement(node, 1, position, count) for node, count in gpus.items() for position in range(count)]
    return on_gpus or [Placement(node, 0, 0, 1) for node in gpus]


def pack(jobs: Sequence[Job]) -> list[Packed]:
    return [(job.op, job.kernel.name, tuple(job.problem), job.count) for job in jobs]


class Actor:
    """It needs no access to the database: the driver sends it the races to start from, and stores what it finds."""

    _session: Session
    _work_unit: Iterator[Finished]

    def open(self, placement: Placement, imports: Sequence[str], timeout: float | None, home: str | None) -> Device:
        if home is not None:
            os.environ["HOME"] = home  # Triton's cache is there.
        if placement.gpus:
            import ray

            # Ray does this too, unless the cluster has RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES, as vLLM's often do.
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, ray.get_gpu_ids()))
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[placement.position :: placement.among] or cores)  # This sizes its compile pool.
        load_user_kernels(imports)
        self._session = Session(timeout=timeout)
        return self._session.device

    def check(self, jobs: Sequence[Packed]) -> None:
        for job in _unpack(jobs):
            self._session.check(job)

    def begin(self, jobs: Sequence[Packed], settings: Settings, catalog: Catalog) -> None:
        self._work_unit = run_work_unit(self._session, _unpack(jobs), settings, catalog)

    def advance(self) -> Finished | None:
        return next(self._work_unit, None)


def _unpack(jobs: Sequence[Packed]) -> list[Job]:
    for _, name, _, _ in jobs:
        if name not in KERNELS:
            raise ValueError(
                f"{socket.gethostname()} has no kernel {name}; it needs the same tilefit and --import files"
            )
    return [Job(op, KERNELS[name], KERNELS[name].problem(*values), count) for op, name, values, count in jobs]


class ActorLost(Exception):
    """An actor, or its node, is gone."""


class ActorHandle:
    """The actor at one placement. If it is lost, another can be started there."""

    device: Device

    def __init__(self, ray: Any, placement: Placement, arguments: Sequence[Any]) -> None:
        self.placement = placement
        self._ray = ray
        self._arguments = arguments
        self.start()

    def start(self) -> None:
        """Starts an actor without waiting for it."""
        place = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(self.placement.node, soft=False)
        actors = self._ray.remote(num_cpus=0, num_gpus=self.placement.gpus, scheduling_strategy=place)(Actor)
        self._actor = actors.remote()
        self._opening = self._actor.open.remote(self.placement, *self._arguments)
        self._open_by = time.monotonic() + _START_WAIT_S

    def wait_until_open(self) -> None:
        self.device = self._get(self._opening, max(self._open_by - time.monotonic(), 1))

    def call(
        self, method: Callable[Concatenate[Actor, Arguments], Value], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Value:
        return self._get(getattr(self._actor, method.__name__).remote(*args, **kwargs))

    def kill(self) -> None:
        self._ray.kill(self._actor)

    def _get(self, future: Any, timeout: float | None = None) -> Any:
        errors = self._ray.exceptions
        try:
            return self._ray.get(future, timeout=timeout)
        except errors.RayTaskError as error:
            if isinstance(error.cause, ValueError | FileNotFoundError):
                raise error.cause from None
            raise ActorLost(error.cause) from None
        except errors.GetTimeoutError:
            raise ActorLost(f"it had not started after {_START_WAIT_S} s; another job may hold its GPU") from None
        except errors.RayError as error:
            raise ActorLost(str(error).strip().partition("\n")[0]) from None
