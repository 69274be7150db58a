"""What is the same for both engines: they choose a config by the same functions, which we answer or listen to."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, NamedTuple
from unittest import mock

import torch

from tilefit.db.records import knobs_of
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.spec import Config

from .layer import Layer, Problem, make_args

_DOWN = "down."
_TRITON_DEFAULTS = {"num_warps": 4, "num_stages": 3}


def joined(up: Config, down: Config | None = None) -> Config:
    """One flat config for the tuner. Without `down`, both products take `up`."""
    own = {} if down is None or down == up else {_DOWN + knob: value for knob, value in down.items()}
    return {"variant": "engine", **up, **own}


def by_product(config: Config) -> tuple[Config, Config]:
    """The entries of the up and the down projection."""
    up = {knob: value for knob, value in knobs_of(config).items() if not knob.startswith(_DOWN)}
    down = {knob.removeprefix(_DOWN): value for knob, value in config.items() if knob.startswith(_DOWN)}
    return up, down or dict(up)


class Lookup(NamedTuple):
    names: list[str]
    """Of the files that the engine asks for: one, or the up and then the down projection's."""
    configs: dict[int, Config]
    """What it runs at the batch sizes in question, and at any others that its files have."""
    has_file: bool


class MoeEngine(ABC):
    """Only the measuring worker may import the engine, by `start`. The methods that follow it need that."""

    title: ClassVar[str]
    variable: ClassVar[str]
    """Names the folder of a user's files."""
    backend_option: ClassVar[str]
    has_down_files: ClassVar[bool] = False
    fixed_knobs: ClassVar[Mapping[str, int]] = {}
    needs_gpu: ClassVar[bool] = True

    loader: ModuleType
    """Has `get_moe_configs` and `get_config_file_name`, and the shipped files in `configs` beside it."""
    kernels: Sequence[Any]
    """The jitted functions that a config is for."""

    def folder_in(self, root: Path) -> Path:
        """Where the files go if the variable names `root`."""
        return root

    def carried_over(self, shipped: Path, root: Path) -> dict[Path, Path]:
        """The shipped files that `root` needs copies of, each with its place there."""
        return {}

    def unraced_file(self, name: str, folders: Sequence[Path]) -> Path | None:
        """A file that changes how the engine runs the configs of `name`, in a way that the tuner does not time."""
        return None

    @abstractmethod
    def start(self) -> str:
        """Imports the engine, sets `loader` and `kernels`, and returns its version."""

    @abstractmethod
    def choose(self, problem: Problem, args: Layer) -> tuple[Config, Config | None]:
        """The engine's own choice for the up projection, and for the down projection if it makes one."""

    @abstractmethod
    def bind(self, problem: Problem, args: Layer) -> Callable[[], torch.Tensor]:
        """A call of the engine's whole layer."""

    def using(self, config: Config) -> contextlib.AbstractContextManager[object]:
        """Within the block, the engine's files seem to hold just this config."""
        up, down = by_product(config)
        return mock.patch.object(
            self.loader, "get_moe_configs", lambda *_, down_moe=False, **__: {1: down if down_moe else up}
        )

    def defaults(self, problem: Problem, sizes: Sequence[int]) -> dict[int, Config]:
        """What the engine runs without any file."""
        with mock.patch.object(self.loader, "get_moe_configs", return_value=None):
            return self._chosen(problem, sizes)

    def look_up(self, problem: Problem, sizes: Sequence[int], root: Path | None) -> Lookup:
        """What the engine's loader finds if the variable names `root`, or is unset."""
        self.loader.get_moe_configs.cache_clear()
        with mock.patch.dict(os.environ, {self.variable: str(root)}):
            if root is None:
                del os.environ[self.variable]
            with self._results_of("get_config_file_name") as names, self._results_of("get_moe_configs") as tables:
                self._chosen(problem, [1])
            listed = {size for table in tables for size in table or () if size > 0}
            configs = self._chosen(problem, sorted({*sizes, *listed}))
        return Lookup(list(dict.fromkeys(names)), configs, any(tables))

    def _chosen(self, problem: Problem, sizes: Sequence[int]) -> dict[int, Config]:
        layout = make_args(problem, Draw("meta"))
        choices = {size: self.choose(problem._replace(m=size), layout) for size in sizes}
        return {size: joined(*(self._completed(each) for each in pair if each)) for size, pair in choices.items()}

    def _completed(self, entry: Config) -> Config:
        """Spells out what is implied, so that equal configs are tried once."""
        if not all(isinstance(value, int | str) for value in entry.values()):
            raise ValueError(f"the entry {entry} holds something other than whole numbers")
        implied = {**_TRITON_DEFAULTS, **self.fixed_knobs}
        return entry | {knob: value for knob, value in implied.items() if knob not in entry}

    @contextlib.contextmanager
    def _results_of(self, name: str) -> Iterator[list[Any]]:
        function, results = getattr(self.loader, name), []

        def listening(*args: Any, **keywords: Any) -> Any:
            results.append(function(*args, **keywords))
            return results[-1]

        with mock.patch.object(self.loader, name, listening):
            yield results
