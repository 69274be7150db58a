"""What a wrapper gets as `kernel`. Its `kernel[grid](...)` notes a launch, and starts nothing."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import triton

from ..core.arguments import is_triton_descriptor, map_tensors
from ..core.plan import Hook, Launch
from .knobs import Key, UserConfig
from .tunable import Tunable
from .watching import Watching


class Launcher:
    """Notes only the wrapper's own arguments, which is enough to learn the layouts of its outputs."""

    def __init__(self, tunable: Tunable, config: UserConfig, sm_count: int) -> None:
        self.config = config.values
        self.best_config = config.source
        self.sm_count = sm_count
        self.passed: list[dict[str, Any]] = []
        self._tunable = tunable

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        def launch(*args: Any, **keywords: Any) -> None:
            function = self._tunable.function
            positional = dict(zip(function.arg_names, args, strict=False))
            if len(args) > len(positional):
                raise TypeError(f"{function.fn.__name__} takes {len(positional)} arguments, but was given {len(args)}")
            self.passed.append(dict(**positional, **keywords))
            self._launch(grid, positional, keywords)

        return launch

    def run(self, /, *args: Any, grid: Any, warmup: bool, **keywords: Any) -> None:
        """What `kernel[grid](...)` is short for in Triton."""
        if not warmup:
            self[grid](*args, **keywords)

    def _launch(self, grid: Any, positional: dict[str, Any], keywords: dict[str, Any]) -> None:
        pass


class PlanningLauncher(Launcher):
    """Takes each launch through Triton's steps: outer heuristics, pruning, the config's hook, inner heuristics."""

    def __init__(self, tunable: Tunable, config: UserConfig, sm_count: int, watching: Watching) -> None:
        super().__init__(tunable, config, sm_count)
        self.steps: list[Launch | Hook] = []
        self.kept: Mapping[Key, UserConfig] = tunable.configs
        """The configs that pruning left for every launch so far. The steps are whole only if its own is one."""
        self._key = config.key
        self._watching = watching

    def _launch(self, grid: Any, positional: dict[str, Any], keywords: dict[str, Any]) -> None:
        tunable = self._tunable
        if fixed := [name for name in self.config if name in positional or name in keywords]:
            raise TypeError(f"{fixed[0]} is a knob, so the wrapper must not pass it to the kernel")
        self._watching.check_known(self.passed[-1])
        # Triton's decorators find these among a launch's keywords.
        extras = {name: value for name, value in (("grid", grid), ("warmup", False)) if name not in positional}
        for name, derive in tunable.before_config:
            keywords[name] = derive({**self.config, **extras, **positional, **keywords})
        kept = tunable.kept(positional, extras | keywords)
        is_first = self.kept is tunable.configs
        self.kept = kept if is_first else {key: each for key, each in self.kept.items() if key in kept}
        if (config := kept.get(self._key)) is None:
            return
        arguments = {**positional, **config.keywords, **keywords}
        if config.source.pre_hook is not None:
            self._add_hook(config.source.pre_hook, extras | config.source.all_kwargs() | arguments)
        for name, derive in tunable.after_config:
            arguments[name] = derive(extras | arguments)
        self._add_launch(grid, arguments)

    def _add_hook(self, hook: Callable[[dict[str, Any]], object], arguments: dict[str, Any]) -> None:
        self.steps.append(Hook(hook, _snapshot(arguments)))
        if has_descriptor(list(arguments.values())):
            # The hook may set a descriptor's block shape, and the binary depends on that.
            with self._watching.allowing_work():
                hook(arguments)

    def _add_launch(self, grid: Any, arguments: dict[str, Any]) -> None:
        launch = bound_launch(self._tunable.function, grid, arguments)
        self._watching.check_known(launch.arguments)
        if all(launch.grid):
            self.steps.append(launch)


def bound_launch(function: Any, grid: Any, arguments: Mapping[str, Any]) -> Launch:
    """What `function[grid](**arguments)` launches."""
    parameters = inspect.signature(function.fn).parameters.values()
    bound = {**{each.name: each.default for each in parameters if each.default is not each.empty}, **arguments}
    if missing := [name for name in function.arg_names if name not in bound]:
        raise TypeError(f"{function.fn.__name__} was launched without {', '.join(missing)}")
    x, y, z = (*(grid(dict(bound)) if callable(grid) else grid), 1, 1)[:3]
    passed = _snapshot({name: bound.pop(name) for name in function.arg_names})
    return Launch(function, (x, y, z), passed, _options(function, bound), paired=False)


def _options(function: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The compiler's options as Triton would fill them in, in a form that can be hashed."""
    options = {"enable_fp_fusion": triton.knobs.language.default_fp_fusion, **given}
    if given.get("debug", getattr(function, "debug", None)) or triton.knobs.runtime.debug:
        options["debug"] = True
    return {name: tuple(value.items()) if isinstance(value, dict) else value for name, value in options.items()}


def _snapshot(arguments: dict[str, Any]) -> dict[str, Any]:
    """A copy that stays as it is when a hook or the wrapper changes a descriptor later."""
    return map_tensors(lambda tensor: tensor, arguments)


def has_descriptor(values: Sequence[Any]) -> bool:
    return any(has_descriptor(each) if isinstance(each, tuple) else is_triton_descriptor(each) for each in values)
