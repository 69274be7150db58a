"""The parts of a decoder layer that tilefit has operators for, at the sizes that one rank holds."""

from typing import Any, Literal, NamedTuple

from ...parsing.values import positive
from .section import Section

Phase = Literal["decode", "prefill"]


class Activation(NamedTuple):
    title: str
    in_4bit: str | None
    """Its name in `fused_experts` with 4-bit weights, if that has it."""

    def __str__(self) -> str:
        return self.title


SILU = Activation("SiLU", "silu")


class Ways(NamedTuple):
    """How many ranks share something, and the options that made it so."""

    ranks: int
    options: str

    def share(self, size: int, field: str) -> int:
        if size % self.ranks:
            raise ValueError(f"{field} is {size}, which cannot be split {self.ranks} ways ({self.options})")
        return size // self.ranks

    def of(self, section: Section, key: str) -> int:
        return self.share(section.size(key), section.named(key))


class Split(NamedTuple):
    dense: Ways
    attention: Ways
    experts: Ways
    each_expert: Ways
    shared: Ways | None
    """None where shared experts run among the routed ones, as further experts that every token chooses."""

    @classmethod
    def of(cls, tp: int, ep: int, dp: int) -> "Split":
        tp, ep, dp = positive("--tp", tp), positive("--ep", ep), positive("--dp", dp)

        def within(option: str, groups: int) -> Ways:
            if tp % groups:
                raise ValueError(f"{option} {groups} must divide --tp {tp}, which counts all the GPUs")
            return Ways(tp // groups, f"--tp {tp}" + (f" {option} {groups}" if groups > 1 else ""))

        dense = Ways(tp, f"--tp {tp}")
        return cls(dense, within("--dp", dp), Ways(ep, f"--ep {ep}"), within("--ep", ep), shared=dense)


class Heads(NamedTuple):
    """Those of grouped attention that a rank holds."""

    query: int
    key: int
    width: int


class Linear(NamedTuple):
    """Modules that read the same input, which engines fuse into one product."""

    name: str
    """What engines call the fused layer."""
    outputs: tuple[tuple[str, int], ...]
    """Each module's name and width."""
    k: int
    bias: bool = False
    field: str | None = None
    """The config's field behind `k`, if ranks split it."""
    ranks: int = 1
    """How many of them share its inputs."""
    always_ours: bool = False
    """Whether engines have a kernel of their own for it even when it is not quantized."""
    role: Literal["down", "shared_down", "indexer_key"] | None = None
    """Marks what engines treat apart: the down projections of an MLP and a shared expert, and an indexer's key."""
    after_norm: bool = False
    """Whether it alone reads a norm of the sum that the block before has left."""
    phase: Phase | None = None
    """The only phase that runs it."""
    in_attention: bool = True
    in_layer: bool = True
    """False for a module of the whole model, which is listed with the first layer."""
    heads: Heads | None = None
    """What it projects to, if it is the QKV of grouped attention."""


def unfused(module: str, n: int, k: int, **traits: Any) -> Linear:
    return Linear(module.split(".", 1)[-1], ((module, n),), k, **traits)


class Router(NamedTuple):
    experts: int
    topk: int
    hidden: int
    fp32: bool
    bias: bool
    name: str = "router"


class Experts(NamedTuple):
    module: str
    local: int
    total: int
    topk: int
    hidden: int
    width: int
    field: str
    ranks: int
    """How many share each expert's width."""
    activation: Activation
    gated: bool
    bias: bool
    name: str = "experts"


class Absorption(NamedTuple):
    """Latent attention's decode path: `module`'s weight is folded into the query and the output, head by head."""

    module: str
    heads: int
    rank: int
    key: int
    value: int
    name: str = "kv_b_absorbed"


class LatentCache(NamedTuple):
    rank: int
    rope: int
    name: str = "latent_cache"


class Unlisted(NamedTuple):
    """Products that no listing holds. They are named among what is left out."""

    name: str


Part = Linear | Router | Experts | Absorption | LatentCache | Unlisted
