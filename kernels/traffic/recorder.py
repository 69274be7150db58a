"""Counts launches as operators report them, and writes the counts out while the process runs."""

import contextlib
import multiprocessing.util
import os
import threading
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..core.layouts import Launched
from ..core.operator import observers
from . import log

_WRITE_DELAY_S = 1.0
_MISSES = ("nearest", "heuristic", "reference")


class Recording:
    """The launches of every thread of this process.

    Engines end their ranks with signals and `os._exit`, so nothing waits for the exit: a problem is written at its
    first launch, and further counts within a second.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._warned = False
        self._start_afresh()

    @property
    def problems(self) -> list[dict[str, Any]]:
        """`op`, `problem`, `count` and `missed` for each problem so far."""
        with self._counting:
            counts = self._settled + Counter(self._recent)
        return [
            {"op": op, "problem": problem, "count": calls, "missed": missed}
            for op, problem, calls, missed in _entries(counts)
        ]

    def __call__(self, launched: Sequence[Launched]) -> None:
        is_new = False
        with self._counting:
            for each in launched:
                self._recent[each] = count = self._recent.get(each, 0) + 1
                is_new |= count == 1 and each not in self._settled
            if self._path is not None and not is_new and self._timer is None:
                self._write_soon()
        if is_new:
            self._write()

    def _start_afresh(self) -> None:
        self._recent: dict[Launched, int] = {}
        self._settled: Counter[Launched] = Counter()
        self._unwritten: Counter[Launched] = Counter()
        self._counting = threading.Lock()
        self._writing = threading.Lock()
        self._timer: threading.Timer | None = None
        self._at_exit: multiprocessing.util.Finalize | None = None

    def _write_soon(self) -> None:
        self._timer = threading.Timer(_WRITE_DELAY_S, self._write)
        _start(self._timer)
        # Unlike `atexit`, this also runs when a forked `multiprocessing` child returns.
        self._at_exit = self._at_exit or multiprocessing.util.Finalize(None, self._write, exitpriority=0)

    def _write(self) -> None:
        if self._path is None:
            return
        with self._writing:
            with self._counting:
                self._settled.update(self._recent)
                self._unwritten.update(self._recent)
                self._recent = {}
                if self._timer is not None:
                    self._timer.cancel()
                    self._timer = None
            try:
                if self._unwritten:
                    if log.append(self._path, _entries(self._unwritten)):
                        _start(threading.Thread(target=log.compact, args=(self._path,), name="tilefit-compact"))
                    self._unwritten.clear()
            except (OSError, ValueError) as error:
                if not self._warned:
                    self._warned = True
                    warnings.warn(f"tilefit: cannot record traffic: {error}", stacklevel=1)

    def _finish(self) -> None:
        self._write()
        if self._at_exit is not None:
            self._at_exit.cancel()


def _start(thread: threading.Thread) -> None:
    thread.daemon = True
    with contextlib.suppress(RuntimeError):  # No thread starts once the interpreter is exiting.
        thread.start()


def _entries(counts: Mapping[Launched, int]) -> list[log.Entry]:
    return log.summed(
        log.Entry(_operator_of(each), each.problem._asdict(), count, count if each.source in _MISSES else 0)
        for each, count in counts.items()
    )


def _operator_of(launched: Launched) -> str:
    """The public function that was called, or the kernel if that function's keys cannot spell the problem."""
    op = launched.op.removesuffix("_out").removesuffix("_")
    fixed = launched.kernel.operators.get(op)
    spells = fixed is not None and all(getattr(launched.problem, key) == value for key, value in fixed.items())
    return op if spells else launched.kernel.name


@contextlib.contextmanager
def record(path: str | os.PathLike[str] | None = None) -> Iterator[Recording]:
    """Counts the problems that this process launches within the block, and which of them missed the database.

    The counts are in the yielded recording's `problems`, and are added to the file at `path`, which several processes
    may share and `tilefit tune --workload` reads. A CUDA graph's launches count at capture, not at each replay.
    """
    file = None if path is None else Path(path).expanduser().resolve()
    if file is not None:
        log.append(file, [])
    recording = Recording(file)
    observers.append(recording)
    try:
        yield recording
    finally:
        observers.remove(recording)
        recording._finish()


def record_if_asked() -> None:
    if path := os.environ.get("TILEFIT_RECORD", "").strip():
        observers.append(Recording(Path(os.path.realpath(os.path.expanduser(path)))))


def _forget_the_parents_counts() -> None:
    for observer in observers:
        if isinstance(observer, Recording):
            observer._start_afresh()


os.register_at_fork(after_in_child=_forget_the_parents_counts)
