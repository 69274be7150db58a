"""A model's calls before the batch size is known."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tilefit.kernels.core.registry import find

from ..jobs import Job, crossed
from .parts import Absorption, Experts, LatentCache, Linear, Part, Phase


class Step(NamedTuple):
    """A call whose problem is known but for the number of tokens."""

    op: str
    fields: tuple[tuple[str, Any], ...]
    routed: Experts | None = None
    """If set, its rows are those that this rank's experts receive, not the tokens."""
    per_expert: bool = False
    """Whether it runs once for each expert that has rows."""
    at_load: bool = False
    """Whether it runs only while the weights are loaded, and so has no batch size."""
    alternative: bool = False
    """Whether it is another way to run its layer, which engines do not take by default."""
    layer: str = ""
    phase: Phase | None = None
    """The only phase that runs it."""
    in_attention: bool = False
    most_tokens: float = math.inf
    """With more, the engine runs its layer."""

    def runs_in(self, phase: Phase) -> bool:
        return not self.alternative and self.phase in (None, phase)

    def jobs(self, tokens: int, count: int) -> list[Job]:
        if tokens > self.most_tokens:  # Listed still, so that a warm-up reaches all the batch sizes that are ours.
            tokens, count = int(self.most_tokens), 0
        rows = tokens
        if self.routed:
            rows = -(-tokens * self.routed.topk * self.routed.local // self.routed.total)
            if self.per_expert:
                busy = min(rows, self.routed.local)
                rows, count = -(-rows // busy), count * busy
        return crossed(find(self.op), ({} if self.at_load else {"m": rows}) | dict(self.fields), count)


Lowered = Iterator[Step | str]
"""Launches, and the names of what none of our operators runs."""


def step(op: str, **fields: Any) -> Step:
    return Step(op, tuple(fields.items()))


def lower(layers: list[list[Part]], lowered: Callable[[Part, int], Lowered]) -> Counter[Step | str]:
    """Counts what `lowered` gives for each part and its layer's number, and tells each step where it belongs."""
    found: Counter[Step | str] = Counter()
    for layer, parts in enumerate(layers):
        for part in parts:
            phase = part.phase if isinstance(part, Linear) else "decode" if isinstance(part, Absorption) else None
            in_attention = part.in_attention if isinstance(part, Linear) else isinstance(part, Absorption | LatentCache)
            for each in lowered(part, layer):
                if isinstance(each, Step):
                    each = each._replace(layer=part.name, phase=phase, in_attention=in_attention)
                found[each] += 1
    return found
