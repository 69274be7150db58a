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
from tilefit.kernels.core.program import Runner
from tilefit.kernels.core.registry import KERNELS
from tilefit.kernels.core.spec import Config

from ..engines.peers.checked import CheckedCall, EnginePeer, refusing
from ..workers.child import Service, WrongResult, reason_of
from ..workers.pickling import Subject
from .ceilings import measure_ceilings
from .estimates import rough_us
from .inputs import Inputs
from .timers import GraphTimer, Replay, Timing, WallTimer, in_rounds

_SETUP_SECONDS = 120
_ENGINE_SECONDS = 300  # To import an engine, or for one of its kernels to compile itself at first use.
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


class Standings(NamedTuple):
    configs: list[Timing]
    peers: dict[str, Timing]
    refused: dict[str, str]


class Measurer(Service):
    """A config is blamed by its position in the request, and a peer by its name."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._built_in = frozenset(KERNELS)
        self._inputs: dict[Subject, Inputs] = {}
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
        """Starts CUDA, cuBLAS and Triton's driver, which runs gcc if its cache is empty, while the tuner imports."""
        if self._on_gpu:
            self._timer.wait()
            matrix = torch.randn(64, 64, device=self._device)
            torch.mm(matrix, matrix)
            triton.runtime.driver.active.get_current_device()

    def ceilings(self, units: Collection[str]) -> dict[str, float]:
        return measure_ceilings(self._timer, self._device, units) if self._on_gpu else {}

    def start_engine(self, engine: str) -> str:
        """Imports the engine whose `Engine` is at `module:name`, and returns its version."""
        self.announce(None, _ENGINE_SECONDS)
        with self._spending("importing the engine"), refusing("importing it"):
            return pkgutil.resolve_name(engine).start()

    def prepare(self, subject: Subject) -> None:
        self._inputs_of(subject)

    def release(self, subject: Subject) -> dict[str, float]:
        """Drops a problem's inputs, and says where the time went since it was last asked."""
        self._inputs.pop(subject, None)
        self._timer.trim()
        spent, self._seconds = self._seconds, defaultdict(float)
        return spent

    def trial(self, subject: Subject, config: Config, best_us: float, seconds: float) -> float:
        """A quick time, in µs, of a config that matches the reference."""
        return self._on_sound_inputs(subject, lambda: self._trial(subject, config, best_us, seconds))

    def race(
        self, subject: Subject, configs: Sequence[Config], peers: Sequence[str], one_by_one: bool, seconds: float
    ) -> Standings:
        """Checks the configs, then times them and the peers in interleaved rounds.

        Replays that are queued together are the least noisy. `one_by_one` starts each on an idle GPU, as the
        suite's peers were recorded, and knows which one crashed.
        """
        return self._on_sound_inputs(subject, lambda: self._race(subject, configs, peers, one_by_one, seconds))

    def survived(self) -> bool:
        try:
            self._timer.recover()
        except RuntimeError:
            return False
        return True

    def _on_sound_inputs(self, subject: Subject, measure: Callable[[], Outcome]) -> Outcome:
        was_used = self._inputs_of(subject).used
        try:
            return measure()
        except WrongResult:
            if not was_used:
                raise
        # An earlier candidate may have damaged the inputs, which have now been dropped.
        return measure()

    def _race(
        self, subject: Subject, configs: Sequence[Config], peers: Sequence[str], one_by_one: bool, seconds: float
    ) -> Standings:
        inputs = self._inputs_of(subject)
        runners = [self._load(inputs, number, config) for number, config in enumerate(configs)]
        with self._spending("final races"):
            replays: dict[int | str, Replay] = {}
            refused = {}
            for number, runner in enumerate(runners):
                self.announce(number, seconds)
                replays[number] = self._checked_replay(subject, runner)
            for name in peers:
                is_engines = isinstance(inputs.kernel.peers[name], EnginePeer)
                self.announce(name, _ENGINE_SECONDS if is_engines else _SETUP_SECONDS)
                try:
                    replays.update(self._peer_replay(inputs, name))
                except Exception as error:
                    if not self.survived():
                        raise
                    refused[name] = reason_of(error)
            draws_power = self._on_gpu and inputs.cost.flops > _DRAWS_POWER_FLOPS_PER_BYTE * inputs.cost.bytes
            timings = self._interleave(replays, one_by_one, _REST_PER_WORK if draws_power else 0, seconds)
        peer_timings = {name: timing for name, timing in timings.items() if isinstance(name, str)}
        return Standings([timings[number] for number in range(len(configs))], peer_timings, refused)

    def _inputs_of(self, subject: Subject) -> Inputs:
        if subject not in self._inputs:
            self.announce(None, _SETUP_SECONDS)
            timer = self._timer  # It picks the stream that everything runs on.
            with self._spending("inputs and references"):
                self._inputs[subject] = Inputs(*subject.open(), self._device, self._memory)
                timer.wait()
        return self._inputs[subject]

    def _load(self, inputs: Inputs, number: int, config: Config) -> Runner:
        self.announce(number, _SETUP_SECONDS)
        with self._spending("loading binaries"):
            return Runner(inputs.kernel, inputs.problem, inputs.copies[0], config)

    def _trial(self, subject: Subject, config: Config, best_us: float, seconds: float) -> float:
        inputs = self._inputs_of(subject)
        runner = self._load(inputs, 0, config)
        self.announce(0, seconds)
        with self._spending("checking"):
            us = self._check(subject, Replay(functools.partial(runner, inputs.copies[0]), 1))
        if not self._on_gpu:
            return us
        with self._spending("timing"):
            replay = self._record(inputs, runner)
            (us,) = self._timer.sample([replay])
            if us * replay.calls < _HOPELESS_AFTER_US or us < best_us * _HOPELESS_FACTOR:
                count = min(max(int(_TRIAL_US / (us * replay.calls)), 1), _TRIAL_SAMPLES)
                us = statistics.median_low(self._timer.sample([replay] * count))
            self._timer.recover()
        return us

    def _record(self, inputs: Inputs, runner: Runner) -> Replay:
        calls = [functools.partial(runner, args) for args in inputs.copies]
        return self._timer.record(calls, rough_us(inputs.cost))

    def _check(self, subject: Subject, replay: Replay) -> float:
        inputs = self._inputs[subject]
        inputs.used = True
        inputs.expectation.reset()
        (us,) = self._timer.sample([replay])
        if fault := inputs.expectation.fault():
            del self._inputs[subject]
            self._timer.recover()
            raise WrongResult(fault)
        return us

    def _checked_replay(self, subject: Subject, runner: Runner) -> Replay:
        """Checks what will be timed, after an earlier launch: that shows state left behind and overlaps that race."""
        inputs = self._inputs[subject]
        once = Replay(functools.partial(runner, inputs.copies[0]), 1)
        once.run()
        replay = self._record(inputs, runner)
        if self._on_gpu:
            replay.run()  # A graph has counters of its own, which the launch above did not touch.
        self._check(subject, once if inputs.kernel.in_place else replay)
        return replay

    def _peer_replay(self, inputs: Inputs, name: str) -> dict[int | str, Replay]:
        calls = [inputs.kernel.peers[name](inputs.problem, args) for args in inputs.copies]
        calls[0]()
        self._timer.wait()
        if self._timer.can_record(calls[0]):
            self._timer.wait()
            (us,) = self._timer.sample([Replay(calls[0], 1)])
            replay = self._timer.record(calls, max(us / 2, rough_us(inputs.cost)))
        else:
            name, replay = f"{name}{NO_GRAPH}", Replay.plain(calls[:2])
        if isinstance(calls[0], CheckedCall):
            calls[0].check(replay.run)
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
