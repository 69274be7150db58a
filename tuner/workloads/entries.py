"""The jobs that a list's entries stand for, whichever file they came from."""

import difflib
import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from tilefit.kernels.core.registry import KERNELS, OPERATORS, Target, find

from ..parsing.documents import unique_keys
from ..parsing.values import (
    CUT_NUMBER,
    THOUSANDS,
    ambiguous,
    as_list,
    parse_words,
    powers_of_two,
    require_plain_list,
    shown,
)
from .jobs import Job, crossed, merged, require_few

_SYNONYMS = {
    **dict.fromkeys(("operator", "operation", "op_name"), "op"),
    **dict.fromkeys(("calls", "launches", "counts", "frequency", "weight"), "count"),
    **dict.fromkeys(("tokens", "batch_size"), "m"),
}
_OWN_KEYS = {"op", "kernel", "problem", "count", "missed", "alternative"}
_REMARKS = {"name", "layer", "layers", "model", "note", "notes", "comment", "comments", "description"}

_logger = logging.getLogger(__name__)


class Entry(NamedTuple):
    place: str
    op: str | None
    """The operator under which the file lists it."""
    written: Any
    key_places: Mapping[str, str] = {}
    """Where its keys are, if it has several lines."""


def unwrapped(document: Any) -> list[tuple[str | None, Any]]:
    """The entries of a list, of a mapping that holds one such list, or of a mapping from operators to entries."""

    def listed(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    if isinstance(document, dict):
        if any(_operator_name(key) in OPERATORS for key in document):
            return [(op, entry) for op, entries in document.items() for entry in listed(entries)]
        lists = [value for value in document.values() if isinstance(value, list)]
        if len(lists) == 1 and known_columns().isdisjoint(column_of(str(key)) for key in document):
            if others := [key for key, value in document.items() if value is not lists[0] and key not in _REMARKS]:
                _logger.warning(f"ignoring {shown(others)} in the workload: only its list is read")
            document = lists[0]
    return [(None, entry) for entry in listed(document)]


def listed_jobs(entries: Iterable[Entry], default: Target | None) -> list[Job]:
    # A log may have a row for every call, so equal entries are read once.
    distinct: dict[str, Entry] = {}
    repeats: Counter[str] = Counter()
    for entry in entries:
        distinct.setdefault(spelling := repr((entry.op, entry.written)), entry)
        repeats[spelling] += 1
        require_few(len(distinct))

    jobs: list[Job] = []
    ignored: set[str] = set()
    for spelling, entry in distinct.items():
        try:
            jobs += (replace(job, count=job.count * repeats[spelling]) for job in _jobs_of(entry, default, ignored))
            require_few(len(jobs))
        except ValueError as error:
            subject = str(error).partition(" ")[0]  # A message about one key starts with it.
            raise ValueError(f"{entry.key_places.get(subject, entry.place)}: {error}") from None
    if ignored:
        _logger.warning(f"ignoring {shown(sorted(ignored))} in the workload: no operator has such a key")
    return merged(jobs)


def _jobs_of(entry: Entry, default: Target | None, ignored: set[str]) -> list[Job]:
    written = entry.written
    if isinstance(written, str):
        op, *rest = written.split() or [""]
        written = _words(written) if entry.op or "=" in op else {"op": op, **_words(" ".join(rest))}
    if not isinstance(written, dict):
        raise ValueError(f"expected an operator and its sizes, got {shown(written)}")
    given = unique_keys([(column_of(str(key)), value) for key, value in written.items() if value not in (None, "")])
    name = given.get("op", entry.op or given.get("kernel"))
    target = default if name is None else find(_operator_name(name))
    if target is None:
        raise ValueError("it names no operator; add `op`, or name one on the command line")

    own = {key.lower() for key in target.kernel.problem._fields}
    problem = given.get("problem", {})
    if not isinstance(problem, str | dict):
        raise ValueError(f"problem must be a mapping or key=value words, got {shown(problem)}")
    fields = {key: value for key, value in given.items() if key in own}
    for key in given.keys() - own - _OWN_KEYS - _REMARKS:
        # Beside a `problem`, as in the output of `bench --json`, other keys are results.
        meant = ["count"] if problem else [*own, "count"]
        if (key in _problem_keys() and not problem) or difflib.get_close_matches(key, meant, cutoff=0.75):
            fields[key] = given[key]  # A slip, which `crossed` reports.
        elif not problem:
            ignored.add(key)
    for key, value in (_words(problem) if isinstance(problem, str) else problem).items():
        if key in fields and [*map(str, as_list(key, fields[key]))] != [*map(str, as_list(key, value))]:
            raise ValueError(f"{key} is {shown(value)} in problem, but {shown(fields[key])} beside it")
        fields[key] = value
    for key, value in fields.items():
        _require_unambiguous(key, value)
    count = _count(given.get("count", 1))
    jobs = crossed(target, fields, count)
    # A count of 0 takes an entry out, but not one that `shapes` lists for a model's other path.
    return jobs if count or str(given.get("alternative")).lower() == "true" else []


def _words(text: str) -> dict[str, list[str]]:
    fields = parse_words([text])
    for key, values in fields.items():
        if typed := re.search(r",\s*".join(map(re.escape, values)), text):
            require_plain_list(key, typed[0])
    return fields


def _require_unambiguous(key: str, value: Any) -> None:
    if isinstance(value, str):
        if THOUSANDS.fullmatch(text := value.strip()) and (text.count(",") == 1 or not powers_of_two(text)):
            raise ambiguous(key, text)
        require_plain_list(key, text)
    elif isinstance(value, list) and (cut := CUT_NUMBER.search(",".join(map(str, value)))):
        raise ValueError(f"{key}: commas separate values, so write {cut[0]} without one")


def _count(value: Any) -> float:
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if isinstance(value, str) and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", value):
        raise ValueError(f"count is {value}, whose '.' may mark thousands or decimals; write plain digits")
    try:
        count = float(str(value))
    except ValueError:
        count = math.nan
    if not 0 <= count < math.inf:
        raise ValueError(f"count must be a number, 0 or more, got {shown(value)}")
    return int(count) if count.is_integer() else count


@lru_cache(1024)
def column_of(title: str) -> str:
    key = re.sub(r"[\s-]+", "_", title.strip("# \t").lower()).removeprefix("problem.")
    return key if key in _problem_keys() else _SYNONYMS.get(key, key)


def known_columns() -> set[str]:
    return _OWN_KEYS | _problem_keys()


def _operator_name(typed: Any) -> str:
    name = str(typed).strip()
    return name if name in OPERATORS or name in KERNELS else name.lower()


def _problem_keys() -> set[str]:
    return {key.lower() for kernel in KERNELS.values() for key in kernel.problem._fields}
