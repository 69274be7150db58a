"""From a layer to its files: what the engine runs now, the searches, and the engine's own reading of the result."""

import pkgutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tilefit.db.records import Trial
from tilefit.kernels.core.spec import Config

from ...run.machine import Machine
from ...settings import Settings
from ...workers.worker import Future, Value
from . import USUAL_BATCH_SIZES
from .engine import Lookup, MoeEngine, by_product, joined
from .files import copy_missing, write_table
from .layer import Problem
from .measurer import EngineMeasurer
from .search import Contest, Outcome, search
from .space import tilings


class TunedSize(NamedTuple):
    """Times are in µs for the whole layer, from one race."""

    tokens: int
    config: Config | None
    us: float | None
    baselines: Mapping[str, float | None]
    """Of `default`, and of `shipped` and `previous` if there are such files. None where that config did not pass."""
    error: str | None


@dataclass
class TunedLayer:
    problem: Problem
    sizes: list[TunedSize] = field(default_factory=list)
    failed: list[Trial] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    backups: list[Path] = field(default_factory=list)


class ConfigFolder:
    """The folder that the engine's variable is to name. `location` is the `MoeEngine`, as `module:Class`."""

    def __init__(self, machine: Machine, location: str, root: Path) -> None:
        self.engine: MoeEngine = pkgutil.resolve_name(location)()
        if machine.host.device.interprets and self.engine.needs_gpu:
            raise ValueError(f"tuning the kernel of {self.engine.title} needs an NVIDIA GPU, and none is in use here")
        self._machine = machine
        self._location = location
        self._root = root
        self.installed = self._answer(machine.measurer.call(EngineMeasurer.describe_engine, location))
        root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()  # A folder that takes no files must not cost a whole run.
        copy_missing(self.engine.carried_over(self.installed.shipped, root))

    def one_for_each_file(self, problems: Sequence[Problem]) -> list[Problem]:
        """The first of those that share a file. Raises ValueError for any whose files cannot be improved on."""
        firsts: dict[str, Problem] = {}
        for problem in problems:
            name = self._look_up(problem, [], None).names[0]
            if path := self.engine.unraced_file(name, [self._root, self.installed.shipped]):
                raise ValueError(f"{self.engine.title} runs this layer with {path}, which this command cannot time")
            if fault := self._machine.pool.wait(self._ask_loader(problem, [], self._root)).fault:
                raise ValueError(
                    f"{self.engine.title} cannot read {name} in {self._root}; mend or move it. {fault.reason}"
                )
            firsts.setdefault(name, problem)
        return list(firsts.values())

    def tune(
        self, problem: Problem, sizes: Sequence[int], settings: Settings, on_search: Callable[[int, Outcome], None]
    ) -> TunedLayer:
        """Writes the layer's files, unless no size found a config. `on_search` hears of each search that ends."""
        # The engine takes the nearest size's entry however far that is, so the untuned sizes need entries too.
        current = self._look_up(problem, sorted({*sizes, *USUAL_BATCH_SIZES}), self._root)
        baselines = self._baselines(problem, sizes, current)
        layer = TunedLayer(problem)
        results: dict[int, TunedSize] = {}
        best = {size: current.configs[size] for size in sizes}
        for space_of in [self._for_both, self._for_down] if self.engine.has_down_files else [self._for_both]:
            contests = {
                size: Contest([config, *baselines[size].values()], space_of(problem._replace(m=size), config))
                for size, config in best.items()
            }
            outcomes = search(self._machine, self._location, self.installed.kernels, problem, contests, settings)
            for size, outcome in outcomes:
                on_search(size, outcome)
                layer.failed += outcome.failed
                results[size] = _result(size, outcome, baselines[size])
            best = {size: result.config for size, result in results.items() if result.config}
        layer.sizes = [results[size] for size in sorted(results)]
        if best:
            self._write(layer, current.names, current.configs | best)
        return layer

    def _baselines(self, problem: Problem, sizes: Sequence[int], current: Lookup) -> dict[int, dict[str, Config]]:
        """For each size, the configs that ours must not be slower than."""
        asked = self._machine.measurer.call(EngineMeasurer.defaults, self._location, problem, sizes)
        tables = {"default": self._answer(asked)}
        shipped = self._look_up(problem, list(current.configs), None)
        if shipped.has_file:
            tables["shipped"] = shipped.configs
        if current.has_file and current.configs != shipped.configs:
            tables["previous"] = current.configs
        return {size: {name: table[size] for name, table in tables.items()} for size in sizes}

    def _for_both(self, problem: Problem, incumbent: Config) -> list[Config]:
        return [joined({**each, **self.engine.fixed_knobs}) for each in tilings(problem, self._machine.host.device)]

    def _for_down(self, problem: Problem, incumbent: Config) -> list[Config]:
        """Both products read one sorting of the tokens, so their tiles must be equally tall."""
        up, _ = by_product(incumbent)
        device = self._machine.host.device
        downs = tilings(problem, device, up["BLOCK_SIZE_M"])
        if problem.quant == "fp8-block" and device.has_tma:
            downs += [each | {"USE_TMA": True} for each in downs]
        return [joined(up, down) for down in downs]

    def _write(self, layer: TunedLayer, names: Sequence[str], configs: Mapping[int, Config]) -> None:
        for product, name in enumerate(names):
            layer.files.append(self.engine.folder_in(self._root) / name)
            entries = {size: by_product(config)[product] for size, config in configs.items()}
            layer.backups += filter(None, [write_table(layer.files[-1], entries)])
        if self._look_up(layer.problem, list(configs), self._root).configs != configs:
            raise RuntimeError(f"{layer.files[0]} is written, but {self.engine.title} reads another file in its place")

    def _ask_loader(self, problem: Problem, sizes: Sequence[int], root: Path | None) -> Future[Lookup]:
        return self._machine.measurer.call(EngineMeasurer.look_up, self._location, problem, sizes, root)

    def _look_up(self, problem: Problem, sizes: Sequence[int], root: Path | None) -> Lookup:
        return self._answer(self._ask_loader(problem, sizes, root))

    def _answer(self, future: Future[Value]) -> Value:
        if fault := self._machine.pool.wait(future).fault:
            raise RuntimeError(f"{self.engine.title} failed in the measuring worker: {fault.reason}")
        return future.value


def _result(size: int, outcome: Outcome, baselines: Mapping[str, Config]) -> TunedSize:
    times = {name: outcome.us_of(config) for name, config in baselines.items()}
    if outcome.tuned.config is None:
        return TunedSize(size, None, None, times, outcome.tuned.error)
    # The incumbent may have kept a tie with a baseline that was a little faster.
    passed = [dict(outcome.tuned.config), *filter(outcome.us_of, baselines.values())]
    winner = min(passed, key=lambda config: outcome.us_of(config) or 0)
    return TunedSize(size, winner, outcome.us_of(winner), times, None)
