"""Records as table rows and back. Rows are untrusted: decoding checks every value and raises one of `MALFORMED`."""

import functools
import json
import math
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, get_args

from .records import Benchmark, Cost, DeviceId, Fields, Finalist, Race, Run, SearchLog, Status, Trial, canonical

Row = Mapping[str, Any]

MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)

_STATUSES = get_args(Status)


def timestamp(moment: datetime) -> str:
    """Of fixed width and in UTC, so that text order is time order."""
    return moment.astimezone(UTC).isoformat(timespec="microseconds")


def storable(reason: str | None) -> str | None:
    """A reason quotes a compiler or a dying process, and databases refuse NUL and lone surrogates."""
    return reason and reason.replace("\0", "").encode(errors="replace").decode()


def device_key(device: DeviceId) -> str:
    """The same in every database, so that merging renumbers nothing."""
    return f"{device.name}:{device.arch}:{device.sm_count}"


@functools.lru_cache(256)
def device_from(key: str) -> DeviceId:
    name, arch, sm_count = key.rsplit(":", 2)
    device = DeviceId(label(name), int(arch), int(sm_count))
    is_real = bool(name.strip()) and 0 <= device.arch < 2**12 and 0 < device.sm_count < 2**16
    _checked(key, is_real and key == device_key(device), "a device as NAME:ARCHITECTURE:SMS, with at least one SM")
    return device


def fields_from(spelled: str) -> Fields:
    return _fields(json.loads(spelled))


def device_row(device: DeviceId) -> Row:
    return {"id": device_key(device), **device._asdict()}


def run_row(run: Run) -> Row:
    return {
        "id": run.id,
        "kind": run.kind,
        "device_id": device_key(run.device),
        "versions": canonical(run.versions),
        "ceilings": canonical(run.ceilings),
        "created": timestamp(run.created),
    }


def run_from(row: Row) -> Run:
    return Run(
        id=label(row["id"]),
        kind=_one_of(row["kind"], ("tune", "bench")),
        device=device_from(row["device_id"]),
        versions={key: label(value) for key, value in json.loads(row["versions"]).items()},
        ceilings={key: _measure(value) for key, value in json.loads(row["ceilings"]).items()},
        created=_moment(row["created"]),
    )


def race_row(race: Race) -> Row:
    evidence = {"finalists": race.finalists, "heuristic_us": race.heuristic_us, "cost": race.cost}
    return {
        "id": race.id,
        "run_id": race.run_id,
        "kernel": race.kernel,
        "problem": canonical(race.problem),
        "device_id": device_key(race.device),
        "triton": race.triton,
        "evidence": canonical({**evidence, "offered": " ".join(race.offered)} if race.offered else evidence),
        "created": timestamp(race.created),
    }


def race_from(row: Row) -> Race:
    evidence = json.loads(row["evidence"])
    finalists = tuple(
        Finalist(_fields(config), _measure(us), amount(spread), label(fingerprint))
        for config, us, spread, fingerprint in evidence["finalists"]
    )
    if not finalists:
        raise ValueError("a race needs a finalist")
    return Race(
        id=label(row["id"]),
        run_id=label(row["run_id"]),
        kernel=_operator(row["kernel"]),
        problem=_problem(row["problem"]),
        device=device_from(row["device_id"]),
        triton=label(row["triton"]),
        finalists=finalists,
        heuristic_us=None if evidence["heuristic_us"] is None else _measure(evidence["heuristic_us"]),
        cost=_cost(*evidence["cost"]),
        offered=tuple(label(evidence.get("offered", "")).split()),
        created=_moment(row["created"]),
    )


def search_row(search: SearchLog) -> Row:
    return {"id": search.id, "run_id": search.run_id, "kernel": search.kernel, "problem": canonical(search.problem)}


def search_from(row: Row) -> SearchLog:
    return SearchLog(
        id=label(row["id"]),
        run_id=label(row["run_id"]),
        kernel=_operator(row["kernel"]),
        problem=_problem(row["problem"]),
        trials=(),
    )


def trial_row(search_id: str, position: int, trial: Trial) -> Row:
    return {
        **trial._asdict(),
        "search_id": search_id,
        "position": position,
        "config": canonical(trial.config),
        "reason": storable(trial.reason),
    }


_shared_fields = functools.lru_cache(8192)(fields_from)  # A few thousand configs make up a million trials.


def trial_key(row: Row) -> tuple[str, int]:
    return label(row["search_id"]), _count(row["position"])


def trial_from(row: Row) -> Trial:
    us, reason = row["us"], row["reason"]
    return Trial(
        _count(row["number"]),
        dict(_shared_fields(row["config"])),
        _one_of(row["status"], _STATUSES),
        None if us is None else _measure(us),
        None if reason is None else text(reason),
    )


def benchmark_row(benchmark: Benchmark) -> Row:
    return {
        **{key: getattr(benchmark, key) for key in ("id", "run_id", "op", "kernel", "role", "name", "us", "spread")},
        "problem": canonical(benchmark.problem),
        "config": None if benchmark.config is None else canonical(benchmark.config),
        **benchmark.cost._asdict(),
    }


def benchmark_from(row: Row) -> Benchmark:
    return Benchmark(
        id=label(row["id"]),
        run_id=label(row["run_id"]),
        op=_operator(row["op"]),
        kernel=_operator(row["kernel"]),
        problem=_problem(row["problem"]),
        role=_one_of(row["role"], ("tuned", "heuristic", "peer", "recorded")),
        name=label(row["name"]),
        config=None if row["config"] is None else fields_from(row["config"]),
        us=_measure(row["us"]),
        spread=amount(row["spread"]),
        cost=_cost(row["bytes"], row["flops"], row["unit"]),
    )


def _checked(value: Any, holds: bool, expected: str) -> Any:
    if not holds:
        raise ValueError(f"expected {expected}, got {value!r:.60}")
    return value


def text(value: Any) -> Any:
    return _checked(value, isinstance(value, str), "text")


def label(value: Any) -> Any:
    return _checked(value, isinstance(value, str) and value.isprintable(), "printable text")


def _operator(value: Any) -> Any:
    """An operator's or a kernel's name goes into advised commands, where it must not pass for an option."""
    return _checked(value, label(value).strip()[:1] not in ("", "-"), "the name of an operator or a kernel")


def _one_of(value: Any, known: tuple[str, ...]) -> Any:
    return value if value in known else _checked(value, False, " or ".join(known))


def _count(value: Any) -> Any:
    return _checked(value, type(value) is int and 0 <= value < 2**31, "a count")


def amount(value: Any) -> Any:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return _checked(value, is_number and math.isfinite(value) and value >= 0, "a finite number, at least 0")


def _measure(value: Any) -> Any:
    """A time or a rate. Reports divide them by each other, which must not overflow."""
    return _checked(value, amount(value) == 0 or 1e-9 < value < 1e21, "a time or a rate that could be measured")


def _total(value: Any) -> Any:
    return int(_checked(value, amount(value) < 2**63, "a number below 2^63"))


def _fields(value: Any) -> Any:
    is_flat = isinstance(value, dict) and not any(isinstance(each, dict | list) for each in value.values())
    return _checked(value, is_flat, "names with plain values")


def _problem(spelled: str) -> Fields:
    problem = fields_from(spelled)
    for value in problem.values():
        is_plain = isinstance(value, str) or (isinstance(value, int) and abs(value) < 2**64)
        _checked(value, is_plain, "text, a boolean or a 64-bit integer in a problem")
    return problem


def _cost(moved: Any, flops: Any, unit: Any) -> Cost:
    return Cost(_total(moved), _total(flops), label(unit))


def _moment(spelled: str) -> datetime:
    moment = datetime.fromisoformat(spelled)
    return _checked(moment, moment.tzinfo is not None, "a time with its zone").astimezone(UTC)
