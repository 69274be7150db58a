"""Results as tidy tables. After the fixed columns come `problem.*` and `knob.*`, as in a recording for `replay`."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from tilefit.db.records import BACK_TO_BACK, Benchmark, Cost, DeviceId, Fields, SearchLog, Trial, printable, words

from .configs import Positions, variant_first
from .gaps import Need
from .results import Results, Winner
from .subjects import Subject
from .timings import contests, in_role

Row = dict[str, Any]

_TIME = "datetime64[us, UTC]"
_SUBJECT = dict.fromkeys(("device", "op", "kernel", "problem"), "string")
_RATES = dict.fromkeys(("tb_per_s", "tflop_per_s", "share_of_limit"), "float64")
_OCCASION = {"source": "string", "triton": "string", "created": _TIME, "run_id": "string"}
_WINNERS = {
    **_SUBJECT,
    "config": "string",
    **dict.fromkeys(("us", "spread", "heuristic_us", "speedup"), "float64"),
    **_RATES,
    "stale": "bool",
    **_OCCASION,
    "race_id": "string",
    "timing": "string",
}
_SEARCHES = {**_SUBJECT, **_OCCASION, "search_id": "string"}
_TRIALS = {"number": "int64", "status": "string", "us": "float64", "reason": "string"}
_BENCHMARKS = {
    **_SUBJECT,
    **dict.fromkeys(("role", "name", "config"), "string"),
    **dict.fromkeys(("us", "spread", "speedup"), "float64"),
    **_RATES,
    **_OCCASION,
    "timing": "string",
}
_COVERAGE = {**_SUBJECT, **dict.fromkeys(("status", "detail", "command"), "string")}


def winners(results: Results) -> pd.DataFrame:
    return _frame((_winner_row(results, winner) for winner in results.winners), _WINNERS)


def trials(results: Results) -> pd.DataFrame:
    """Trials are many, and their searches and configs few, so those are tabulated once and repeated."""
    searches = sorted(results.searches, key=lambda search: results.runs[search.run_id].created)
    tried = [trial for search in searches for trial in search.trials]
    configs = Positions()
    used = [configs.of_config(trial.config) for trial in tried]
    owners = [position for position, search in enumerate(searches) for _ in search.trials]
    parts = (
        _frame((_search_row(results, search) for search in searches), _SEARCHES).take(owners),
        _frame(map(_trial_row, tried), _TRIALS),
        _frame(map(_config, configs.as_configs()), {"config": "string"}).take(used),
    )
    table = pd.concat([part.reset_index(drop=True) for part in parts], axis="columns")
    return table[list(dict.fromkeys([*_SUBJECT, *_TRIALS, "config", *_SEARCHES, *table.columns]))]


def benchmarks(results: Results) -> pd.DataFrame:
    rows = (_benchmark_row(results, each, contest) for contest in contests(results.benchmarks) for each in contest)
    return _frame(sorted(rows, key=lambda row: (row["device"], row["created"], row["order"])), _BENCHMARKS)


def coverage(results: Results, needs: Iterable[Need]) -> pd.DataFrame:
    rows = (
        {
            **_subject(results, need.device, need.subject),
            "status": need.status,
            "detail": need.detail,
            "command": need.command(),
        }
        for need in needs
    )
    return _frame(rows, _COVERAGE)


def _winner_row(results: Results, winner: Winner) -> Row:
    race = winner.race
    best = race.finalists[0]
    return {
        **_subject(results, race.device, winner.subject),
        **_config(best.config),
        **_rates(results, race.device, race.cost, best.us),
        "us": best.us,
        "spread": best.spread,
        "heuristic_us": race.heuristic_us,
        "speedup": _ratio(race.heuristic_us, best.us),
        "stale": winner.staleness is not None,
        "source": winner.source,
        "triton": race.triton,
        "created": race.created,
        "run_id": race.run_id,
        "race_id": race.id,
        "timing": results.runs[race.run_id].timing,
    }


def _search_row(results: Results, search: SearchLog) -> Row:
    subject = _subject(results, results.runs[search.run_id].device, results.subject_of(search))
    return {**subject, **_occasion(results, search.run_id, search.id), "search_id": search.id}


def _trial_row(trial: Trial) -> Row:
    return trial._asdict() | {"reason": trial.reason and printable(trial.reason, keep="\r\n\t")}


def _benchmark_row(results: Results, each: Benchmark, contest: list[Benchmark]) -> Row:
    device = results.runs[each.run_id].device
    subject = results.subjects.of(each.kernel, each.problem, each.op)
    ours = in_role(contest, "tuned")
    return {
        **_subject(results, device, subject),
        **(_config(each.config) if each.config else {}),
        **_rates(results, device, each.cost, each.us),
        **_occasion(results, each.run_id, each.id),
        "role": each.role,
        "name": each.name,
        "us": each.us,
        "spread": each.spread,
        "speedup": _ratio(each.us, ours.us if ours else None),
        "timing": BACK_TO_BACK if each.role == "recorded" else results.runs[each.run_id].timing,
        "order": subject.order,
    }


def _subject(results: Results, device: DeviceId, subject: Subject) -> Row:
    fields = _columns("problem", subject.fields)
    name = results.device_name(device)
    return {"device": name, "op": subject.op, "kernel": subject.kernel, "problem": subject.label, **fields}


def _config(config: Fields) -> Row:
    return {"config": words(variant_first(config)), **_columns("knob", config)}


def _columns(prefix: str, fields: Fields) -> Row:
    return {
        printable(f"{prefix}.{name}"): printable(value) if isinstance(value, str) else value
        for name, value in fields.items()
    }


def _rates(results: Results, device: DeviceId, cost: Cost, us: float) -> Row:
    return {
        "tb_per_s": _ratio(cost.bytes / 1e6, us),
        "tflop_per_s": _ratio(cost.flops / 1e6, us),
        "share_of_limit": _ratio(results.limit_us(cost, device), us),
    }


def _occasion(results: Results, run_id: str, record_id: str) -> Row:
    run = results.runs[run_id]
    source = results.sources[record_id]
    return {"source": source, "triton": run.versions.get("triton"), "created": run.created, "run_id": run_id}


def _ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above and below else None


def _frame(rows: Iterable[Row], dtypes: Mapping[str, str]) -> pd.DataFrame:
    """An empty frame has its fixed columns too. Whole numbers stay whole where other kernels leave gaps."""
    table = pd.DataFrame(list(rows), dtype=object)
    fixed = table.reindex(columns=list(dtypes)).astype(dict(dtypes))
    spread = [name for prefix in ("problem.", "knob.") for name in table.columns if name.startswith(prefix)]
    return pd.concat([fixed, table[spread].convert_dtypes()], axis="columns")
