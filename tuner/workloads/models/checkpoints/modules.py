"""Which modules a checkpoint's list names. Each engine has its own rule for each quantization method."""

import fnmatch
import re
from collections.abc import Iterable
from enum import Flag, auto
from typing import NamedTuple

from ....parsing.values import shown

_FUSED = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "index_q_proj", "index_k_proj"), ("qkv_proj",)),
    **dict.fromkeys(("gate_proj", "up_proj", "w1", "w3"), ("gate_up_proj",)),
    **dict.fromkeys(("wq_a", "wkv"), ("fused_wqa_wkv", "wqkv_a")),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa"), ("fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa")),
    **dict.fromkeys(("in_proj_qkv", "in_proj_z"), ("in_proj_qkvz",)),
}
_GATED = "gate_proj", "up_proj", "down_proj"
_EXPERT_MATRICES = {"gate_proj": _GATED, "w1": ("w1", "w3", "w2"), "up_proj": _GATED[1:]}


class Names(NamedTuple):
    """What a module may be called."""

    stored: list[str]
    built: list[str]
    """In an engine, where it may be fused into a product with others."""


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
    BUILT = auto()
    """Only by the name that it has in an engine."""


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

    def holds(self, names: Names) -> bool:
        """Whether the module with these names is one of them."""
        known = names.built if Match.BUILT in self._match else {*names.stored, *names.built}
        return any(map(self._lists, known)) != self._inverted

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
    return re.sub(r"(\bexperts)\..*", r"\1", module)


def matrices_of(module: str, engine: str | None) -> list[str]:
    """All of an expert's matrices, for its first. Any other module is itself."""
    if experts_of(module) == module:
        return [module]
    expert, _, first = module.rpartition(".")
    # SGLang looks these names up whatever the checkpoint's are.
    return [f"{expert}.{name}" for name in (_GATED if engine == "sglang" else _EXPERT_MATRICES[first])]


def names_of(layer: int | None, module: str, prefixes: Iterable[str], fused: bool) -> Names:
    """`layer` is None for a module of the whole model."""
    own = module.rpartition(".")[2]
    within = ("" if layer is None else f"layers.{layer}.") + module.removesuffix(own)
    parents = [prefix + within for prefix in prefixes]
    built = _FUSED.get(own, (own,)) if fused else (own,)
    return Names([each + own for each in parents], [each + name for each in parents for name in built])
