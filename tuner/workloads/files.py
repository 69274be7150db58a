"""Workload files: recordings, and lists of problems in CSV, JSON or YAML."""

import difflib
import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from tilefit.kernels.core.registry import KERNELS, OPERATORS, Target, find
from tilefit.kernels.traffic import log

from .documents import load_json, load_yaml
from .jobs import Job, crossed, merged, require_few
from .tables import read_table
from .text import MIB, read_text, require_small
from .values import parse_words, positive, shown

_MAX_RECORDING_BYTES = 64 * MIB
_MAX_LIST_BYTES = 8 * MIB
_MAX_RECORDED_BATCH_SIZES = 32
_RECORDING = re.compile(rf'\s*\{{.{{0,100}}"{log.FORMAT}"')

_SYNONYMS = {
    **dict.fromkeys(("operator", "operation", "op_name"), "op"),
    **dict.fromkeys(("calls", "launches", "counts", "frequency", "weight"), "count"),
    **dict.fromkeys(("tokens", "batch_size"), "m"),
}
_OWN_KEYS = {"op", "kernel", "problem", "count", "missed"}
_REMARKS = {"name", "layer", "layers", "model", "note", "notes", "comment", "comments", "description"}

_logger = logging.getLogger(__name__)


def read_workload(path: Path, default: Target | None = None) -> list[Job]:
    """The jobs in a file. Entries that name no operator are for `default`."""
    if not path.exists():
        raise FileNotFoundError(f"the workload {path} does not exist")
    try:
        text = read_text(path, _MAX_RECORDING_BYTES)
        if _RECORDING.match(text):
            jobs = _recorded(text)
        else:
            require_small(len(text), _MAX_LIST_BYTES)
            jobs = _listed(_entries(text, path.suffix.lower()), default)
        if not jobs:
            raise ValueError("it holds no problems")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return jobs


def _recorded(text: str) -> list[Job]:
    header, *rest = filter(str.strip, text.splitlines())
    lines = [line for line in rest if line != header]  # Files that were concatenated repeat it.
    if (version := load_json(header).get("version")) != log.VERSION:
        raise ValueError(f"it is a version {shown(version)} recording, and this tilefit reads version {log.VERSION}")
    shapes: dict[object, list[tuple[int, log.Entry]]] = defaultdict(list)
    readable = list(log.parsed(lines))
    if len(readable) < len(lines):
        _logger.warning(f"passing over {len(lines) - len(readable)} damaged or unfinished lines of the recording")
    for entry in log.summed(readable):
        shape, kernel = dict(entry.problem), find(entry.op).kernel
        batch = kernel.batch or ""
        if all(shape.get(key) != 0 for key in (batch, *kernel.sizes)):  # An empty call has nothing to tune.
            size = positive(batch, shape.pop(batch, 1))
            shapes[entry.op, *shape.items()].append((size, entry))
    entries = [entry for sizes in shapes.values() for entry in _thinned(sizes)]
    require_few(len(entries))
    if (recorded := sum(map(len, shapes.values()))) > len(entries):
        _logger.warning(
            f"keeping {len(entries):,} of {recorded:,} recorded problems; the rest have batch sizes near them"
        )
    jobs: list[Job] = []
    for op, problem, calls, missed in entries:
        try:
            jobs += (replace(job, missed=missed) for job in crossed(find(op), problem, calls))
        except ValueError as error:  # Operators run some odd problems that the tuner cannot make inputs for.
            _logger.warning(f"passing over a recorded problem: {error}")
    return merged(jobs)


def _thinned(sizes: list[tuple[int, log.Entry]]) -> Iterator[log.Entry]:
    """One shape's entries. Prefill has nearly every batch size, so then the commonest stands for each half octave."""
    crowded = len(sizes) > _MAX_RECORDED_BATCH_SIZES
    bands: dict[int, list[log.Entry]] = defaultdict(list)
    for batch, entry in sizes:
        bands[math.ceil(2 * math.log2(batch)) if crowded else batch].append(entry)
    for band in bands.values():
        commonest = max(band, key=lambda entry: entry.calls)
        yield commonest._replace(calls=sum(each.calls for each in band), missed=sum(each.missed for each in band))


def _entries(text: str, suffix: str) -> Iterable[tuple[str, Any]]:
    """Each entry, with words that say where it is."""
    if text.startswith("PK\x03\x04") or suffix in (".xls", ".xlsx", ".ods", ".numbers"):
        raise ValueError("it is a workbook or an archive; save the sheet as CSV")
    if not text.strip():
        return []
    if suffix in (".yaml", ".yml"):
        documents = load_yaml(text)
    elif re.match(r"\s*\{.*\}\s*\n\s*\{", text):
        documents = [load_json(line) for line in text.splitlines() if line.strip()]
    elif suffix == ".json" or (suffix != ".csv" and text.lstrip()[0] in "[{"):
        documents = [load_json(text)]
    else:
        rows = read_table(text, _column, _OWN_KEYS | _problem_keys())
        return ((f"line {line}", row) for line, row in rows)
    entries = (entry for document in documents for entry in _unwrapped(document))
    return ((f"entry {number}", entry) for number, entry in enumerate(entries, 1))


def _unwrapped(document: Any) -> list[Any]:
    """The entries of a list, of a mapping that holds one such list, or of a mapping from operators to entries."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    if any(_operator_name(key) in OPERATORS for key in document):
        return [
            {"op": op, **(entry if isinstance(entry, dict) else {"problem": entry})}
            for op, entries in document.items()
            for entry in (entries if isinstance(entries, list) else [entries])
        ]
    is_entry = {_column(str(key)) for key in document} & (_OWN_KEYS | _problem_keys())
    lists = [value for value in document.values() if isinstance(value, list)]
    return lists[0] if len(lists) == 1 and not is_entry else [document]


def _listed(entries: Iterable[tuple[str, Any]], default: Target | None) -> list[Job]:
    # A log may have a row for every call, so equal entries are read once.
    distinct: dict[str, tuple[str, Any]] = {}
    repeats: Counter[str] = Counter()
    for place, entry in entries:
        distinct.setdefault(spelling := repr(entry), (place, entry))
        repeats[spelling] += 1
        require_few(len(distinct))

    jobs: list[Job] = []
    ignored: set[str] = set()
    for spelling, (place, entry) in distinct.items():
        try:
            jobs += (replace(job, count=job.count * repeats[spelling]) for job in _jobs_of(entry, default, ignored))
            require_few(len(jobs))
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
    if ignored:
        _logger.warning(f"ignoring {shown(sorted(ignored))} in the workload: no operator has such a key")
    return merged(job for job in jobs if job.count)


def _jobs_of(entry: Any, default: Target | None, ignored: set[str]) -> list[Job]:
    if isinstance(entry, str):
        op, _, rest = entry.strip().partition(" ")
        entry = parse_words([entry]) if "=" in op else {"op": op, **parse_words([rest])}
    if not isinstance(entry, dict):
        raise ValueError(f"expected an operator and its sizes, got {shown(entry)}")
    given = {_column(str(key)): value for key, value in entry.items() if value not in (None, "")}
    name = given.get("op", given.get("kernel"))
    target = default if name is None else find(_operator_name(name))
    if target is None:
        raise ValueError("it names no operator; add `op`, or name one on the command line")

    own = {key.lower() for key in target.kernel.problem._fields}
    fields = {key: value for key, value in given.items() if key in own}
    problem = given.get("problem", {})
    if not isinstance(problem, str | dict):
        raise ValueError(f"problem must be a mapping or key=value words, got {shown(problem)}")
    if not problem:  # Beside a `problem`, as in the output of `bench --json`, other keys are results.
        for key in given.keys() - own - _OWN_KEYS - _REMARKS:
            if key in _problem_keys() or difflib.get_close_matches(key, [*own, "count"], cutoff=0.75):
                fields[key] = given[key]  # A slip, which `crossed` reports.
            else:
                ignored.add(key)
    fields |= parse_words([problem]) if isinstance(problem, str) else problem
    return crossed(target, fields, _count(given.get("count", 1)))


def _count(value: Any) -> float:
    text = str(value[0] if isinstance(value, list) and len(value) == 1 else value)
    try:
        count = float(text)
    except ValueError:
        count = math.nan
    if not 0 <= count < math.inf:
        raise ValueError(f"count must be a number, 0 or more, got {shown(value)}")
    return int(count) if count.is_integer() else count


@lru_cache(1024)
def _column(title: str) -> str:
    key = re.sub(r"[\s-]+", "_", title.strip("# \t").lower()).removeprefix("problem.")
    return key if key in _problem_keys() else _SYNONYMS.get(key, key)


def _operator_name(typed: Any) -> str:
    name = str(typed).strip()
    return name if name in OPERATORS or name in KERNELS else name.lower()


def _problem_keys() -> set[str]:
    return {key.lower() for kernel in KERNELS.values() for key in kernel.problem._fields}
