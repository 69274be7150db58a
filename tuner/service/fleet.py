"""`tune --ray`: the driver's side. A thread for each actor leases a round, sends it, and stores what comes back."""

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
from .actors import Lane, Lost, pack, seats
from .cluster import connected
from .desk import Desk
from .rounds import item_of

_POLL_S = 1
_STOP_WAIT_S = 10


class Fleet:
    """The actors of one `tune`. Each problem is tuned once on each kind of device that the cluster has."""

    def __init__(self, lanes: Sequence[Lane], desk: Desk, note: Callable[[str], None]) -> None:
        self.devices = sorted({lane.device for lane in lanes})
        self._lanes = lanes
        self._desk = desk
        self._note = note
        self._rounds: dict[Device, queue.SimpleQueue[list[Job]]] = {each: queue.SimpleQueue() for each in self.devices}
        self._threads: list[threading.Thread] = []
        self._news: queue.SimpleQueue[tuple[Device, Tuned | Exception | None]] = queue.SimpleQueue()
        self._losses: Counter[tuple[Device, Job]] = Counter()
        self._stopping = threading.Event()

    def tune(self, wanted: Mapping[Device, Sequence[Job]], settings: Settings) -> Iterator[Tuned]:
        deadline = time.monotonic() + (math.inf if settings.budget is None else settings.budget)
        for device, jobs in wanted.items():
            with contextlib.suppress(Lost):
                next(lane for lane in self._lanes if lane.device == device).call("check", pack(jobs))
        for device, jobs in wanted.items():
            self._enqueue(device, jobs)
        left = Counter({device: len(jobs) for device, jobs in wanted.items()})
        lanes = Counter(lane.device for lane in self._lanes)
        for lane in self._lanes:
            self._threads.append(threading.Thread(target=self._drive, args=(lane, settings, deadline), daemon=True))
            self._threads[-1].start()
        while left.total():
            device, news = self._news.get()
            if isinstance(news, Exception):
                raise news
            if news is None:
                lanes[device] -= 1
            else:
                left[device] -= 1
                yield news
            while not lanes[device] and not self._rounds[device].empty():
                for job in self._rounds[device].get():
                    self._give_up(device, job, f"no worker with a {device.name} is left")

    def close(self) -> None:
        """Ends the actors, and gives their leases back."""
        self._stopping.set()
        for lane in self._lanes:
            lane.dismiss()
        for thread in self._threads:
            thread.join(_STOP_WAIT_S)

    def _enqueue(self, device: Device, jobs: Sequence[Job]) -> None:
        """Also in the database's queue, where `tilefit serve` may lend a hand."""
        with contextlib.suppress(DatabaseError):
            self._desk.queue().reopen(item_of(job, device.id) for job in jobs)
        priors = Priors(self._desk.catalog_if_any(), device)
        shapes: dict[Any, list[Job]] = {}
        for job in sorted(jobs, key=priors.value, reverse=True):
            shapes.setdefault(stored_shape(job), []).append(job)
        for shape in shapes.values():
            self._rounds[device].put(shape)

    def _drive(self, lane: Lane, settings: Settings, deadline: float) -> None:
        """Sends None as its last news if its seat is lost for good."""
        try:
            while not self._stopping.is_set():
                try:
                    jobs = self._rounds[lane.device].get(timeout=_POLL_S)
                except queue.Empty:
                    continue
                budget = None if settings.budget is None else deadline - time.monotonic()
                if not self._run(lane, jobs, replace(settings, budget=budget)) and not self._stopping.is_set():
                    lane.dismiss()
                    lane.hire()
                    lane.wait_until_open()
        except Lost:
            self._news.put((lane.device, None))
        except Exception as error:
            self._news.put((lane.device, error))

    def _run(self, lane: Lane, jobs: Sequence[Job], settings: Settings) -> bool:
        """Whether the actor survived the round. What it did not finish goes back in line."""
        device = lane.device
        if settings.budget is not None and settings.budget <= 0:
            for job in jobs:
                self._news.put((device, Tuned.of(job, device.name, status="unfinished")))
            return True
        open_jobs = {item_of(job, device.id): job for job in jobs}
        survived = True
        with self._desk.lease_if_any(list(open_jobs)) as lease:
            ours = [job for item, job in open_jobs.items() if item in lease.held]
            try:
                if ours:
                    lane.call("begin", pack(ours), settings, self._desk.catalog_if_any().excerpt(ours[0].kernel.name))
                while ours and (finished := lane.call("advance")):
                    if finished.result.status == "unfinished" or lease.finish(finished):
                        del open_jobs[finished.item]
                        self._news.put((device, finished.result))
            except Lost as cause:
                if self._stopping.is_set():
                    return False
                survived = False
                self._note(f"warning: a worker was lost ({cause}); its problems will be run again")
                for item in lease.held & open_jobs.keys():
                    self._losses[device, open_jobs[item]] += 1
                    if self._losses[device, open_jobs[item]] == MAX_ATTEMPTS:
                        self._give_up(device, open_jobs.pop(item), f"{MAX_ATTEMPTS} workers were lost while tuning it")
        if open_jobs:
            self._rounds[device].put(list(open_jobs.values()))
        if not ours:
            self._stopping.wait(_POLL_S)  # Another process holds them. Once it is done, they are skipped.
        return survived

    def _give_up(self, device: Device, job: Job, reason: str) -> None:
        self._news.put((device, Tuned.of(job, device.name, status="failed", error=reason)))


@contextlib.contextmanager
def open_fleet(
    address: str, desk: Desk, imports: Sequence[str], timeout: float | None, note: Callable[[str], None]
) -> Iterator[Fleet]:
    modules = [os.path.abspath(each) if os.path.isfile(each) else each for each in imports]
    arguments = modules, timeout, os.path.expanduser("~") if address == "local" else None
    with connected(address) as ray:
        lanes = []
        for lane in [Lane(ray, seat, arguments) for seat in seats(ray.nodes())]:
            try:
                lane.wait_until_open()
                lanes.append(lane)
            except Lost as cause:
                lane.dismiss()
                note(f"warning: going on without a worker on node {lane.seat.node[:8]}: {cause}")
        if not lanes:
            raise RuntimeError(f"no worker could be started on the Ray cluster {address}")
        kinds = Counter(lane.device.name for lane in lanes)
        note(f"Workers: {', '.join(f'{count} × {name}' for name, count in kinds.items())}.")
        with contextlib.closing(Fleet(lanes, desk, note)) as fleet:
            yield fleet
