"""How a kernel is declared. The launch path, tuner, benchmark, tests and docs all derive from this."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import triton

from tilefit.db.records import Cost, Fields, KernelFacts

from .device import Device
from .draw import Draw
from .fingerprint import fingerprint, plan_fingerprint
from .plan import Plan
from .tolerance import Tolerance

Problem = Any
"""An instance of a kernel's `problem` named tuple, whose fields are ints, strings and booleans."""

Args = Any
"""A kernel's named tuple of tensors and scalars. Outputs are among them, already allocated."""

Config = dict[str, Any]
"""`variant` and a value for each of that variant's knobs."""


def _always(problem: Problem, config: Config, device: Device) -> bool:
    return True


@dataclass(frozen=True, kw_only=True, eq=False)
class Variant:
    """One implementation of a kernel."""

    name: str
    knobs: Mapping[str, Sequence[Any]]
    """The values of each knob, in order: the search treats adjacent ones as neighbours."""
    plan: Callable[[Plan, Problem, Args, Config], None]
    """Declares the launches. It sees tensors without data, and raises `Unsupported` for a layout it cannot read."""
    heuristic: Callable[[Problem, Device], Config | None]
    """Knob values for an untuned problem, or None to leave the problem to a later variant."""
    sources: Sequence[Any] | None = None
    """The jitted functions of a user's kernel. Ours are found from `plan`."""
    valid: Callable[[Problem, Config, Device], bool] = _always
    """Whether a config launches and is right. Stored configs are held to this."""
    promising: Callable[[Problem, Config, Device], bool] = _always
    """Whether a valid config is worth a trial."""
    shortlist: Callable[[Problem, Device], Mapping[str, Sequence[Any]]] = lambda problem, device: {}
    """Fewer values for some knobs, where all combinations are too many to put to `promising`."""
    misfit: Callable[[Problem, Config, Device], float] = lambda problem, config, device: 1.0
    """A valid config's estimated time over the best one's. It keeps a neighbour's winner from where it fits badly."""
    architectures: Sequence[int] | None = None
    """None for a portable variant, which the interpreter runs too."""
    needs_proof: bool = False
    """Whether, under an untested Triton release, it must pass a race before it may launch."""
    absent_knobs: Fields = field(default_factory=dict)
    """What a knob means in configs that were stored before it existed."""

    @cached_property
    def fingerprint(self) -> str:
        return plan_fingerprint(self.plan) if self.sources is None else fingerprint(self.sources)

    def by_shape(self, shape_of: Callable[[Problem], Any]) -> "Variant":
        """For a variant that kernels share. Its rules, but not its plan, take what `shape_of` makes of a problem."""

        def adapted(rule: Callable[..., Any]) -> Any:
            return lambda problem, *others: rule(shape_of(problem), *others)

        rules = "heuristic", "valid", "promising", "shortlist", "misfit"
        return replace(self, **{name: adapted(getattr(self, name)) for name in rules})

    def runs_on(self, device: Device) -> bool:
        return self.architectures is None or device.arch in self.architectures

    def searches(self, problem: Problem, config: Config, device: Device) -> bool:
        """Whether a valid config is one that a search may try."""
        listed = all(config[knob] in values for knob, values in self.shortlist(problem, device).items())
        return listed and self.promising(problem, config, device)

    def combinations(self, problem: Problem, device: Device) -> Iterator[Config]:
        for values in itertools.product(*{**self.knobs, **self.shortlist(problem, device)}.values()):
            yield {"variant": self.name, **dict(zip(self.knobs, values, strict=True))}


@dataclass(frozen=True, kw_only=True, eq=False)
class Kernel:
    """A computation and all that is needed to launch, check and tune it."""

    name: str
    """Permanent: races are stored under it."""
    summary: str
    operators: Mapping[str, Fields]
    """The public functions that run it, each with the problem fields that it fixes."""

    problem: Any
    """A named tuple class. Fields that are not `batch`, `sizes` or `incidental` must match exactly in a lookup."""
    batch: str | None
    sizes: tuple[str, ...]
    incidental: tuple[str, ...] = ()
    """Fields that change the binary but not which config is best, such as the output dtype. They are not stored."""
    choices: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """The values that a field may take, where they are few."""
    check_problem: Callable[[Problem], None] = lambda problem: None
    """Raises ValueError for a typed problem whose fields do not go together."""
    min_arch: Callable[[Problem], int] = lambda problem: 80

    variants: tuple[Variant, ...]
    """In the order that their heuristics are preferred. The last is portable and takes every problem and layout."""
    batch_invariant: Callable[[Problem, Device], Config] | None = None
    """A config whose order of reduction does not depend on the batch. None if no config changes the bits."""

    make_args: Callable[[Problem, Draw], Args]
    reference: Callable[[Problem, Args], None]
    """Writes the outputs with plain PyTorch, and leaves untouched exactly what the kernel leaves untouched."""
    outputs: Callable[[Problem], Mapping[str, Tolerance]]
    """The written arguments, each with how close it must come to the reference."""
    in_place: tuple[str, ...] = ()
    """Outputs that are also read."""
    cost: Callable[[Problem], Cost]
    peers: Mapping[str, Callable[[Problem, Args], Callable[[], object]]] = field(default_factory=dict)
    """Each prepares a call of another implementation for timing. One that raises has refused the problem."""
    peer_applies: Callable[[str, Problem], bool] = lambda name, problem: True

    examples: tuple[Problem, ...] = ()
    """Small, ragged problems that cover every option and that the interpreter runs in well under a second."""
    usual: tuple[Problem, ...] = ()
    """Problems from real models."""

    @cached_property
    def facts(self) -> KernelFacts:
        return KernelFacts(
            name=self.name,
            batch=self.batch,
            sizes=self.sizes,
            defaults={key: value for key, value in self.problem._field_defaults.items() if key not in self.incidental},
            fingerprints={variant.name: variant.fingerprint for variant in self.variants},
            triton=triton.__version__,
        )

    def stored(self, problem: Problem) -> dict[str, Any]:
        """The fields under which a problem's races are stored."""
        return {key: value for key, value in problem._asdict().items() if key not in self.incidental}

    def variant(self, name: str) -> Variant:
        for variant in self.variants:
            if variant.name == name:
                return variant
        known = ", ".join(variant.name for variant in self.variants)
        raise ValueError(f"{self.name} has no variant {name!r}; it has {known}")

    def validated(self, problem: Problem, stored: Fields, device: Device) -> Config | None:
        """A config of unknown origin as this kernel takes it, or None if it cannot run this problem."""
        variant = next((each for each in self.variants if each.name == stored.get("variant")), None)
        if variant is None or not variant.runs_on(device):
            return None
        config = {**variant.absent_knobs, **stored}
        if config.keys() != {"variant", *variant.knobs}:
            return None
        for knob, values in variant.knobs.items():
            if not any(config[knob] == value and type(config[knob]) is type(value) for value in values):
                return None
        config = {key: config[key] for key in ("variant", *variant.knobs)}
        return config if variant.valid(problem, config, device) else None

    def heuristics(self, problem: Problem, device: Device) -> list[Config]:
        """Each variant's guess, best first."""
        guesses = ((each, each.heuristic(problem, device)) for each in self.variants if each.runs_on(device))
        return [{"variant": variant.name, **guess} for variant, guess in guesses if guess is not None]

    def plan_guess(self, plan: Plan, problem: Problem, args: Args) -> None:
        """Declares the heuristic's launches, as a step in another kernel's plan."""
        config = self.heuristics(problem, plan.device)[0]
        self.variant(config["variant"]).plan(plan, problem, args, config)

    def fallbacks(self, problem: Problem, device: Device) -> Iterable[Config]:
        """More valid configs, for a kernel whose heuristics may not compile."""
        return ()

    def for_call(self, problem: Problem, args: Args, device: Device) -> "Kernel":
        """The kernel that a call looks up, where validity depends on more of `args` than the problem holds."""
        return self

    def stored_knobs(self, knobs: Fields) -> Config:
        """A caller's knob values as configs hold them."""
        return dict(knobs)

    def space(self, problem: Problem, device: Device) -> list[Config]:
        """The configs that a search may try. The heuristics' are among them."""
        configs = [
            config
            for variant in self.variants
            if variant.runs_on(device)
            for config in variant.combinations(problem, device)
            if variant.valid(problem, config, device) and variant.promising(problem, config, device)
        ]
        return configs + [config for config in self.heuristics(problem, device) if config not in configs]

    def require_support(self, problem: Problem, device: Device) -> None:
        needed = self.min_arch(problem)
        if not device.interprets and device.arch < needed:
            raise NotImplementedError(
                f"{self.name} needs sm_{needed} or later for {problem}, but {device.name} is sm_{device.arch}"
            )
