"""Zeroed int32 blocks for kernels whose programs count their arrivals.

Launches that may overlap must not share a block, so each stream has one, and so has each stream of each captured CUDA
graph: graphs captured on one stream can be replayed on two.
"""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from .driver import capture_id
from .plan import MAX_COUNTERS

_BLOCKS_PER_POOL = 64


class Counters:
    """The blocks of one device. None is freed, since a graph may be replayed at any time."""

    def __init__(self, device_index: int) -> None:
        self.graphs_run_one_at_a_time = False
        """Set by a process that captures graphs by the thousand and replays them in turn, so that they share blocks."""
        self._device = torch.device("cuda", device_index)
        self._lock = threading.Lock()
        self._eager: dict[int, int] = {}
        self._captured: dict[int, tuple[int, torch.Tensor]] = {}
        self._spare: list[torch.Tensor] = []
        self._kept: list[torch.Tensor] = []

    def address(self, stream: int) -> int:
        if torch._C._cuda_isCurrentStreamCapturing():
            return self._for_capture(stream)
        if stream not in self._eager or not self._spare:
            with self._lock:
                if stream not in self._eager:
                    self._keep(1)
                    self._eager[stream] = self._kept[-1].data_ptr()
                if not self._spare:
                    self._keep(_BLOCKS_PER_POOL)
                    self._spare += self._kept[-1].unbind()
        return self._eager[stream]

    def clear(self) -> None:
        """Zeroes the blocks again, after a faulty launch that may have left counts in them."""
        for block in self._kept:
            block.zero_()

    def _for_capture(self, stream: int) -> int:
        with self._lock:
            if self.graphs_run_one_at_a_time and self._spare:
                return self._spare[-1].data_ptr()
            capture = capture_id(stream)
            if stream not in self._captured or self._captured[stream][0] != capture:
                # With no block zeroed in advance, the graph gets a node that zeroes one in its own memory.
                self._captured[stream] = capture, self._spare.pop() if self._spare else self._zeros(1)
            return self._captured[stream][1].data_ptr()

    def _keep(self, blocks: int) -> None:
        """On another thread: `torch.compile` may be sending this one's allocations to a pool where none may stay."""
        stream = torch.cuda.current_stream(self._device)

        def make() -> torch.Tensor:
            with torch.cuda.device(self._device), torch.cuda.stream(stream):
                return self._zeros(blocks)

        with ThreadPoolExecutor(1) as other:
            self._kept.append(other.submit(make).result())

    def _zeros(self, blocks: int) -> torch.Tensor:
        return torch.zeros((blocks, MAX_COUNTERS), dtype=torch.int32, device=self._device)


@functools.cache
def counters_of(device_index: int) -> Counters:
    return Counters(device_index)
