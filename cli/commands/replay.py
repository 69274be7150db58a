"""`tilefit replay`."""

import statistics
from pathlib import Path
from typing import Annotated

import typer

from tilefit.db.records import words
from tilefit.tuner.settings import Settings

from ..options import AsJson, Sampler, Seed, Trials
from ..output import note, print_json, print_table


def replay(
    file: Annotated[Path, typer.Argument(metavar="FILE.csv", help="Columns `problem.*`, `knob.*` and `us`.")],
    trials: Trials = 40,
    sampler: Sampler = Settings.sampler,
    seed: Seed = Settings.seed,
    as_json: AsJson = False,
) -> None:
    """Run the search on recorded timings, and show how close it comes to each optimum."""
    from tilefit.tuner.search import replay as replaying
    from tilefit.tuner.search.recording import read_recording

    results = list(replaying.replay(read_recording(file), trials=trials, sampler=sampler, seed=seed))
    if as_json:
        print_json([result._asdict() for result in results])
    else:
        headers = "problem", "regret", "µs", "optimum", "measured", "config"
        rows = (
            (
                words(each.problem),
                each.regret and f"{each.regret:.3f}",
                each.us and f"{each.us:.2f}",
                each.optimum_us and f"{each.optimum_us:.2f}",
                f"{each.measured} of {each.configs}",
                each.config and words(each.config),
            )
            for each in results
        )
        print_table(headers, rows, numeric=headers[1:-1])
    regrets = [result.regret for result in results if result.regret is not None]
    if regrets:
        note(f"Regret: {statistics.geometric_mean(regrets):.4f} in geometric mean, {max(regrets):.3f} at worst.")
    if unsolved := len(results) - len(regrets):
        note(f"No working config was found for {unsolved} of {len(results)} problems.")
