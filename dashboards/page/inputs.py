"""What the dashboard shows beyond the databases. Only the installed kernels and the tuner can say it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tilefit.db.records import DeviceId, Fields


class ModelSteps(NamedTuple):
    title: str
    selectors: str
    """The command-line words that name the model."""
    device: DeviceId
    steps: Sequence[Mapping[str, Any]]
    """As `tilefit estimate --json` prints them."""
    benched_as: str | None
    """The name under which its benchmarks inside vLLM are stored, if any belong beside it."""


@dataclass(frozen=True, kw_only=True)
class PageInputs:
    launched: Mapping[str, Fields] = field(default_factory=dict)
    """By a race's id, the config that launches get, where they pass over its winner."""
    defaults: Mapping[str, Fields] = field(default_factory=dict)
    """By a race's id, the heuristic's config, where the race did not store it."""
    models: Sequence[ModelSteps] = ()
    bench_command: str | None = None
    """What times a model inside vLLM."""
