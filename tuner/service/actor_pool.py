"""`tune --ray`: the driver's side. A thread for each actor leases a work unit, sends it, and stores what comes back."""

import contextlib
import math
import os
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilefit.db.errors import DatabaseError
from tilefit.db.queue import MAX_ATTEMPTS
from tilefit.kernels.core.device import Device

from ..results import Tuned
from ..run.priors import Priors
from ..run.schedule import stored_shape
from ..settings import Settings
from ..workloads import Job
from .actors import Actor, ActorHandle, ActorLost, pack, placements
from .cluster import connected
from .queue_client import QueueClient
from .work_units import item_of

_POLL_S = 1
_STOP_WAIT_S = 10


class ActorPool:
    """The actors of one `tune`. Each problem is tuned once on each kind of device that the cluster has."""

    def __init__(self, actors: Sequence[ActorHandle], client: QueueClient, note: Callable[[str], None]) -> None:
        self.devices = sorted({actor.device for actor in actors})
        self._actors = actors
        self._client = client
        self._note = note
        self._waiting: dict[Device, queue.SimpleQueue[list[Job]]] = {each: queue.SimpleQueue() for each in self.devices}
        self._threads: list[threading.Thread] = []
        self._events: queue.SimpleQueue[tuple[Device, Tuned | Exception | None]] = queue.SimpleQueue()
        self._losses: Counter[tuple[Device, Job]] = Counter()
        self._stopping = threading.Event()

    def tune(self, wanted: Mapping[Device, Sequence[Job]], settings: Settings) -> Iterator[Tuned]:
        deadline = time.monotonic() + (math.inf if settings.budget is None else settings.budget)
        for device, jobs in wanted.items():
            with contextlib.suppress(ActorLost):
                next(actor for actor in self._actors if actor.device == device).call(Actor.check, pack(jobs))
        for device, jobs in wanted.items():
            self._enqueue(device, jobs)
        left = Counter({device: len(jobs) for device, jobs in wanted.items()})
        alive = Counter(actor.device for actor in self._actors)
        for actor in self._actors:
            self._threads.append(threading.Thread(target=self._drive, args=(actor, settings, deadline), daemon=True))
            self._threads[-1].start()
        while left.total():
            device, event = self._events.get()
            if isinstance(event, Exception):
                raise event
            if event is None:
                alive[device] -= 1
            else:
                left[device] -= 1
                yield event
            while not alive[device] and not self._waiting[device].empty():
                for job in self._waiting[device].get():
                    self._give_up(device, job, f"no worker with a {device.name} is left")

    def close(self) -> None:
        """Ends the actors, and gives their leases back."""
        self._stopping.set()
        for actor in self._actors:
            actor.kill()
        for thread in self._threads:
            thread.join(_STOP_WAIT_S)

    def _enqueue(self, device: Device, jobs: Sequence[Job]) -> None:
        """Also in the database's queue, where `tilefit serve` may take some of them."""
        with contextlib.suppress(DatabaseError):
            self._client.queue().reopen(item_of(job, device.id) for job in jobs)
        priors = Priors(self._client.catalog_if_any(), device)
        shapes: dict[Any, list[Job]] = {}
        for job in sorted(jobs, key=priors.value, reverse=True):
            shapes.setdefault(stored_shape(job), []).append(job)
        for shape in shapes.values():
            self._waiting[device].put(shape)

    def _drive(self, actor: ActorHandle, settings: Settings, deadline: float) -> None:
        """Sends None as its last event if its actor cannot be started again."""
        try:
            while not self._stopping.is_set():
                try:
                    jobs = self._waiting[actor.device].get(timeout=_POLL_S)
                except queue.Empty:
                    continue
                budget = None if settings.budget is None else deadline - time.monotonic()
                if not self._run(actor, jobs, replace(settings, budget=budget)) and not self._stopping.is_set():
                    actor.kill()
                    actor.start()
                    actor.wait_until_open()
        except ActorLost:
            self._events.put((actor.device, None))
        except Exception as error:
            self._events.put((actor.device, error))

    def _run(self, actor: ActorHandle, jobs: Sequence[Job], settings: Settings) -> bool:
        """Whether the actor survived the work unit. What it did not finish goes back in line."""
        device = actor.device
        if settings.budget is not None and settings.budget <= 0:
            for job in jobs:
                self._events.put((device, Tuned.of(job, device.name, status="unfinished")))
            return True
        open_jobs = {item_of(job, device.id): job for job in jobs}
        survived = True
        with self._client.lease_if_any(list(open_jobs)) as lease:
            ours = [job for item, job in open_jobs.items() if item in lease.held]
            try:
                if ours:
                    actor.call(
                        Actor.begin, pack(ours), settings, self._client.catalog_if_any().excerpt(ours[0].kernel.name)
                    )
                while ours and (finished := actor.call(Actor.advance)):
                    if finished.result.status == "unfinished" or lease.finish(finished):
                        del open_jobs[finished.item]
                        self._events.put((device, finished.result))
            except ActorLost as cause:
                if self._stopping.is_set():
                    return False
                survived = False
                self._note(f"warning: a worker was lost ({cause}); its problems will be run again")
                for item in lease.held & open_jobs.keys():
                    self._losses[device, open_jobs[item]] += 1
                    if self._losses[device, open_jobs[item]] == MAX_ATTEMPTS:
                        self._give_up(device, open_jobs.pop(item), f"{MAX_ATTEMPTS} workers were lost while tuning it")
        if open_jobs:
            self._waiting[device].put(list(open_jobs.values()))
        if not ours:
            self._stopping.wait(_POLL_S)  # Another process holds them. Once it is done, they are skipped.
        return survived

    def _give_up(self, device: Device, job: Job, reason: str) -> None:
        self._events.put((device, Tuned.of(job, device.name, status="failed", error=reason)))


@contextlib.contextmanager
def open_actor_pool(
    address: str, client: QueueClient, imports: Sequence[str], timeout: float | None, note: Callable[[str], None]
) -> Iterator[ActorPool]:
    modules = [os.path.abspath(each) if os.path.isfile(each) else each for each in imports]
    arguments = modules, timeout, os.path.expanduser("~") if address == "local" else None
    with connected(address) as ray:
        actors = []
        for actor in [ActorHandle(ray, placement, arguments) for placement in placements(ray.nodes())]:
            try:
                actor.wait_until_open()
                actors.append(actor)
            except ActorLost as cause:
                actor.kill()
                note(f"warning: going on without a worker on node {actor.placement.node[:8]}: {cause}")
        if not actors:
            raise RuntimeError(f"no worker could be started on the Ray cluster {address}")
        kinds = Counter(actor.device.name for actor in actors)
        note(f"Workers: {', '.join(f'{count} × {name}' for name, count in kinds.items())}.")
        with contextlib.closing(ActorPool(actors, client, note)) as pool:
            yield pool
