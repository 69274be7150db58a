"""Rebuilds this GPU's rows of the shipped database. Run it again after an interruption, and it goes on from there."""

import argparse
import sys
from pathlib import Path

from tilefit.db.distill import distill
from tilefit.db.fallback import FallbackStore
from tilefit.db.location import SHIPPED, locate
from tilefit.db.preference import preferred
from tilefit.db.records import WHOLE_MODEL, Benchmark, Race, canonical
from tilefit.db.store import Store
from tilefit.kernels.core.device import Device
from tilefit.kernels.core.registry import KERNELS
from tilefit.tuner.engines.peers import ENGINES
from tilefit.tuner.results import Result, troubles
from tilefit.tuner.run.priors import Priors
from tilefit.tuner.run.session import Session, race_key
from tilefit.tuner.settings import Settings
from tilefit.tuner.workloads import Job, select, suite
from tilefit.tuner.workloads.shipped import SHIPPED_MODELS


def wanted() -> list[Job]:
    usual = [Job(kernel.name, kernel, problem) for kernel in KERNELS.values() for problem in kernel.usual]
    in_vllm = [job for model in SHIPPED_MODELS if "engine" in model for job in select(**model)]
    models = [job for model in SHIPPED_MODELS if "engine" not in model for job in select(**model)]
    return [*(entry.job for entry in suite.entries()), *in_vllm, *usual, *models]


def shown_with_trials() -> list[Job]:
    """The problems whose whole search is shipped, so that a fresh install has searches to look at."""
    return [entry.job for entry in suite.entries() if getattr(entry.job.problem, "m", 0) == 16]


def measure(working: Path, trials: int, engine: str | None, recheck: bool) -> list[str]:
    """Returns what went wrong."""
    store = FallbackStore(locate(working))
    entries = suite.entries()
    jobs = [entry.job for entry in entries]
    with Session() as session:
        if session.device.interprets:
            sys.exit("The shipped database holds GPU times, and there is no GPU here.")
        if engine:
            session.check_engine(engine)
        searched, raced = jobs, wanted()
        if recheck:
            priors = Priors(store.catalog(), session.device)
            raced = [job for job in raced if not (own := priors.own(job)) or own.stale or is_outdated(own.race)]
            searched = [job for job in shown_with_trials() if job in raced]
        results: list[Result] = list(session.tune(searched, store, Settings(trials=2 * trials)))
        for done, result in enumerate(session.tune(raced, store, Settings(trials=trials, recheck=recheck)), 1):
            results.append(result)
            if done % 100 == 0:
                print(f"{done} problems", file=sys.stderr)
        if engine or not recheck:
            results += session.bench(jobs, store, suite.recorded_times(entries, session.device), engine=engine)
    return troubles(results, store.advice)


def is_outdated(race: Race) -> bool:
    """Whether any finalist's source has changed. A launch may fall back on one that did not win."""
    fingerprints = KERNELS[race.kernel].facts.fingerprints
    return any(each.fingerprint != fingerprints.get(str(each.config["variant"])) for each in race.finalists)


def is_current(record: Race | Benchmark) -> bool:
    """Whether the present kernels take every finalist as it is stored."""
    kernel = KERNELS.get(record.kernel)
    if isinstance(record, Benchmark):
        return kernel is not None or record.kernel == WHOLE_MODEL
    if kernel is None:
        return False
    problem, device = kernel.problem(**record.problem), Device(*record.device)
    return all(kernel.validated(problem, finalist.config, device) for finalist in record.finalists)


def newest_ids(sources: list[Path]) -> set[str]:
    """One race for each problem and card, since every tested Triton runs the same shipped winner."""
    races = [race for source in sources for race in Store(source, read_only=True).races() if is_current(race)]
    facts = {name: kernel.facts for name, kernel in KERNELS.items()}
    return {match.race.id for match in preferred([], races, facts)}


def publish(working: list[Path]) -> None:
    sources = [*([SHIPPED] if SHIPPED.exists() else []), *working]
    newest = newest_ids(sources)
    with_trials = set(map(race_key, shown_with_trials()))
    races = distill(
        sources,
        SHIPPED,
        kernels={name: kernel.facts for name, kernel in KERNELS.items()},
        keep=lambda record: record.id in newest if isinstance(record, Race) else is_current(record),
        benchmarks=True,
        trials_of=lambda race: (race.kernel, canonical(race.problem)) in with_trials,
    )
    print(f"{SHIPPED} holds {len(races)} races in {SHIPPED.stat().st_size / 1e6:.1f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("working", nargs="*", type=Path, default=[Path("build/shipping.sqlite")], help="databases")
    parser.add_argument("--trials", type=int, default=Settings.trials)
    parser.add_argument("--engine", choices=list(ENGINES), help="time its kernels as the suite's peers")
    parser.add_argument(
        "--recheck",
        action="store_true",
        help="only what is stale or missing, starting with its shipped finalists; benchmarks need --engine",
    )
    parser.add_argument("--no-tuning", action="store_true", help="only publish what the working databases hold")
    options = parser.parse_args()
    failed = [] if options.no_tuning else measure(options.working[0], options.trials, options.engine, options.recheck)
    publish(options.working)
    if failed:
        sys.exit("\n".join(failed))


if __name__ == "__main__":
    main()
