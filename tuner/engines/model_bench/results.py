"""From readings to each batch's result, and to the records that are stored."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tilefit.db.records import WHOLE_MODEL, Benchmark, Cost, Run

from .batches import Batch
from .config import Model
from .engines import PLUGIN, STOCK
from .measure import Readings, timed_by_graphs
from .trace import part_times

LEAST_CORRELATION = 0.98
"""Right kernels round differently, and correlate above 0.99. Under this, an arm computes something else."""

_LISTED_KERNELS, _NAME_LENGTH = 30, 120


@dataclass(frozen=True, kw_only=True)
class ArmResult:
    """Times are medians, in µs a step, and a spread is half the interquartile range."""

    us: float
    spread: float
    wall_us: float
    wall_spread: float
    logprob_correlation: float | None
    """With the stock arm's. None if either's are not all finite."""
    parts: dict[str, float]
    kernels: dict[str, float]
    """The slowest ones."""

    @property
    def agrees(self) -> bool:
        return (self.logprob_correlation or 0) >= LEAST_CORRELATION


@dataclass(frozen=True, kw_only=True)
class BatchResult:
    """`us` is the GPU's time for a step with the plugin, and `stock_us` that of vLLM's fastest arm, `stock_arm`."""

    model: str
    layers: int
    phase: str
    tokens: int
    sequences: int
    prompt_length: int
    stock_arm: str
    stock_us: float
    us: float
    ratio: float
    stock_wall_us: float
    wall_us: float
    wall_ratio: float
    logprob_correlation: float | None
    arms: dict[str, ArmResult]
    device: str
    run_id: str


def result_of(model: Model, batch: Batch, readings: Mapping[str, Readings], run: Run) -> BatchResult:
    by_graph = timed_by_graphs(readings.values())
    arms = {arm: _arm_result(each, readings[STOCK].logprobs, by_graph) for arm, each in readings.items()}
    ours = arms[PLUGIN]
    # A backend that computes something else sets no time to beat.
    theirs = {arm: each for arm, each in arms.items() if arm == STOCK or (arm != PLUGIN and each.agrees)}
    fastest = min(theirs, key=lambda arm: theirs[arm].us)
    stock_wall_us = min(each.wall_us for each in theirs.values())
    return BatchResult(
        model=model.name,
        layers=model.layers,
        phase=batch.phase,
        tokens=batch.tokens,
        sequences=batch.sequences,
        prompt_length=batch.length,
        stock_arm=fastest,
        stock_us=theirs[fastest].us,
        us=ours.us,
        ratio=theirs[fastest].us / ours.us,
        stock_wall_us=stock_wall_us,
        wall_us=ours.wall_us,
        wall_ratio=stock_wall_us / ours.wall_us,
        logprob_correlation=ours.logprob_correlation,
        arms=arms,
        device=run.device.name,
        run_id=run.id,
    )


def benchmarks_of(result: BatchResult) -> Iterator[Benchmark]:
    """GPU times. Wall times follow the host's load, which `compare` would take for a change."""
    if not result.arms[PLUGIN].agrees:
        return
    problem = {"model": result.model, "layers": result.layers, "phase": result.phase, "m": result.tokens}
    for arm, each in result.arms.items():
        if each.agrees:
            yield Benchmark(
                run_id=result.run_id,
                op=WHOLE_MODEL,
                kernel=WHOLE_MODEL,
                problem=problem,
                role="tuned" if arm == PLUGIN else "peer",
                name=arm,
                config=None,
                us=each.us,
                spread=each.spread,
                cost=Cost(0),
            )


def _arm_result(readings: Readings, stock_logprobs: Sequence[float], by_graph: bool) -> ArmResult:
    profiles = sorted(readings.profiles, key=lambda profile: sum(profile.values()))
    graphs = [sample.graph_us or 0 for sample in readings.samples]
    us, spread = _median_and_spread(graphs if by_graph else [sum(profile.values()) for profile in profiles])
    wall_us, wall_spread = _median_and_spread([sample.wall_us for sample in readings.samples])
    typical = profiles[len(profiles) // 2]
    kernels: dict[str, float] = {}
    for name, kernel_us in list(typical.items())[:_LISTED_KERNELS]:
        kernels[name[:_NAME_LENGTH]] = kernels.get(name[:_NAME_LENGTH], 0) + kernel_us
    return ArmResult(
        us=us,
        spread=spread,
        wall_us=wall_us,
        wall_spread=wall_spread,
        logprob_correlation=_correlation(readings.logprobs, stock_logprobs),
        parts=part_times(typical),
        kernels=kernels,
    )


def _median_and_spread(values: Sequence[float]) -> tuple[float, float]:
    low, median, high = np.quantile(values, [0.25, 0.5, 0.75]).tolist()
    return median, (high - low) / 2


def _correlation(first: Sequence[float], second: Sequence[float]) -> float | None:
    with np.errstate(all="ignore"):
        correlation = float(np.corrcoef(first, second)[0, 1])
    return correlation if np.isfinite(correlation) else None
