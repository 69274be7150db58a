"""A user's configs, as Triton takes them and as the database stores them."""

import enum
import itertools
import math
import numbers
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import triton
import triton.language as tl

from tilefit.db.records import Fields

MAX_CONFIGS = 100_000
LAUNCH_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "ir_override")
DEFAULT_OPTIONS = triton.Config({}).all_kwargs()

Knobs = Mapping[str, Sequence[Any]] | Sequence[triton.Config]
Key = frozenset[tuple[str, Any]]
"""The items of a stored config, without its variant."""


@dataclass(frozen=True)
class UserConfig:
    key: Key
    stored: Fields = field(compare=False)
    values: Fields = field(compare=False)
    """What `valid` and the wrapper read. A knob that only other configs set is None."""
    keywords: Fields = field(compare=False)
    """What a launch passes."""
    source: triton.Config = field(compare=False)


def by_key(configs: Iterable[triton.Config], names: Collection[str]) -> dict[Key, UserConfig]:
    """The distinct configs, in order. `names` are the kernel's knobs."""
    distinct: dict[Key, UserConfig] = {}
    for config in configs:
        keywords = without_defaults(config.all_kwargs(), names)
        values = dict.fromkeys(names) | keywords
        stored = {name: as_stored(value) for name, value in values.items()}
        key = frozenset(stored.items())
        distinct.setdefault(key, UserConfig(key, stored, values, keywords, config))
    return distinct


def without_defaults(keywords: Fields, names: Collection[str]) -> dict[str, Any]:
    """Drops the options that every `triton.Config` has, unless they are knobs or differ from Triton's defaults."""
    return {
        name: value
        for name, value in keywords.items()
        if name in names or name not in DEFAULT_OPTIONS or value != DEFAULT_OPTIONS[name]
    }


def as_stored(value: Any) -> Any:
    """A number, a string or None as it is, and anything else by a name that is the same in every process."""
    if isinstance(value, tl.constexpr):
        return as_stored(value.value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, numbers.Real):  # NumPy's, which JSON does not take.
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, tuple):
        return f"({','.join(str(as_stored(each)) for each in value)})"
    name = getattr(getattr(value, "fn", value), "__name__", None) or str(value)
    if " at 0x" in name:
        raise TypeError(f"a knob's values are stored by name, but {name} has none; give its class a __repr__")
    return name


def read_knobs(knobs: Knobs) -> tuple[list[triton.Config], dict[str, list[Any]]]:
    """The configs, likeliest first, and each knob's stored values in the order of their size."""
    if isinstance(knobs, Mapping):
        axes = {name: _axis(name, values) for name, values in knobs.items()}
        configs = _crossed(axes)
    else:
        configs = list(knobs)
        axes = _listed(configs)
    return configs, {name: sorted(_by_name(name, values), key=_order) for name, values in axes.items()}


def _axis(name: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable) or not (axis := list(values)):
        raise ValueError(f"the knob {name} must have a list of values, got {values!r}")
    return list(_by_name(name, axis).values())


def _crossed(axes: Mapping[str, Sequence[Any]]) -> list[triton.Config]:
    lengths = list(map(len, axes.values()))
    if (count := math.prod(lengths)) > MAX_CONFIGS:
        raise ValueError(f"the knobs make {count:,} configs, above the limit of {MAX_CONFIGS:,}")
    # The middle of each list is a safer guess than an end, so configs are ordered by their distance from it.
    spots = sorted(
        itertools.product(*map(range, lengths)),
        key=lambda spot: sum(abs(index - (length - 1) // 2) for index, length in zip(spot, lengths, strict=True)),
    )
    configs = []
    for spot in spots:
        kwargs = {name: axis[index] for (name, axis), index in zip(axes.items(), spot, strict=True)}
        options = {name: kwargs.pop(name) for name in LAUNCH_OPTIONS if name in kwargs}
        configs.append(triton.Config(kwargs, **options))
    return configs


def _listed(configs: Sequence[triton.Config]) -> dict[str, list[Any]]:
    for config in configs:
        if not isinstance(config, triton.Config):
            raise TypeError(f"a list of knobs must hold triton.Config, got {config!r}")
    rows = [config.all_kwargs() for config in configs]
    names = list(dict.fromkeys(name for row in rows for name in row))
    if all(row.get("num_ctas", 1) == 1 for row in rows):
        names = [name for name in names if name != "num_ctas"]
    return {name: [row.get(name) for row in rows] for name in names}


def _by_name(knob: str, values: Iterable[Any]) -> dict[Any, Any]:
    named: dict[Any, Any] = {}
    for value in values:
        first = named.setdefault(name := as_stored(value), value)
        if first is not value and first != value:
            raise ValueError(f"two values of the knob {knob} would both be stored as {name}; rename one")
    return named


def _order(value: Any) -> tuple[int, Any]:
    return (0, value) if isinstance(value, int | float) else (1, str(value))
