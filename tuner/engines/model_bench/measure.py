"""Takes every arm's readings on every batch."""

import fcntl
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...measure.measurer import Host
from ...measure.timers import in_rounds
from .batches import Batch
from .config import Model
from .engines import PLUGIN, DoesNotFit, cache_folder, engines_for
from .in_vllm import Sample, VllmWorker

_ROUNDS = 5
_START_SECONDS = 1800
_IN_ANY_FORMAT = {"rope_and_cache_kv", "concat_and_cache_kv", "add_rms_norm", "topk_softmax"}
_WHY = "`tilefit shapes --engine vllm` says whether TILEFIT_ENABLE lacks a family"


@dataclass
class Readings:
    """Of one arm on one batch, with an entry for each round."""

    logprobs: list[float]
    samples: list[Sample] = field(default_factory=list)
    profiles: list[dict[str, float]] = field(default_factory=list)


def timed_by_graphs(arms: Iterable[Readings]) -> bool:
    """Unless every step was one CUDA graph, all arms' times come from their profiles."""
    return all(sample.graph_us for each in arms for sample in each.samples)


class Measured(NamedTuple):
    host: Host
    readings: dict[tuple[Batch, str], Readings]


class Measurement(NamedTuple):
    model: Model
    batches: Sequence[Batch]
    db: str | None
    timeout: float | None
    """The seconds that an engine may take to start, or to compile for one batch."""
    note: Callable[[str], None]

    def of(self, arms: Sequence[str]) -> Measured:
        try:
            return self._together(arms)
        except DoesNotFit:
            self.note("The engines do not fit on the GPU together, so each runs alone, and rounds do not interleave.")
        try:
            alone = [self._together([arm]) for arm in arms]
        except DoesNotFit as error:
            size = f"{self.model.name} with {self.model.layers} layers"
            raise DoesNotFit(
                f"{size} does not fit on the GPU; use fewer --layers or smaller --batch-sizes. {error}"
            ) from None
        return Measured(alone[0].host, {key: value for each in alone for key, value in each.readings.items()})

    def _together(self, arms: Sequence[str]) -> Measured:
        # Runs on one machine may start side by side, but none is timed while another is at work.
        with cache_folder().with_suffix(".lock").open("w") as lock, engines_for(self.model, arms) as engines:
            fcntl.flock(lock, fcntl.LOCK_SH)
            self.note(f"Starting vLLM for {', '.join(arms)}. A first start compiles for some minutes.")
            started = engines.start(self.batches, self.db, self.timeout or _START_SECONDS)
            host = started[arms[0]].host
            if host.device.interprets:
                raise ValueError("running a model in vLLM needs an NVIDIA GPU, and none is in use here")
            if PLUGIN in arms:
                for warning in engines.plugin_warnings():
                    self.note(f"warning: {warning}")
                if not started[PLUGIN].operators:
                    raise RuntimeError(f"the plugin left every layer to vLLM; {_WHY}. Its log is {engines.log(PLUGIN)}")
                if started[PLUGIN].operators <= _IN_ANY_FORMAT:
                    self.note(f"warning: the plugin left every product to vLLM; {_WHY}.")
            readings = {
                (batch, arm): Readings(logprobs)
                for batch in self.batches
                for arm, logprobs in engines.call_all(VllmWorker.logprobs, batch).items()
            }
            fcntl.flock(lock, fcntl.LOCK_UN)
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.note(f"Timing on {host.device.name}.")
            for batch in self.batches:
                for arm in in_rounds(arms, _ROUNDS):
                    readings[batch, arm].samples.append(engines.call(arm, VllmWorker.sample, batch))
            for batch in self.batches:
                # Where graphs gave the time, a profile only says where it went.
                is_timed = timed_by_graphs(readings[batch, arm] for arm in arms)
                for arm in in_rounds(arms, 1 if is_timed else _ROUNDS):
                    readings[batch, arm].profiles.append(engines.call(arm, VllmWorker.profile, batch))
        return Measured(host, readings)
