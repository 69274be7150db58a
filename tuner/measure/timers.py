"""Two clocks with one interface: CUDA-graph replay on a GPU, and the wall clock for the interpreter."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from tilefit.kernels.core.counters import counters_of

Call = Callable[[], object]
Contender = TypeVar("Contender")

_CALLS_PER_GRAPH = 8
_LONG_GRAPH_US = 1000  # Starting a replay takes a few µs, which longer graphs need not spread any further.
_IDLE_MEMORY_SHARE = 1 / 4
_SEPARATORS_TIMED, _SEPARATOR_SAMPLES = 256, 100
_LEAST_US = 0.01  # A call that launches nothing leaves only noise once the separator is taken off.


def in_rounds(contenders: Sequence[Contender], rounds: int) -> list[Contender]:
    """Each round starts one place later, so that no contender always follows the same one."""
    count = len(contenders)
    return [contenders[(start + place) % count] for start in range(rounds) for place in range(count)]


class Timing(NamedTuple):
    us: float
    spread: float

    @classmethod
    def of_rounds(cls, samples: Sequence[Sequence[float]]) -> list["Timing"]:
        """From each contender's sample in each round.

        A card that reaches its power limit slows by up to a fifth in mid-race. So that this favours nobody, the
        medians are taken after dividing out what all samples of a round have in common.
        """
        times = np.array(samples)
        pace = np.median(times / np.median(times, axis=1, keepdims=True), axis=0)
        low, high = np.quantile(times, [0.25, 0.75], axis=1)
        return list(map(cls, np.median(times / pace, axis=1).tolist(), ((high - low) / 2).tolist()))


class Replay(NamedTuple):
    """Something to time, and how many calls it makes."""

    run: Call
    calls: int
    kept: object = None
    """A graph holds only addresses, so this keeps their tensors alive."""
    separator_us: float = 0
    """What the kernel that runs before each call takes."""

    @classmethod
    def plain(cls, calls: Sequence[Call]) -> "Replay":
        def run() -> None:
            for call in calls:
                call()

        return cls(run, len(calls))


class WallTimer:
    def record(self, calls: Sequence[Call], expected_us: float) -> Replay:
        """`calls` are one operation on different buffers, and one of them has already run."""
        return Replay.plain(calls)

    def sample(self, replays: Sequence[Replay]) -> list[float]:
        """Runs them in turn, and gives each one's µs a call."""
        samples = []
        for replay in replays:
            began = time.perf_counter()
            replay.run()
            samples.append((time.perf_counter() - began) * 1e6 / replay.calls)
        return samples

    def can_record(self, call: Call) -> bool:
        return True

    def wait(self) -> None:
        """Returns when all that was launched has ended."""

    def recover(self) -> None:
        """Undoes what a faulty launch may have left behind. Raises if the device is beyond that."""

    def trim(self, idle_share: float = _IDLE_MEMORY_SHARE) -> None:
        """Gives idle memory back, if it is more than this share of the device's."""


class GraphTimer(WallTimer):
    """Puts a small PyTorch kernel before each call, and takes that kernel's own time off.

    Straight after one another, our launches would overlap. In a model they follow kernels that do not let them.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._memory = torch.cuda.get_device_properties(device).total_memory
        self._events: list[torch.cuda.Event] = []
        self._capture_is_open = False
        # The default stream cannot be captured. With one stream for everything, libraries set up their workspaces
        # during the launch that precedes a capture.
        torch.cuda.set_stream(torch.cuda.Stream(device))
        self._counters = counters_of(device.index)
        self._counters.graphs_run_one_at_a_time = True
        self._scratch = torch.zeros(1, device=device)
        self._separate()  # Loading a kernel is not allowed during a capture.
        self._pool_owner = self._new_pool()
        self._separator_us = self._time_separator()

    def record(self, calls: Sequence[Call], expected_us: float) -> Replay:
        repeats = max(1, min(_CALLS_PER_GRAPH, int(_LONG_GRAPH_US / expected_us)) // len(calls))
        graph = self._capture(calls, repeats, self._pool_owner.pool())
        return Replay(graph.replay, len(calls) * repeats, calls, self._separator_us)

    def sample(self, replays: Sequence[Replay]) -> list[float]:
        while len(self._events) <= len(replays):
            self._events.append(torch.cuda.Event(enable_timing=True))
        events = self._events
        events[0].record()
        for replay, end in zip(replays, events[1:], strict=False):
            replay.run()
            end.record()
        events[len(replays)].synchronize()
        return [
            max(start.elapsed_time(end) * 1e3 / replay.calls - replay.separator_us, _LEAST_US)
            for replay, start, end in zip(replays, events, events[1:], strict=False)
        ]

    def can_record(self, call: Call) -> bool:
        """Whether it runs without waiting for the GPU. Finding that out by a capture would cost the process."""
        torch.cuda.set_sync_debug_mode("error")
        try:
            call()
        except RuntimeError:
            return False
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return True

    def wait(self) -> None:
        torch.cuda.synchronize(self._device)

    def recover(self) -> None:
        if self._capture_is_open:
            raise RuntimeError("PyTorch's allocator does not recover from a failed capture")
        self._counters.clear()
        self.wait()

    def trim(self, idle_share: float = _IDLE_MEMORY_SHARE) -> None:
        idle = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device)
        if idle > self._memory * idle_share:
            self._pool_owner = self._new_pool()
            torch.cuda.empty_cache()

    def _new_pool(self) -> torch.cuda.CUDAGraph:
        """Graphs share one memory pool, which PyTorch keeps only as long as one of them lives."""
        return self._capture([_nothing], 1, None)

    def _separate(self) -> None:
        self._scratch.add_(1)

    def _time_separator(self) -> float:
        """The least of many samples, since an idle card takes some milliseconds to reach its clock."""
        graph = self._capture([_nothing], _SEPARATORS_TIMED, self._pool_owner.pool())
        return min(self.sample([Replay(graph.replay, _SEPARATORS_TIMED)] * _SEPARATOR_SAMPLES))

    def _capture(self, calls: Sequence[Call], repeats: int, pool: Any) -> torch.cuda.CUDAGraph:
        # `torch.cuda.graph` would collect garbage and empty the cache, which takes longer than a whole trial.
        graph = torch.cuda.CUDAGraph()
        self._capture_is_open = True
        graph.capture_begin(pool=pool, capture_error_mode="relaxed")
        for _ in range(repeats):
            # Holding the results makes a call that allocates its output rotate it too, as ours do.
            results = []
            for call in calls:
                self._separate()
                results.append(call())
            del results
        graph.capture_end()
        self._capture_is_open = False
        return graph


def _nothing() -> None:
    pass
