"""Which modules a checkpoint's list names. Each engine has its own rule for each quantization method."""

import fnmatch
import re
from collections.abc import Iterable
from enum import Flag, auto

from ...parsing.values import shown

_FUSED = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), ("qkv_proj",)),
    **dict.fromkeys(("gate_proj", "up_proj"), ("gate_up_proj",)),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), ("fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa")),
    **dict.fromkeys(("in_proj_qkv", "in_proj_z"), ("in_proj_qkvz",)),
}
_LAYER_PREFIXES = ("model", "language_model.model", "model.language_model")


class Match(Flag):
    """How an entry may name a module, besides by its full name."""

    EXACT = 0
    SUFFIX = auto()
    """By the last words of its name."""
    WORDS = auto()
    """By any run of the words, and so by a parent."""
    SUBSTRING = auto()
    WILDCARD = auto()
    REGEX = auto()
    """By a pattern after `re:`."""
    ANY_EXPERT = auto()
    """A layer's routed experts, by one of them."""


class Modules:
    """Those that a list names or, if it is inverted, all the others."""

    def __init__(self, entries: Iterable[str], match: Match, field: str, *, inverted: bool = False) -> None:
        self._match, self._inverted = match, inverted
        self._entries: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        for entry in entries:
            if Match.REGEX in match and entry.startswith("re:"):
                try:
                    self._patterns.append(re.compile(entry.removeprefix("re:")))
                except re.error as error:
                    raise ValueError(f"{field} has the bad pattern {shown(entry)}: {error}") from None
            elif Match.WILDCARD in match and "*" in entry:
                self._patterns.append(re.compile(fnmatch.translate(entry)))
            else:
                self._entries.add(entry.rstrip(".") if Match.WORDS in match else entry)
            if Match.ANY_EXPERT in match and ".experts." in entry:
                self._entries.add(experts_of(entry))

    def holds(self, names: Iterable[str]) -> bool:
        """Whether the module with these names is one of them."""
        return any(map(self._lists, names)) != self._inverted

    def _lists(self, name: str) -> bool:
        if any(pattern.match(name) for pattern in self._patterns):
            return True
        if Match.SUBSTRING in self._match:
            return any(entry in name for entry in self._entries)
        words = name.split(".")
        starts = range(len(words) if self._match & (Match.SUFFIX | Match.WORDS) else 1)
        ends = range(1 if Match.WORDS in self._match else len(words), len(words) + 1)
        return any(".".join(words[start:end]) in self._entries for end in ends for start in starts[:end])


def experts_of(module: str) -> str:
    """The one module that engines make of a layer's routed experts, for a part of an expert. Any other is itself."""
    return re.sub(r"(\.experts)\..*", r"\1", module)


def names_of(layer: int, module: str, wrapped: bool) -> list[str]:
    """What a checkpoint or an engine may call a layer's module, which includes the product that it is fused into."""
    parent, _, own = module.rpartition(".")
    prefixes = _LAYER_PREFIXES if wrapped else _LAYER_PREFIXES[:1]
    return [f"{prefix}.layers.{layer}.{parent}.{name}" for prefix in prefixes for name in (own, *_FUSED.get(own, ()))]
