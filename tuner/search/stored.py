"""A search from the database as an Optuna study, for Optuna's own plots and importances."""

from collections.abc import Sequence
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.trial import TrialState

from tilefit.db.location import locate
from tilefit.db.records import Run, SearchLog, recency, words
from tilefit.db.store import readable_stores

from ..results import label
from ..run.devices import named_device
from ..run.request import Request
from .study import quietly


def stored_study(request: Request, device: str | None, run_id: str | None) -> optuna.Study:
    """The latest search: the user's before the shipped and, without a `device`, this machine's before any other's."""
    if (db := request.db) and locate(db).is_missing:
        raise FileNotFoundError(f"there is no database at {locate(db)}")
    if key := request.autotuned_key():
        kernel, problem, name = key.facts, key.problem, f"{key.facts.name} {words(key.problem)}"
    else:
        job = request.job("study")
        kernel, problem, name = job.kernel.facts, job.kernel.stored(job.problem), f"{job.op} {label(job)}"
    found: list[tuple[SearchLog, Run, bool]] = []
    for source, store in readable_stores(db).items():
        searches = store.searches(kernel=kernel.name)
        runs = {run.id: run for run in store.runs() if run.id.startswith(run_id or "")}
        for search in searches:
            is_this = {**kernel.defaults, **search.problem} == problem
            if is_this and search.trials and search.run_id in runs:
                found.append((search, runs[search.run_id], source == "user"))
    wanted = named_device(device, [run.device for _, run, _ in found]) if found else None
    if not (found := [each for each in found if device is None or each[1].device == wanted]):
        where = f" on {device}" * bool(device) + f" in run {run_id}" * bool(run_id)
        raise ValueError(f"no trials are stored for {name}{where}; tune it, with force=True if they were pruned")
    search, run, _ = max(found, key=lambda each: (each[1].device == wanted, each[2], recency(each[1].created)))
    return _as_study(search, name, run)


def _as_study(search: SearchLog, name: str, run: Run) -> optuna.Study:
    configs = [trial.config for trial in search.trials]
    knobs = {
        knob: _distribution([config[knob] for config in configs if knob in config])
        for knob in dict.fromkeys(knob for config in configs for knob in config)
    }
    with quietly():
        study = optuna.create_study(study_name=f"{name} on {run.device.name}", direction="minimize")
    for key, value in {"problem": dict(search.problem), "device": run.device.name, "run_id": run.id}.items():
        study.set_user_attr(key, value)
    for trial in search.trials:
        passed = trial.status == "ok" and trial.us is not None
        study.add_trial(
            optuna.trial.create_trial(
                state=TrialState.COMPLETE if passed else TrialState.FAIL,
                value=trial.us if passed else None,
                params=dict(trial.config),
                distributions={knob: knobs[knob] for knob in trial.config},
                user_attrs={"status": trial.status, "reason": trial.reason},
            )
        )
    return study


def _distribution(values: Sequence[Any]) -> BaseDistribution:
    """Sizes mostly double from one value to the next, so they get a logarithmic axis."""
    if all(type(value) is int for value in values):
        return IntDistribution(min(values), max(values), log=min(values) > 0 and max(values) >= 4 * min(values))
    return CategoricalDistribution(list(dict.fromkeys(values)))
