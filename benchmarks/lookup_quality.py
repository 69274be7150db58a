"""How much the config that a launch looks up loses to one tuned for its problem, and how much the heuristic loses.

It tunes, into a scratch database, batch sizes that lie between the shipped ones, and models that are not shipped.
"""

import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tilefit.db.fallback import FallbackStore
from tilefit.db.location import locate
from tilefit.tuner.results import Tuned
from tilefit.tuner.run.session import Session
from tilefit.tuner.workloads import select

BATCH_SIZES = (24, 100, 777)
WORKLOADS = (
    ("deepseek-v3", 8, None),
    ("llama-3.1-8b", 1, "fp8"),
    ("llama-3.1-8b", 1, "gptq"),
    ("qwen2.5-7b", 1, "fp8"),
    ("qwen2.5-7b", 1, "gptq"),
    ("llama-3.3-70b", 8, "int8"),
    ("llama-3.3-70b", 2, "awq"),
    ("kimi-k2", 4, None),
)


def summary(results: Sequence[Tuned], field: str) -> str:
    ratios = [getattr(result, field) / result.us for result in results if result.us and getattr(result, field)]
    return f"{statistics.geometric_mean(ratios):.3f} (worst {max(ratios):.2f})"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Session() as session:
        print(f"{session.device.name}: time over that of a tuned config, in geometric mean")
        for number, (model, tp, quant) in enumerate(WORKLOADS):
            results: list[Tuned] = []
            for size in BATCH_SIZES:  # A database each, so that no lookup finds what this run has tuned.
                store = FallbackStore(locate(Path(folder, f"{number}-{size}.sqlite")))
                results += session.tune(select(model=model, tp=tp, quant=quant, batch_sizes=[size]), store)
            looked_up, heuristic = summary(results, "previous_us"), summary(results, "heuristic_us")
            print(
                f"{model} tp={tp} {quant or ''}: {len(results)} problems, looked up {looked_up}, heuristic {heuristic}"
            )


if __name__ == "__main__":
    main()
