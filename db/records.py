"""The values that go into and come out of the database. They are plain data, so reading them needs no SQLAlchemy."""

import json
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, NamedTuple

Fields = Mapping[str, Any]
"""A problem or a config: names mapped to ints, strings and booleans."""

Status = Literal["ok", "wrong", "compile_error", "launch_error", "crash", "timeout"]

INTERPRETER_NAME = "cpu-interpreter"

WHOLE_MODEL = "vllm"
"""What a model's times inside vLLM are stored under, in place of an operator and a kernel."""

TESTED_TRITONS = ("3.6", "3.8", "3.9")
"""The releases under which the GPU tests pass. Our kernels are equally fast on them, so they share shipped winners."""

BACK_TO_BACK, SEPARATED = "back-to-back", "separated"
"""How calls were timed: one straight after another, or with another kernel between them, as in a model."""

CLOCK_SKEW = timedelta(days=1)
"""How far another host's clock may be ahead of this one, a wrong time zone included."""


def canonical(value: object) -> str:
    """The one spelling under which a problem, a config or any other JSON is stored and compared."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), default=dict)


def words(fields: Fields) -> str:
    """A problem or config as the `key=value` words that the command line reads, on one printable line."""
    pairs = (f"{key}={str(value).lower() if isinstance(value, bool) else value}" for key, value in fields.items())
    return printable(" ".join(pairs))


def knobs_of(config: Fields) -> dict[str, Any]:
    return {knob: value for knob, value in config.items() if knob != "variant"}


def printable(text: str, keep: str = "") -> str:
    """With backslash escapes for the characters that a terminal would act on or hide, apart from those in `keep`."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() or each in keep else repr(each)[1:-1] for each in text)


def minor_version(version: str) -> str:
    return ".".join(version.split(".")[:2])


def new_id() -> str:
    return str(uuid.uuid4())


def now() -> datetime:
    return datetime.now(UTC)


def recency(created: datetime) -> tuple[bool, datetime]:
    """Sorts the newest last. A date far in the future is wrong, and counts as older than all others."""
    return created <= now() + CLOCK_SKEW, created


class DeviceId(NamedTuple):
    name: str
    arch: int
    """The compute capability times ten; 0 for the interpreter."""
    sm_count: int


@dataclass(frozen=True, kw_only=True)
class Run:
    """One `tune` or `bench` on one device."""

    kind: Literal["tune", "bench"]
    device: DeviceId
    versions: Mapping[str, str]
    """Of `tilefit`, `torch`, `triton`, `python` and, on a GPU, `cuda` and the `timing` method."""
    ceilings: Mapping[str, float] = field(default_factory=dict)
    """Measured limits: `memory` in bytes/s, `bf16`, `fp8` and `int8` in operations/s, `launch` in µs."""
    id: str = field(default_factory=new_id)
    created: datetime = field(default_factory=now)

    @property
    def timing(self) -> str:
        """Times that were taken by different methods cannot be compared."""
        return self.versions.get("timing", BACK_TO_BACK)


class Cost(NamedTuple):
    """The least work that a problem takes."""

    bytes: int
    flops: int = 0
    unit: str = "bf16"
    """The ceiling that bounds `flops`."""

    def limit_us(self, ceilings: Mapping[str, float]) -> float | None:
        """The time that memory or arithmetic allows, whichever is longer. None if nothing was measured."""
        if not ceilings.get("memory"):
            return None
        return 1e6 * max(self.bytes / ceilings["memory"], self.flops / (ceilings.get(self.unit) or float("inf")))


class Finalist(NamedTuple):
    config: Fields
    us: float
    spread: float
    """Half the interquartile range of its timings, in µs."""
    fingerprint: str
    """Of the source of the config's variant."""


@dataclass(frozen=True, kw_only=True)
class Race:
    """The immutable outcome of tuning one problem."""

    run_id: str
    kernel: str
    problem: Fields
    device: DeviceId
    triton: str
    finalists: tuple[Finalist, ...]
    """Best first. An incumbent keeps first place in a tie, so the times need not ascend."""
    heuristic_us: float | None
    cost: Cost
    offered: tuple[str, ...] = ()
    """For a kernel under `triton.autotune`, a digest of each config that there was to choose from."""
    id: str = field(default_factory=new_id)
    created: datetime = field(default_factory=now)


class Trial(NamedTuple):
    number: int
    config: Fields
    status: Status
    us: float | None = None
    reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class Benchmark:
    """One contender's time on one problem. A run's contenders for a problem were timed interleaved."""

    run_id: str
    op: str
    kernel: str
    problem: Fields
    role: Literal["tuned", "heuristic", "peer", "recorded"]
    """`recorded` is a peer's time taken on another occasion, on the same kind of card."""
    name: str
    """The peer's name, or where our config came from."""
    config: Fields | None
    us: float
    spread: float
    cost: Cost
    id: str = field(default_factory=new_id)


@dataclass(frozen=True, kw_only=True)
class KernelFacts:
    """What the database's readers must know of the installed kernel."""

    name: str
    batch: str | None
    sizes: tuple[str, ...]
    defaults: Fields
    """What a field means when a stored problem lacks it."""
    fingerprints: Mapping[str, str]
    """By variant."""
    triton: str


@dataclass(frozen=True, kw_only=True)
class SearchLog:
    """The trials that one run spent on one problem."""

    run_id: str
    kernel: str
    problem: Fields
    trials: tuple[Trial, ...]
    id: str = field(default_factory=new_id)
    """That of the race which ended the search, if a config won."""
