"""The measuring worker: it checks candidates against the reference and times them."""

import contextlib
import functools
import importlib.metadata
import pkgutil
import platform
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple, TypeVar

import torch
import triton

from tilefit.db.records import SEPARATED
from tilefit.kernels.core.device import INTERPRETING, Device, default_torch_device, identify
from tilefit.kernels.core.registry import KERNELS

from ..candidates.base import Candidate, Loaded
from ..candidates.engine_kernel import EngineKernel, refusing, restricted_to
from ..workers.handler import Handler, WrongResult, reason_of
from ..workers.pickling import ProblemRef
from .ceilings import measure_ceilings
from .estimates import rough_us
from .inputs import Inputs
from .timers import GraphTimer, Replay, Timing, WallTimer, in_rounds

_SETUP_SECONDS = 120
_TRIAL_US, _TRIAL_SAMPLES = 3_000, 3
_HOPELESS_FACTOR, _HOPELESS_AFTER_US = 1.3, 1_000
_SWITCH_MATTERS_BELOW_US = 5_000  # On an idle H200, a graph starts up to 30 µs later if another ran last.
_RACE_US, _MIN_ROUNDS, _MAX_ROUNDS = 25_000, 5, 15
_DRAWS_POWER_FLOPS_PER_BYTE, _REST_PER_WORK = 100, 2

NO_GRAPH = " (no graph)"
"""Ends the name of a peer that waits for the GPU, and so is timed with its host overhead."""

Outcome = TypeVar("Outcome")


class Host(NamedTuple):
    """What the tuner must know of the machine, without touching the GPU itself."""

    device: Device
    memory: int
    """Of the GPU, in bytes; 0 for the interpreter."""
    versions: Mapping[str, str]
    built_in: frozenset[str]


def describe_host() -> Host:
    device = default_torch_device()
    on_gpu = device.type == "cuda"
    if not on_gpu and not INTERPRETING:
        raise RuntimeError(f"there is a GPU, but PyTorch {torch.__version__} cannot use it with this driver")
    versions = {"torch": str(torch.__version__), "triton": triton.__version__, "python": platform.python_version()}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        versions["tilefit"] = importlib.metadata.version("tilefit")
    if on_gpu:
        versions |= {"cuda": str(torch.version.cuda), "timing": SEPARATED}
    memory = torch.cuda.get_device_properties(device).total_memory if on_gpu else 0
    return Host(identify(device), memory, versions, frozenset(KERNELS))


class RaceTimes(NamedTuple):
    candidates: list[Timing]
    peers: dict[str, Timing]
    refused: dict[str, str]


class Measurer(Handler):
    """A candidate is blamed by its position in the request, and a peer by its name."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._built_in = frozenset(KERNELS)
        self._inputs: dict[ProblemRef, Inputs] = {}
        self._seconds: dict[str, float] = defaultdict(float)
        torch.set_grad_enabled(False)
        torch.set_float32_matmul_precision("highest")
        self._device = default_torch_device()
        self._on_gpu = self._device.type == "cuda"
        self._memory = torch.cuda.get_device_properties(self._device).total_memory if self._on_gpu else 0

    @functools.cached_property
    def _timer(self) -> WallTimer:
        return GraphTimer(self._device) if self._on_gpu else WallTimer()

    def describe(self) -> Host:
        return describe_host()._replace(built_in=self._built_in)

    def warm_up(self) -> None:
        """Starts CUDA, cuBLAS and Triton's driver, which runs gcc if its cache is empty, ahead of the first trial."""
        if self._on_gpu:
            self._timer.wait()
            matrix = torch.randn(64, 64, device=self._device)
            torch.mm(matrix, matrix)
            triton.runtime.driver.active.get_current_device()

    def ceilings(self, units: Collection[str]) -> dict[str, float]:
        return measure_ceilings(self._timer, self._device, units) if self._on_gpu else {}

    def start_engine(self, engine: str) -> str:
        """Imports the engine whose `Engine` is at `module:name`, and returns its version."""
        self.announce(None, EngineKernel.load_seconds)
        with self._spending("importing the engine"), refusing("importing it"):
            return pkgutil.resolve_name(engine).start()

    def prepare(self, ref: ProblemRef) -> None:
        self._inputs_of(ref)

    def release(self, ref: ProblemRef) -> dict[str, float]:
        """Drops a problem's inputs, and says where the time went since it was last asked."""
        self._inputs.pop(ref, None)
        self._timer.trim()
        spent, self._seconds = self._seconds, defaultdict(float)
        return spent

    def release_all(self) -> None:
        """Also gives all idle memory back, for a GPU that a program is using."""
        self._inputs.clear()
        self._timer.trim(idle_share=0)

    def trial(self, ref: ProblemRef, candidate: Candidate, best_us: float, seconds: float) -> float:
        """A quick time, in µs, of a candidate that matches the reference."""
        return self._on_undamaged_inputs(ref, lambda: self._trial(ref, candidate, best_us, seconds))

    def race(
        self,
        ref: ProblemRef,
        candidates: Sequence[Candidate],
        peers: Mapping[str, Candidate],
        one_by_one: bool,
        seconds: float,
    ) -> RaceTimes:
        """Checks the candidates, then times them and the peers in interleaved rounds. A peer that fails is left out.

        Replays that are queued together are the least noisy. `one_by_one` starts each on an idle GPU, as the
        suite's peers were recorded, and knows which one crashed.
        """
        return self._on_undamaged_inputs(ref, lambda: self._race(ref, candidates, peers, one_by_one, seconds))

    def survived(self) -> bool:
        try:
            self._timer.recover()
        except RuntimeError:
            return False
        return True

    def _on_undamaged_inputs(self, ref: ProblemRef, measure: Callable[[], Outcome]) -> Outcome:
        was_used = self._inputs_of(ref).used
        try:
            return measure()
        except WrongResult:
            if not was_used:
                raise
        # An earlier candidate may have damaged the inputs, which have now been dropped.
        return measure()

    def _race(
        self,
        ref: ProblemRef,
        candidates: Sequence[Candidate],
        peers: Mapping[str, Candidate],
        one_by_one: bool,
        seconds: float,
    ) -> RaceTimes:
        inputs = self._inputs_of(ref)
        all_loaded = [self._load(inputs, number, candidate) for number, candidate in enumerate(candidates)]
        with self._spending("final races"):
            replays: dict[int | str, Replay] = {}
            refused = {}
            for number, loaded in enumerate(all_loaded):
                self.announce(number, seconds)
                replays[number] = self._checked_replay(ref, loaded)
            for name, peer in peers.items():
                self.announce(name, peer.load_seconds)
                try:
                    replays.update(self._peer_replay(inputs, name, peer))
                except Exception as error:
                    if not self.survived():
                        raise
                    refused[name] = reason_of(error)
            draws_power = self._on_gpu and inputs.cost.flops > _DRAWS_POWER_FLOPS_PER_BYTE * inputs.cost.bytes
            timings = self._interleave(replays, one_by_one, _REST_PER_WORK if draws_power else 0, seconds)
        peer_timings = {name: timing for name, timing in timings.items() if isinstance(name, str)}
        return RaceTimes([timings[number] for number in range(len(candidates))], peer_timings, refused)

    def _inputs_of(self, ref: ProblemRef) -> Inputs:
        if ref not in self._inputs:
            self.announce(None, _SETUP_SECONDS)
            timer = self._timer  # It picks the stream that everything runs on.
            with self._spending("inputs and references"):
                kernel, problem = ref.open()
                kernel = restricted_to(ref.engine, kernel) if ref.engine else kernel
                self._inputs[ref] = Inputs(kernel, problem, self._device, self._memory)
                timer.wait()
        return self._inputs[ref]

    def _load(self, inputs: Inputs, number: int, candidate: Candidate) -> Loaded:
        self.announce(number, candidate.load_seconds)
        with self._spending("loading binaries"):
            return candidate.load(inputs)

    def _trial(self, ref: ProblemRef, candidate: Candidate, best_us: float, seconds: float) -> float:
        inputs = self._inputs_of(ref)
        loaded = self._load(inputs, 0, candidate)
        self.announce(0, seconds)
        with self._spending("checking"):
            us = self._check(ref, loaded, Replay(loaded.calls[0], 1))
        if not self._on_gpu:
            return us
        with self._spending("timing"):
            replay = self._timer.record(loaded.calls, rough_us(inputs.cost))
            (us,) = self._timer.sample([replay])
            if us * replay.calls < _HOPELESS_AFTER_US or us < best_us * _HOPELESS_FACTOR:
                count = min(max(int(_TRIAL_US / (us * replay.calls)), 1), _TRIAL_SAMPLES)
                us = statistics.median_low(self._timer.sample([replay] * count))
            self._timer.recover()
        return us

    def _check(self, ref: ProblemRef, loaded: Loaded, replay: Replay) -> float:
        if loaded.check is None:
            raise WrongResult("its outputs cannot be checked")
        self._inputs[ref].used = True
        loaded.check.reset()
        (us,) = self._timer.sample([replay])
        if fault := loaded.check.fault():
            del self._inputs[ref]
            self._timer.recover()
            raise WrongResult(fault)
        return us

    def _checked_replay(self, ref: ProblemRef, loaded: Loaded) -> Replay:
        """Checks what will be timed, after an earlier launch: that shows state left behind and overlaps that race."""
        inputs = self._inputs[ref]
        once = Replay(loaded.calls[0], 1)
        once.run()
        replay = self._timer.record(loaded.calls, rough_us(inputs.cost))
        if self._on_gpu:
            replay.run()  # A graph has counters of its own, which the launch above did not touch.
        self._check(ref, loaded, once if inputs.kernel.in_place else replay)
        return replay

    def _peer_replay(self, inputs: Inputs, name: str, peer: Candidate) -> dict[int | str, Replay]:
        calls, check = peer.load(inputs)
        calls[0]()
        self._timer.wait()
        if self._timer.can_record(calls[0]):
            self._timer.wait()
            (us,) = self._timer.sample([Replay(calls[0], 1)])
            replay = self._timer.record(calls, max(us / 2, rough_us(inputs.cost)))
        else:
            name, replay = f"{name}{NO_GRAPH}", Replay.plain(calls[:2])
        if check:
            check.reset()
            replay.run()
            if fault := check.fault():
                raise WrongResult(fault)
        return {name: replay}

    def _interleave(
        self, replays: Mapping[int | str, Replay], one_by_one: bool, rest: float, seconds: float
    ) -> dict[int | str, Timing]:
        def sample(order: list[int | str]) -> list[float]:
            if not one_by_one:
                self.announce(None, seconds * len(replays))
                return self._timer.sample([replays[name] for name in order])
            samples = []
            for name in order:
                self.announce(name, seconds)
                samples.append(self._sample_alone(replays[name], rest))
            return samples

        names = list(replays)
        first = sample(names)
        round_us = sum(us * replays[name].calls for name, us in zip(names, first, strict=True))
        # A first replay is slow by a few tens of µs, which a long round does not notice.
        is_long = round_us > _RACE_US
        samples = {name: [us] if is_long else [] for name, us in zip(names, first, strict=True)}
        rounds = 2 if is_long else min(max(int(_RACE_US / round_us), _MIN_ROUNDS), _MAX_ROUNDS)
        order = in_rounds(names, rounds)
        for name, us in zip(order, sample(order), strict=True):
            samples[name].append(us)
        return dict(zip(names, Timing.of_rounds(list(samples.values())), strict=True))

    def _sample_alone(self, replay: Replay, rest: float) -> float:
        """Then idles `rest` times as long, or the power limit would lower the clock for this problem and the next."""
        began = time.perf_counter()
        (us,) = self._timer.sample([replay])
        if self._on_gpu and us * replay.calls < _SWITCH_MATTERS_BELOW_US:
            (us,) = self._timer.sample([replay])
        if rest:
            time.sleep(rest * (time.perf_counter() - began))
        return us

    @contextlib.contextmanager
    def _spending(self, activity: str) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self._seconds[activity] += time.perf_counter() - began
