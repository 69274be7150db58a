"""Work that a serving process repeats in the background, where no launch waits for it."""

import abc
import logging
import multiprocessing.util
import os
import threading
from collections.abc import Sequence

from ..core.layouts import Launched

_EXIT_WAIT_S = 2

_log = logging.getLogger("tilefit")


class PeriodicTask(abc.ABC):
    """An observer of launches, whose thread starts at the first one in each process."""

    meanwhile: str
    """What happens while the task fails."""
    runs_at_exit = False

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)

    def __call__(self, launched: Sequence[Launched]) -> None:
        if self._unstarted.acquire(blocking=False):
            self._thread.start()
            # Unlike `atexit`, this also runs when a forked `multiprocessing` child returns.
            multiprocessing.util.Finalize(None, self.stop, exitpriority=0)

    @abc.abstractmethod
    def step(self) -> None: ...

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(_EXIT_WAIT_S)

    def _start_afresh(self) -> None:
        self._unstarted = threading.Lock()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._repeat, name=f"tilefit-{type(self).__name__}", daemon=True)

    def _repeat(self) -> None:
        failing = last = False
        while not last:
            last = self._stopping.wait(self._interval)
            if last and not self.runs_at_exit:
                return
            try:
                self.step()
                failing = False
            except Exception as error:
                # Logged, once an outage: a warning that the process has turned into an error would end this thread.
                if not failing:
                    _log.warning("tilefit: %s; %s", error, self.meanwhile)
                failing = True
