"""`tilefit bench --engine vllm --model M`: runs the model, and prints whether the plugin pays."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict

import typer

from tilefit.db.fallback import FallbackStore
from tilefit.db.location import locate
from tilefit.db.records import Run
from tilefit.tuner.engines import require_installed
from tilefit.tuner.engines.model_bench.batches import DECODE_BATCH_SIZES, batches_of
from tilefit.tuner.engines.model_bench.config import prepare_model
from tilefit.tuner.engines.model_bench.engines import PLUGIN, arms_of
from tilefit.tuner.engines.model_bench.measure import Measurement
from tilefit.tuner.engines.model_bench.results import BatchResult, benchmarks_of, result_of
from tilefit.tuner.run.request import Selectors
from tilefit.tuner.workloads.selection import batch_sizes_of

from .output import microseconds, note, print_json, print_table, print_text, speed_up


def bench_model(
    selectors: Selectors,
    layers: int | None,
    backends: Sequence[str],
    timeout: float | None,
    db: str | None,
    as_json: bool,
) -> None:
    if others := sorted(selectors.given().keys() - {"model", "engine", "batch_sizes", "quant"}):
        raise ValueError(
            f"--{others[0]} does not go with running a model in vLLM, which uses one GPU; cut the model short with "
            "--layers, or name an operator to time its kernels"
        )
    arms, batches = arms_of(backends), batches_of(batch_sizes_of(selectors.batch_sizes) or DECODE_BATCH_SIZES)
    model = prepare_model(selectors.model, layers, selectors.quant)
    require_installed("vllm")
    store = FallbackStore(locate(db))

    host, readings = Measurement(model, batches, db, timeout, note).of(arms)
    run = Run(kind="bench", device=host.device.id, versions=host.versions)
    results = [result_of(model, batch, {arm: readings[batch, arm] for arm in arms}, run) for batch in batches]
    if benchmarks := [each for result in results for each in benchmarks_of(result)]:
        store.add([run, *benchmarks])

    if as_json:
        print_json([asdict(result) for result in results])
    else:
        versions = f"vLLM {host.versions['vllm']} and Triton {host.versions['triton']}"
        print_text(f"{model.name}, {model.layers} layers, on {host.device.name} under {versions}. Times are µs a step.")
        print()
        _print_times(results, arms)
        _print_parts(results)
    if benchmarks and not store.advice:
        note(f"Run {run.id} is stored in {store.location}.")
    _exit_on_trouble(results, arms, store.advice)


def _label(result: BatchResult) -> str:
    prefill = f"{result.sequences} × {result.prompt_length:,}"
    return f"{result.phase} {result.sequences if result.phase == 'decode' else prefill}"


def _print_times(results: Sequence[BatchResult], arms: Sequence[str]) -> None:
    headers = ["step", *(f"GPU: {arm}" for arm in arms), "GPU ratio"]
    headers += ["wall: vLLM", f"wall: {PLUGIN}", "wall ratio", "logprob correlation"]
    rows = (
        (
            _label(each),
            *(microseconds(each.arms[arm].us) for arm in arms),
            speed_up(each.stock_us, each.us),
            *(microseconds(each.stock_wall_us), microseconds(each.wall_us), speed_up(each.stock_wall_us, each.wall_us)),
            None if each.logprob_correlation is None else f"{each.logprob_correlation:.4f}",
        )
        for each in results
    )
    print_table(headers, rows, numeric=headers[1:])
    ratios = [each.ratio for each in results]
    print(
        f"\nBy GPU time the plugin is {statistics.geometric_mean(ratios):.2f}× as fast as vLLM's fastest arm in the "
        f"geometric mean, and {min(ratios):.2f}× at worst."
    )


def _print_parts(results: Sequence[BatchResult]) -> None:
    arms = [(result, arm) for result in results for arm in (result.stock_arm, PLUGIN)]
    parts = [part for part in results[0].arms[PLUGIN].parts if any(each.arms[arm].parts[part] for each, arm in arms)]
    rows = (
        (_label(each) if arm != PLUGIN else "", arm, *(microseconds(each.arms[arm].parts[part]) for part in parts))
        for each, arm in arms
    )
    print("\nWhere the GPU's time goes, under the profiler:\n")
    print_table(["step", "arm", *parts], rows, numeric=parts)


def _exit_on_trouble(results: Sequence[BatchResult], arms: Sequence[str], advice: str | None) -> None:
    differing = {arm: [_label(each) for each in results if not each.arms[arm].agrees] for arm in arms}
    for arm, steps in differing.items():
        if steps:
            note(
                f"{'error' if arm == PLUGIN else 'warning'}: the log-probabilities of {arm} are not finite, or differ "
                f"from stock vLLM's, in {', '.join(steps)}. Those times are not stored."
            )
    if advice:
        note(f"error: {advice}")
    if advice or differing[PLUGIN]:
        raise typer.Exit(1)
