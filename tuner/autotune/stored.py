"""A key as someone names it outside its program, where the races alone say which fields it has."""

import gc
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import triton
from triton.runtime import Autotuner

from tilefit.db.autotuned import autotuned_facts, autotuned_kernels
from tilefit.db.location import Where
from tilefit.db.records import Fields, KernelFacts, words
from tilefit.db.store import readable_stores

from .key import kernel_name, source_fingerprint


class StoredKey(NamedTuple):
    facts: KernelFacts
    problem: Fields


def imported_fingerprints() -> dict[str, str]:
    """Of the autotuners in this process. A module may hold its own only inside a wrapper or a closure."""
    found = {}
    for each in gc.get_objects():
        if issubclass(type(each), Autotuner):  # `isinstance` would wake lazy proxies.
            try:
                found[kernel_name(each)] = source_fingerprint(each)
            except TypeError:
                continue  # It is left to Triton, so it has no races.
    return found


def stored_key(name: str, given: Mapping[str, Any], db: Where, imported: Mapping[str, str]) -> StoredKey | None:
    """None unless `name` was tuned under `triton.autotune`. Fields that its races leave in no doubt may be omitted."""
    races = [race for store in readable_stores(db).values() for race in store.races(kernel=name) if race.offered]
    if not races:
        return None
    problem = _completed(name, given, [race.problem for race in races])
    fingerprints = autotuned_kernels(races, triton.__version__, imported)[name].fingerprints
    return StoredKey(autotuned_facts(name, problem, fingerprints, triton.__version__), problem)


def _completed(name: str, given: Mapping[str, Any], stored: Sequence[Fields]) -> Fields:
    fields = dict.fromkeys(field for problem in stored for field in problem)
    if unknown := [field for field in given if field not in fields]:
        raise ValueError(f"{name} has no key {unknown[0]!r}; its keys are {', '.join(fields)}")
    problem = {field: _typed(field, value, stored) for field, value in given.items()}
    alike = [each for each in stored if problem.items() <= each.items()] or stored
    for field in (field for field in fields if field not in problem):
        values = list(dict.fromkeys(each[field] for each in alike if field in each))
        if len(values) > 1:
            choices = " or ".join(words({field: value}) for value in values[:4])
            raise ValueError(f"{name} has races for several values of {field}; give one, as in {choices}")
        if values:
            problem[field] = values[0]
    return {field: problem[field] for field in fields if field in problem}


def _typed(field: str, value: Any, stored: Sequence[Fields]) -> Any:
    values = [problem[field] for problem in stored if field in problem]
    for each in values:
        if str(each) == str(value):
            return each
    try:
        if any(isinstance(each, bool) for each in values):
            return {"true": True, "false": False}[str(value).lower()]
        return int(str(value)) if any(isinstance(each, int) for each in values) else str(value)
    except (KeyError, ValueError):
        raise ValueError(f"{field} must be one value such as {words({field: values[0]})}, got {value!r}") from None
