"""`tilefit serve`: tunes what serving processes have missed, most valuable first."""

import time
from collections.abc import Callable, Iterable, Iterator

import torch

from tilefit.db import rows
from tilefit.db.autotuned import is_autotuned
from tilefit.db.demand import Item
from tilefit.db.errors import DatabaseError, SetupError
from tilefit.db.lookup import Catalog
from tilefit.db.queue import Entry
from tilefit.kernels.core.registry import KERNELS, find

from ..results import Tuned
from ..run.priors import Priors
from ..run.schedule import stored_shape
from ..run.session import Session
from ..settings import Settings
from ..workloads import Job
from ..workloads.jobs import crossed
from .contention import contention
from .queue_client import LEASE_S, QueueClient
from .work_units import item_of, run_work_unit

_POLL_S = 2
_CONTENTION_CHECK_S = 30
_MAX_CONSIDERED = 2048
_MAX_WORK_UNIT = 16
# Prefill brings every batch size there is. Above this one, a race for up to an eighth more rows will do.
_EXACT_UP_TO, _CLOSE_ENOUGH = 64, 1.125


class QueueTuner:
    def __init__(self, session: Session, client: QueueClient, settings: Settings, note: Callable[[str], None]) -> None:
        self._session = session
        self._client = client
        self._settings = settings
        self._note = note
        self._device = session.device.id
        self._gpu = None if session.device.interprets else f"GPU-{torch.cuda.get_device_properties(0).uuid}"
        self._checked_at = -float("inf")
        self._is_shared = False

    def run(self, *, once: bool = False) -> Iterator[Tuned]:
        """Goes on through outages. With `once` it ends when nothing is free to tune, or the database fails."""
        away, idle = False, True
        tried: list[Entry] = []
        while True:
            self._watch_gpu(idle)
            try:
                entries = self._client.queue().entries(self._device, open_among=KERNELS, limit=_MAX_CONSIDERED)
                if away:
                    self._note(f"{self._client.store.location} is back.")
                away, idle = False, entries in ([], tried)
                if not idle:
                    yield from self._work_unit(entries)
                tried = [] if idle else entries
            except DatabaseError as error:
                if once or isinstance(error, SetupError):
                    raise
                if not away:
                    self._note(f"warning: {self._client.store.advice or error}\nWaiting for the database.")
                away, idle, tried = True, True, []
            if idle:
                if once:
                    self._note_what_is_left()
                    return
                time.sleep(_POLL_S)

    def _work_unit(self, entries: Iterable[Entry]) -> Iterator[Tuned]:
        jobs = self._most_valuable(self._sift(entries))
        with self._client.lease(jobs) as lease:
            # Read after the claim, so that it holds whatever another worker has finished.
            catalog = self._client.catalog()
            claimed = {item_of(job, self._device): item for item, job in jobs.items() if item in lease.held}
            for finished in run_work_unit(
                self._session, [jobs[item] for item in claimed.values()], self._settings, catalog
            ):
                if lease.finish(finished._replace(item=claimed[finished.item])):
                    yield finished.result

    def _sift(self, entries: Iterable[Entry]) -> dict[Item, Job]:
        """Closes the entries that cannot or need not be tuned, and returns the others."""
        catalog = self._client.catalog()
        wanted: dict[Item, Job] = {}
        closed: dict[Item, str | None] = {}
        for entry in entries:
            try:
                job = _job_of(entry)
            except rows.MALFORMED as error:
                closed[entry.item] = str(error)
                continue
            if self._is_served(job, catalog):
                closed[entry.item] = None
            else:
                wanted[entry.item] = job
        self._close(closed)
        return wanted

    def _most_valuable(self, wanted: dict[Item, Job]) -> dict[Item, Job]:
        """The problem with the most to gain, and the others of its shape that this machine can hold."""
        priors = Priors(self._client.catalog(), self._session.device)
        ranked = sorted(wanted, key=lambda item: priors.value(wanted[item]), reverse=True)
        chosen: dict[Item, Job] = {}
        refused: dict[Item, str | None] = {}
        for item in ranked:
            job = wanted[item]
            if len(chosen) == _MAX_WORK_UNIT or stored_shape(job) != stored_shape(wanted[ranked[0]]):
                continue
            if not any(_covers(job, other.batch) for other in chosen.values()):
                try:
                    self._session.check(job)
                    chosen[item] = job
                except Exception as error:  # The kernel's own code runs here, on a problem from anywhere.
                    refused[item] = str(error)
        self._close(refused)
        return chosen

    def _is_served(self, job: Job, catalog: Catalog) -> bool:
        kernel, problem = job.kernel, job.kernel.stored(job.problem)
        match = next(catalog.matches(kernel.facts, problem, self._device), None)
        if match is None or match.stale or match.race.device != self._device:
            return False
        tuned = {**kernel.facts.defaults, **match.race.problem}
        return (
            all(tuned[key] == problem[key] for key in kernel.sizes)
            and _covers(job, tuned[kernel.batch] if kernel.batch else 1)
            and kernel.validated(job.problem, match.race.finalists[0].config, self._session.device) is not None
        )

    def _close(self, failures: dict[Item, str | None]) -> None:
        if failures:
            self._client.queue().close(failures)
        for item, failure in failures.items():
            if failure:
                self._note(f"warning: passing over {item.kernel} {item.problem!r:.200}: {failure:.300}")

    def _note_what_is_left(self) -> None:
        kernels = [entry.item.kernel for entry in self._client.queue().entries(self._device) if entry.state == "open"]
        if leased := sum(kernel in KERNELS for kernel in kernels):
            self._note(f"Left open: {leased:,} leased by other workers. A lost worker's are free after {LEASE_S} s.")
        # An autotuned kernel's key is in the queue only as its program's lock.
        if unknown := sum(kernel not in KERNELS and not is_autotuned(kernel) for kernel in kernels):
            self._note(f"Left open: {unknown:,} of kernels that are not loaded; name their modules with --import.")

    def _watch_gpu(self, idle: bool) -> None:
        if self._gpu and time.monotonic() > self._checked_at + _CONTENTION_CHECK_S:
            self._checked_at = time.monotonic()
            found = contention(self._gpu, idle=idle)
            if found and not self._is_shared:
                self._note(f"warning: {found}, so timings will be noise; give `tilefit serve` a GPU of its own")
            self._is_shared = found is not None


def _job_of(entry: Entry) -> Job:
    """Held to the same checks as a problem that is typed."""
    fields = rows.fields_from(entry.item.problem)
    if any(isinstance(value, str) and "," in value for value in fields.values()):
        raise ValueError("it is a list of problems")
    (job,) = crossed(find(entry.item.kernel), fields, entry.calls)
    job.kernel.cost(job.problem)
    return job


def _covers(job: Job, tuned_batch: int) -> bool:
    return job.batch <= tuned_batch <= job.batch * (_CLOSE_ENOUGH if job.batch > _EXACT_UP_TO else 1)
