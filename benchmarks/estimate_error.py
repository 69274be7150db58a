"""How far `tilefit estimate` is from measured times. It needs no GPU.

Without arguments, it leaves shipped problems out and estimates them from the rest. With a model and the output of
`tilefit bench --engine vllm --model MODEL --json`, it holds the estimate to our kernels' time in vLLM's profile.
"""

import argparse
import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from triton import JITFunction

from tilefit.db.location import SHIPPED
from tilefit.db.lookup import Catalog
from tilefit.db.records import canonical
from tilefit.db.store import Store
from tilefit.kernels.core.device import Device
from tilefit.kernels.core.registry import KERNELS
from tilefit.tuner.estimate import Estimator
from tilefit.tuner.estimate.times import Stored, Times
from tilefit.tuner.run.explanation import launched
from tilefit.tuner.workloads import Job
from tilefit.tuner.workloads.models import DEFAULT_BATCH_SIZES, ForwardPass, phase_of
from tilefit.tuner.workloads.models.layouts import parts_of
from tilefit.tuner.workloads.models.parts import Split
from tilefit.tuner.workloads.models.source import load_config

MODELS = (
    ("deepseek-v3", 8, None, None),
    ("deepseek-v3", 16, None, None),
    ("qwen3-30b-a3b-fp8", 1, None, None),
    *(("qwen3-8b", 1, quant, "vllm") for quant in ("fp8-block", "fp8", "awq")),
    *(("llama-3.1-8b", 1, quant, None) for quant in ("fp8", "int8", "gptq")),
)


def key_of(job: Job) -> tuple[str, str]:
    return job.kernel.name, canonical(job.kernel.stored(job.problem))


def shape_of(job: Job) -> Hashable:
    return job.kernel.name, canonical(job.kernel.stored(job.problem) | {job.kernel.batch or "": 0})


class Shipped:
    """One device's races."""

    def __init__(self, store: Store, device: Device) -> None:
        self.runs = {run.id: run for run in store.runs()}
        self.device = device
        self.races = {
            Job(race.kernel, kernel, kernel.problem(**race.problem)): race
            for race in store.races()
            if race.device == device and (kernel := KERNELS[race.kernel])
        }
        self.us = {key_of(job): race.finalists[0].us for job, race in self.races.items()}

    def estimator(self, likeness: Callable[[Job], Hashable], jobs: Iterable[Job]) -> Callable[[Job], tuple[float, str]]:
        """One that knows no problem like any of `jobs`."""
        left_out = set(map(likeness, jobs))
        kept = [race for job, race in self.races.items() if likeness(job) not in left_out]
        times = Times(Stored(race, self.runs[race.run_id], shipped=True) for race in kept)
        catalog = Catalog.of(kept, shipped=False)
        return lambda job: times.of(job, launched(job, self.device, catalog).config)

    def call_errors(self, fold_of: Callable[[Job], Hashable], source: str) -> Iterator[float]:
        """Leaves each fold out in turn."""
        folds = defaultdict(list)
        for job in self.races:
            folds[fold_of(job)].append(job)
        for jobs in folds.values():
            estimate = self.estimator(fold_of, jobs)
            for job in jobs:
                us, found = estimate(job)
                if found == source:
                    yield us / self.us[key_of(job)] - 1

    def step_errors(self, likeness: Callable[[Job], Hashable], step_by_step: bool) -> Iterator[float]:
        """Leaves out every problem that is like one of a step's, or of the whole model's."""
        for model, tp, quant, engine in MODELS:
            forward = ForwardPass(model, Split.of(tp, 1, 1), quant, engine)
            steps = [[job for _, job in forward.calls(size, phase_of(size))] for size in DEFAULT_BATCH_SIZES]
            for group in [[step] for step in steps] if step_by_step else [steps]:
                estimate = self.estimator(likeness, (job for step in group for job in step))
                for step in group:
                    measured = sum(job.count * self.us[key_of(job)] for job in step)
                    yield sum(job.count * estimate(job)[0] for job in step) / measured - 1


def summary(errors: Sequence[float]) -> str:
    sizes = sorted(map(abs, errors))
    median, most = statistics.median(sizes), statistics.quantiles(sizes, n=10)[-1]
    return f"{len(sizes):5}  median {median:5.1%}  nine in ten {most:5.1%}  worst {sizes[-1]:6.1%}"


def leave_out() -> None:
    store = Store(SHIPPED, read_only=True)
    for device in store.devices():
        shipped = Shipped(store, Device(*device))
        print(device.name)
        for name, errors in {
            "borrowed calls": shipped.call_errors(lambda job: job.batch, "borrowed"),
            "borrowed steps": shipped.step_errors(key_of, step_by_step=True),
            "estimated calls": shipped.call_errors(shape_of, "estimated"),
            "estimated steps": shipped.step_errors(shape_of, step_by_step=False),
        }.items():
            print(f"  {name:16}{summary(list(errors))}")


def our_time(profile: Mapping[str, float]) -> float:
    """Products are named `tilefit_*`. Other names must match whole, since some of vLLM's start like our helpers'."""
    modules = [module for name, module in sys.modules.items() if name.startswith("tilefit.kernels.")]
    jitted = {each.__name__ for module in modules for each in vars(module).values() if isinstance(each, JITFunction)}
    return sum(us for name, us in profile.items() if name.startswith("tilefit_") or name in jitted)


def against_engine(model: str, quant: str | None, benched: Path) -> None:
    config = load_config(model, with_format=False)
    layers = len(parts_of(config, Split.of(1, 1, 1)))
    estimator = Estimator()
    print("µs a layer, for a model whose layers are all alike. The last column is what profiling adds to a whole step.")
    print(f"{'step':14}{'estimate':>10}{'in vLLM':>10}{'error':>8}{'of layer':>10}{'profiling':>11}")
    for result in json.loads(benched.read_text()):
        phase, tokens, arm = result["phase"], result["tokens"], result["arms"]["tilefit"]
        options = {"batch_sizes": [tokens], "phase": phase, "quant": quant, "engine": "vllm"}
        estimated = estimator.estimate(model, result["device"], **options)[0]["us"] / layers
        ours, profiled = our_time(arm["kernels"]), sum(arm["parts"].values())
        measured = ours / result["layers"]
        print(
            f"{phase:8}{tokens:6}{estimated:10.1f}{measured:10.1f}{estimated / measured - 1:+8.1%}"
            f"{ours / profiled:10.0%}{profiled / arm['us'] - 1:+11.1%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", nargs=2, metavar=("MODEL", "BENCH.json"))
    parser.add_argument("--quant")
    options = parser.parse_args()
    if options.against:
        against_engine(options.against[0], options.quant, Path(options.against[1]))
    else:
        leave_out()


if __name__ == "__main__":
    main()
