"""Adds the times of a model's calls up to those of its steps."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tilefit.db.location import Where
from tilefit.db.lookup import Catalog
from tilefit.db.records import Benchmark, Race, recency
from tilefit.db.store import readable_stores
from tilefit.kernels.core.device import INTERPRETER, Device, default_torch_device, identify

from ..run.devices import named_device
from ..run.explanation import launched
from ..workloads import Job
from ..workloads.models import DEFAULT_BATCH_SIZES, ForwardPass, phase_of
from ..workloads.models.parts import Phase, Split
from ..workloads.selection import batch_sizes_of
from .times import Source, Stored, Times

_ALWAYS_LEFT_OUT = "communication", "unfused norms, activations and rotary embeddings", "the host's time"


class Estimator:
    """One reading of the user's database and the shipped one."""

    def __init__(self, db: Where = None, *, shipped: bool | None = None) -> None:
        self._catalog = Catalog(db, shipped=shipped, strict=True)
        results: dict[Device, list[Stored]] = defaultdict(list)
        for source, store in readable_stores(db, shipped).items():
            records: list[Race | Benchmark] = [*store.races(), *store.benchmarks()]
            runs = {run.id: run for run in store.runs()}  # Last, so that a tuner's new records have their runs.
            for record in records:
                if run := runs.get(record.run_id):
                    results[Device(*run.device)].append(Stored(record, run, source == "shipped"))
        self._times = {device: Times(stored) for device, stored in results.items()}
        self._ceilings = {device: _latest_ceilings(stored) for device, stored in results.items()}
        self._call_time = functools.cache(self._uncached_call_time)
        self.devices = sorted(device for device, times in self._times.items() if times)
        """Those that have results. No card's times stand in for another's."""

    def estimate(
        self,
        model: str | Path,
        device: Device | str | None = None,
        *,
        tp: int = 1,
        ep: int = 1,
        dp: int = 1,
        batch_sizes: Sequence[int] | str | None = None,
        quant: str | None = None,
        engine: str | None = None,
        phase: Phase | None = None,
    ) -> list[dict[str, Any]]:
        """One step for each batch size, as `tilefit estimate --json` prints it."""
        sizes = batch_sizes_of(batch_sizes) or DEFAULT_BATCH_SIZES
        forward = ForwardPass(model, Split.of(tp, ep, dp), quant, engine)
        phases = {tokens: phase or phase_of(tokens) for tokens in sizes}
        calls = {tokens: list(forward.calls(tokens, phases[tokens])) for tokens in sizes}
        device = self._device(device, [job for step in calls.values() for _, job in step])
        steps = []
        for tokens in sizes:
            parts = [self._part(layer, job, device) for layer, job in calls[tokens]]
            us, limits = sum(part["us"] for part in parts), [part["limit_us"] for part in parts]
            steps.append(
                {
                    "tokens": tokens,
                    "phase": phases[tokens],
                    "device": device.name,
                    "us": us,
                    "limit_us": None if None in limits else sum(limits),
                    "parts": [part | {"share": part["us"] / us} for part in parts],
                    "left_out": [*forward.left_out, *_ALWAYS_LEFT_OUT],
                }
            )
        return steps

    def _device(self, wanted: Device | str | None, jobs: Sequence[Job]) -> Device:
        if wanted is None:
            wanted = identify(default_torch_device())
            # Without a GPU, the interpreter's times are of interest only to someone who has timed this model in it.
            if wanted.interprets and not any(job in self._times.get(INTERPRETER, ()) for job in jobs):
                wanted = next((each for each in self.devices if not each.interprets), wanted)
        device = named_device(wanted, self.devices) if isinstance(wanted, str) else Device(*wanted)
        if device not in self.devices:
            others = f", or choose --device from {', '.join(each.name for each in self.devices)}" * bool(self.devices)
            raise ValueError(f"there are no results for {device.name}; run `tilefit tune --model` on it{others}")
        return device

    def _part(self, layer: str, job: Job, device: Device) -> dict[str, Any]:
        config, us, source = self._call_time(Job(job.op, job.kernel, job.problem), device)
        limit = job.kernel.cost(job.problem).limit_us(self._ceilings[device])
        peer = self._times[device].peer(job)
        return {
            "layer": layer,
            "op": job.op,
            "kernel": job.kernel.name,
            "problem": job.problem._asdict(),
            "count": job.count,
            "us": us * job.count,
            "limit_us": limit and limit * job.count,
            "peer": peer and peer.name + ", recorded" * (peer.role == "recorded"),
            "peer_us": peer and peer.us * job.count,
            "source": source,
            "config": dict(config),
        }

    def _uncached_call_time(self, job: Job, device: Device) -> tuple[dict[str, Any], float, Source]:
        config = launched(job, device, self._catalog).config
        return config, *self._times[device].of(job, config)


def _latest_ceilings(results: Sequence[Stored]) -> dict[str, float]:
    """A run measures only those that its problems need."""
    runs = sorted({each.run.id: each.run for each in results}.values(), key=lambda run: recency(run.created))
    return {name: limit for run in runs for name, limit in run.ceilings.items() if limit}
