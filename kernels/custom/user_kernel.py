"""What a user declared, as the same kernel spec that our own operators have."""

import functools
import inspect
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilefit.db.records import Cost, Fields, words

from ..core.device import Device
from ..core.draw import Draw
from ..core.plan import Plan, stand_in
from ..core.spec import Args, Config, Kernel, Problem, Variant
from ..core.tolerance import Close, Codes, Tolerance, exact
from .inputs import InputMaker
from .knobs import Tunable
from .loading import describe
from .tracing import Launcher, Trace, as_outputs

VARIANT = "triton"

# float32 leaves room for `tl.dot`, which rounds its inputs to TF32.
_RELATIVE_ERRORS = {torch.float64: 1e-6, torch.float32: 2e-3, torch.float16: 2e-3, torch.bfloat16: 1e-2}
_WORST_OVER_RMS = 5
_UNITS = {torch.float8_e4m3fn: "fp8", torch.float8_e5m2: "fp8", torch.int8: "int8"}


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """The arguments of `register` and the wrapper that it decorated."""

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


@dataclass(frozen=True, kw_only=True, eq=False)
class _ListedVariant(Variant):
    """A list of `triton.Config` is a small part of all the combinations of its values."""

    configs: Sequence[Fields]

    def combinations(self, problem: Problem, device: Device) -> Iterator[Config]:
        return ({"variant": self.name, **config} for config in self.configs)


class UserKernel:
    """Its `spec` is pickled for the tuner's workers, so it holds nothing that belongs to one process."""

    def __init__(self, declaration: Declaration) -> None:
        self.declaration = declaration
        self.parameters = _parameters(declaration)
        self._tunable = tunable = declaration.tunable
        self._maker = InputMaker(declaration.inputs)
        self._offered = {frozenset(config.items()) for config in tunable.configs}
        sizes = [key for key, kind in self._maker.kinds.items() if kind is int]
        variant = _ListedVariant(
            name=VARIANT,
            knobs=tunable.values,
            configs=tunable.configs,
            plan=self._plan,
            heuristic=lambda problem, device: self._first_valid(problem),
            sources=[tunable.function],
            valid=self._valid,
        )
        self.spec = Kernel(
            name=declaration.name,
            summary=(inspect.getdoc(declaration.wrapper) or "A kernel of your own.").partition("\n")[0],
            operators={declaration.name: {}},
            problem=self._maker.problem_type,
            batch=sizes[0] if sizes else None,
            sizes=tuple(sizes[1:]),
            choices=self._maker.choices,
            check_problem=self._check_problem,
            variants=(variant,),
            make_args=self._make_args,
            reference=self._reference,
            outputs=self._tolerances,
            in_place=declaration.mutates,
            cost=self._cost,
            peers={"reference": lambda problem, args: functools.partial(declaration.reference, *self._inputs(args))},
        )

    def problem_of(self, inputs: Sequence[Any]) -> Problem:
        return self._maker.problem(self.declaration.problem(*inputs))

    def allocate(self, problem: Problem, inputs: Sequence[Any], empty: Callable[..., torch.Tensor]) -> tuple[Args, Any]:
        """The kernel's arguments, with outputs from `empty(shape, dtype)`, and what the operator returns."""
        layouts = [stand_in(each) if isinstance(each, torch.Tensor) else each for each in inputs]
        trace = self._trace(layouts, self._first_valid(problem), sm_count=1)
        outputs = tuple(empty(each.shape, each.dtype).as_strided_(each.shape, each.stride()) for each in trace.outputs)
        args = _args_type(tuple(self.parameters), len(outputs))(*inputs, *outputs)
        return args, outputs[0] if isinstance(trace.result, torch.Tensor) else outputs or None

    def _trace(self, inputs: Sequence[Any], config: Fields, sm_count: int) -> Trace:
        return Trace(self.declaration.wrapper, Launcher(self._tunable, config, sm_count), inputs)

    def _inputs(self, args: Args) -> tuple[Any, ...]:
        return args[: len(self.parameters)]

    def _outputs(self, args: Args) -> tuple[torch.Tensor, ...]:
        return args[len(self.parameters) :]

    def _plan(self, plan: Plan, problem: Problem, args: Args, config: Config) -> None:
        trace = self._trace(self._inputs(args), _knobs(config), plan.device.sm_count)
        trace.declare(plan, self._tunable.function, self._outputs(args))

    def _valid(self, problem: Problem, config: Config, device: Device) -> bool:
        knobs = _knobs(config)
        return frozenset(knobs.items()) in self._offered and self._suits(problem, knobs)

    def _suits(self, problem: Problem, knobs: Fields) -> bool:
        valid = self.declaration.valid
        return valid is None or bool(valid(self._maker.fields(problem), knobs))

    def _first_valid(self, problem: Problem) -> Config:
        for config in self._tunable.configs:
            if self._suits(problem, config):
                return dict(config)
        raise ValueError(f"`valid` accepts no config of {self.spec.name} for {words(problem._asdict())}")

    def _make_args(self, problem: Problem, draw: Draw) -> Args:
        made = self._maker(problem, draw)
        defaults = [parameter.default for parameter in self.parameters.values()][len(made) :]
        if len(made) > len(self.parameters) or any(each is inspect.Parameter.empty for each in defaults):
            raise ValueError(f"`inputs` must return {', '.join(self.parameters)}, but returned {len(made)} values")
        return self.allocate(problem, (*made, *defaults), draw.empty)[0]

    def _check_problem(self, problem: Problem) -> None:
        """Tries the user's functions on layouts, so that a slip in one is named before any tuning starts."""
        try:
            args = self._make_args(problem, Draw("meta"))
            launched = self.problem_of(self._inputs(args))
            self._plan(Plan(Device("", 0, 1)), problem, args, self._first_valid(problem))
        except ValueError:
            raise
        except Exception as error:
            raise ValueError(describe(error)) from error
        if launched != problem:
            raise ValueError(
                f"`problem` gives {words(launched._asdict())} for what `inputs` made, so no call would find the result"
            )
        if not self._tolerances(problem):
            raise ValueError("the wrapper returns nothing and `mutates` is empty, so there is nothing to check")

    def _reference(self, problem: Problem, args: Args) -> None:
        result = self.declaration.reference(*self._inputs(args))
        if outputs := self._outputs(args):
            wanted = as_outputs(result, "the reference")
            shapes = [[list(tensor.shape) for tensor in tensors] for tensors in (wanted, outputs)]
            if shapes[0] != shapes[1]:
                raise ValueError("the reference returns shapes {}, but the wrapper returns {}".format(*shapes))
            for output, want in zip(outputs, wanted, strict=True):
                output.copy_(want)

    def _tolerances(self, problem: Problem) -> dict[str, Tolerance]:
        args = self._make_args(problem, Draw("meta"))
        written = *self.declaration.mutates, *args._fields[len(self.parameters) :]
        return {name: _tolerance(getattr(args, name).dtype, self.declaration.tolerance) for name in written}

    def _cost(self, problem: Problem) -> Cost:
        args = self._make_args(problem, Draw("meta"))
        tensors = [value for value in args if isinstance(value, torch.Tensor)]
        flops = self.declaration.flops
        return Cost(
            sum(tensor.nbytes for tensor in tensors),
            int(flops(self._maker.fields(problem))) if flops else 0,
            _UNITS.get(tensors[0].dtype, "bf16"),
        )


def _parameters(declaration: Declaration) -> Mapping[str, inspect.Parameter]:
    """The operator's: the wrapper's, less the first."""
    signature = inspect.signature(declaration.wrapper)
    if len(signature.parameters) < 2 or any(
        each.kind not in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) for each in signature.parameters.values()
    ):
        raise TypeError(
            f"the wrapper must take the kernel and then plain parameters, as in (kernel, x, eps=1e-6); got {signature}"
        )
    parameters = dict(list(signature.parameters.items())[1:])
    if unknown := [name for name in declaration.mutates if name not in parameters]:
        raise ValueError(f"`mutates` names {unknown[0]!r}, but the wrapper's parameters are {', '.join(parameters)}")
    return parameters


@functools.cache
def _args_type(inputs: tuple[str, ...], outputs: int) -> Any:
    return namedtuple("Args", [*inputs, *(f"returned_{number}" for number in range(outputs))], rename=True)


def _knobs(config: Config) -> Config:
    return {name: value for name, value in config.items() if name != "variant"}


def _tolerance(dtype: torch.dtype, relative_error: float | None) -> Tolerance:
    if relative_error is None:
        relative_error = _RELATIVE_ERRORS.get(dtype)
    if relative_error is not None:
        return Close(relative_error, _WORST_OVER_RMS * relative_error)
    return Codes(0.01) if dtype.is_floating_point else exact
