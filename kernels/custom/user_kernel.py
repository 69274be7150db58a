"""What a user declared, as the same kernel spec that our own operators have."""

import contextlib
import functools
import inspect
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilefit.db.records import Cost, Fields, words

from ..core.arguments import map_tensors
from ..core.device import Device
from ..core.draw import Draw
from ..core.fingerprint import helpers_first, names_read
from ..core.plan import Plan, Unsupported, stand_in
from ..core.spec import Args, Config, Problem, Variant
from ..core.tolerance import Close, Codes, Tolerance, exact
from .inputs import InputMaker
from .knobs import Key, UserConfig
from .launches import Launcher, PlanningLauncher
from .loading import describe
from .spec import VARIANT, UserSpec, key_of
from .tracing import Trace, as_outputs
from .tunable import Tunable
from .watching import Watching, storage_of

_ANY_DEVICE = Device("", 0, 128)
"""For the traces that come before a device is known."""

# float32 leaves room for `tl.dot`, which rounds its inputs to TF32.
_RELATIVE_ERRORS = {torch.float64: 1e-6, torch.float32: 2e-3, torch.float16: 2e-3, torch.bfloat16: 1e-2}
_WORST_OVER_RMS = 5
_UNITS = {torch.float8_e4m3fn: "fp8", torch.float8_e5m2: "fp8", torch.int8: "int8"}


@dataclass(kw_only=True, eq=False)
class UserKernel:
    """The arguments of `register` and the wrapper that it decorated.

    Its `spec` is pickled for the tuner's workers, so it holds nothing that belongs to one process.
    """

    name: str
    wrapper: Callable[..., Any]
    tunable: Tunable
    inputs: Callable[..., Any]
    problem: Callable[..., Fields]
    reference: Callable[..., Any]
    valid: Callable[[Fields, Fields], bool] | None
    flops: Callable[[Fields], int] | None
    mutates: tuple[str, ...]
    tolerance: float | None

    def __post_init__(self) -> None:
        self.parameters = _parameters(self.wrapper, self.mutates)
        tunable = self.tunable
        self._maker = InputMaker(self.inputs)
        sizes = [key for key, kind in self._maker.kinds.items() if kind is int]
        variant = Variant(
            name=VARIANT,
            knobs=tunable.values,
            plan=self._plan,
            heuristic=lambda problem, device: self.spec.heuristics(problem, device)[0],
            sources=[tunable.function, *_passed_functions(self.wrapper, tunable)],
        )
        self.spec: UserSpec = UserSpec(
            suits=self._suits,
            prune=self._prune,
            kept=None if tunable.pruner else tunable.configs,
            name=self.name,
            summary=(inspect.getdoc(self.wrapper) or "A kernel of your own.").partition("\n")[0],
            operators={self.name: {}},
            problem=self._maker.problem_type,
            batch=sizes[0] if sizes else None,
            sizes=tuple(sizes[1:]),
            choices=self._maker.choices,
            check_problem=self._check_problem,
            variants=(variant,),
            make_args=self._make_args,
            reference=self._reference,
            outputs=self._tolerances,
            in_place=tuple(self.parameters) if tunable.restored else self.mutates,
            cost=self._cost,
            peers={"reference": lambda problem, args: functools.partial(self.reference, *self._inputs(args))},
        )

    def problem_of(self, inputs: Sequence[Any]) -> Problem:
        return self._maker.problem(self.problem(*inputs))

    def allocate(self, problem: Problem, inputs: Sequence[Any], empty: Callable[..., torch.Tensor]) -> tuple[Args, Any]:
        """The kernel's arguments, with outputs from `empty(shape, dtype)`, and what the operator returns."""
        trace = self._outline(problem, _layouts(inputs))
        outputs = tuple(empty(each.shape, each.dtype).as_strided_(each.shape, each.stride()) for each in trace.outputs)
        args = _args_type(tuple(self.parameters), len(outputs))(*inputs, *outputs)
        remaining = iter(outputs)
        result = map_tensors(lambda traced: next(remaining), trace.result)
        return args, (tuple(result) or None) if isinstance(result, tuple | list) else result

    def _outline(self, problem: Problem, layouts: Sequence[Any]) -> Trace:
        """A trace that runs no pruner, heuristic or hook. They may ask for a GPU, and outputs do not depend on them."""
        launcher = Launcher(self.tunable, self._first_valid(problem), _ANY_DEVICE.sm_count)
        return Trace(self.wrapper, launcher, layouts, Watching(layouts))

    def _trace(self, layouts: Sequence[Any], config: UserConfig, device: Device) -> tuple[Trace, PlanningLauncher]:
        watching = Watching(layouts)
        launcher = PlanningLauncher(self.tunable, config, device.sm_count, watching)
        return Trace(self.wrapper, launcher, layouts, watching), launcher

    def _inputs(self, args: Args) -> tuple[Any, ...]:
        return args[: len(self.parameters)]

    def _outputs(self, args: Args) -> tuple[torch.Tensor, ...]:
        return args[len(self.parameters) :]

    def _prune(self, problem: Problem, args: Args, device: Device) -> Mapping[Key, UserConfig]:
        return self._trace(self._inputs(args), self._first_valid(problem), device)[1].kept

    def _plan(self, plan: Plan, problem: Problem, args: Args, config: Config) -> None:
        key = key_of(config)
        if chosen := self.tunable.configs.get(key) or self._prune(problem, args, plan.device).get(key):
            trace, launcher = self._trace(self._inputs(args), chosen, plan.device)
            if key in launcher.kept:
                return trace.declare(plan, launcher.steps, self._outputs(args), self.tunable.reset_to_zero)
        raise Unsupported("pruning removes it")

    def _suits(self, problem: Problem, config: UserConfig) -> bool:
        return self.valid is None or bool(self.valid(self._maker.fields(problem), dict(config.values)))

    def _first_valid(self, problem: Problem) -> UserConfig:
        for config in self.tunable.configs.values():
            if self._suits(problem, config):
                return config
        raise ValueError(f"`valid` accepts no config of {self.spec.name} for {words(problem._asdict())}")

    def _make_args(self, problem: Problem, draw: Draw) -> Args:
        made = self._maker(problem, draw)
        defaults = [parameter.default for parameter in self.parameters.values()][len(made) :]
        if len(made) > len(self.parameters) or any(each is inspect.Parameter.empty for each in defaults):
            raise ValueError(f"`inputs` must return {', '.join(self.parameters)}, but returned {len(made)} values")
        inputs = (*made, *defaults)
        for tensor in self._passed_as(self.tunable.reset_to_zero, problem, inputs, whole=True).values():
            tensor.zero_()
        return self.allocate(problem, inputs, draw.empty)[0]

    def _passed_as(
        self, names: Sequence[str], problem: Problem, inputs: Sequence[Any], whole: bool
    ) -> dict[str, torch.Tensor]:
        """The operator's arguments that these parameters of the kernel get a part of, or the `whole` of."""
        if not names:
            return {}
        layouts = _layouts(inputs)
        sizes = {storage_of(each): each.nbytes for each in self._outline(problem, layouts).passed_as(names)}
        return {
            name: value
            for name, value, layout in zip(self.parameters, inputs, layouts, strict=True)
            if isinstance(value, torch.Tensor) and 0 not in value.stride()  # An expanded tensor cannot be written.
            if sizes.get(storage_of(layout), 0) >= (value.nbytes if whole else 1)
        }

    def _check_problem(self, problem: Problem) -> None:
        """Tries the user's functions on layouts, so that a slip in one is named before any tuning starts."""
        try:
            args = self._make_args(problem, Draw("meta"))
            launched = self.problem_of(self._inputs(args))
            self.spec.for_call(problem, args, _ANY_DEVICE).heuristics(problem, _ANY_DEVICE)
        except ValueError:
            raise
        except Exception as error:
            raise ValueError(describe(error)) from error
        if launched != problem:
            raise ValueError(
                f"`problem` gives {words(launched._asdict())} for what `inputs` made, so no call would find the result"
            )
        if not self._checked(args):
            raise ValueError("the wrapper returns nothing and `mutates` is empty, so there is nothing to check")

    def _reference(self, problem: Problem, args: Args) -> None:
        result = self.reference(*self._inputs(args))
        if outputs := self._outputs(args):
            wanted = as_outputs(result, "the reference")
            shapes = [[list(tensor.shape) for tensor in tensors] for tensors in (wanted, outputs)]
            if shapes[0] != shapes[1]:
                raise ValueError("the reference returns shapes {}, but the wrapper returns {}".format(*shapes))
            for output, want in zip(outputs, wanted, strict=True):
                output.copy_(want)

    def _tolerances(self, problem: Problem) -> dict[str, Tolerance]:
        args = self._make_args(problem, Draw("meta"))
        restored = self._passed_as(self.tunable.restored, problem, self._inputs(args), whole=False)
        return dict.fromkeys(restored, _unchecked) | self._checked(args)

    def _checked(self, args: Args) -> dict[str, Tolerance]:
        names = *self.mutates, *args._fields[len(self.parameters) :]
        written = {name: getattr(args, name) for name in names}
        return {name: _tolerance(each.dtype, self.tolerance) for name, each in written.items() if each is not None}

    def _cost(self, problem: Problem) -> Cost:
        args = self._make_args(problem, Draw("meta"))
        tensors = [value for value in args if isinstance(value, torch.Tensor)]
        return Cost(
            sum(tensor.nbytes for tensor in tensors),
            int(self.flops(self._maker.fields(problem))) if self.flops else 0,
            _UNITS.get(tensors[0].dtype, "bf16"),
        )


def _parameters(wrapper: Callable[..., Any], mutates: Sequence[str]) -> Mapping[str, inspect.Parameter]:
    """The operator's: the wrapper's, less the first."""
    signature = inspect.signature(wrapper)
    if len(signature.parameters) < 2 or any(
        each.kind not in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) for each in signature.parameters.values()
    ):
        raise TypeError(
            f"the wrapper must take the kernel and then plain parameters, as in (kernel, x, eps=1e-6); got {signature}"
        )
    parameters = dict(list(signature.parameters.items())[1:])
    if unknown := [name for name in mutates if name not in parameters]:
        raise ValueError(f"`mutates` names {unknown[0]!r}, but the wrapper's parameters are {', '.join(parameters)}")
    return parameters


def _passed_functions(wrapper: Callable[..., Any], tunable: Tunable) -> list[Any]:
    """The jitted functions that the configs or the wrapper may give the kernel as constexprs."""
    values = [value for config in tunable.configs.values() for value in config.keywords.values()]
    wrapper = inspect.unwrap(wrapper)
    with contextlib.suppress(OSError, SyntaxError):  # The wrapper's source is missing, or is part of a statement.
        for name, value in names_read(wrapper):
            if name not in wrapper.__code__.co_varnames:
                values += value.values() if isinstance(value, dict) else [value]
    return helpers_first(value for value in values if callable(value))


@functools.cache
def _args_type(inputs: tuple[str, ...], outputs: int) -> Any:
    return namedtuple("Args", [*inputs, *(f"returned_{number}" for number in range(outputs))], rename=True)


def _layouts(inputs: Sequence[Any]) -> list[Any]:
    return [stand_in(each) if isinstance(each, torch.Tensor) else each for each in inputs]


def _unchecked(got: torch.Tensor, want: torch.Tensor) -> None:
    """The tolerance of an argument that is restored between trials, but is no result."""


def _tolerance(dtype: torch.dtype, relative_error: float | None) -> Tolerance:
    if relative_error is None:
        relative_error = _RELATIVE_ERRORS.get(dtype)
    if relative_error is not None:
        return Close(relative_error, _WORST_OVER_RMS * relative_error)
    return Codes(0.01) if dtype.is_floating_point else exact
