"""What reports must know of the kernels and of this machine, as the plain data that `tilefit.dashboards` takes."""

import contextlib
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tilefit import kernels
from tilefit.dashboards.page.inputs import PageInputs
from tilefit.dashboards.results import Results, Selection
from tilefit.dashboards.subjects import Call, KernelInfo, Subject
from tilefit.db.location import Location
from tilefit.db.lookup import Catalog
from tilefit.db.records import DeviceId, Fields, Race
from tilefit.kernels.core.choice import deterministic, ranked
from tilefit.kernels.core.device import Device, default_torch_device, identify
from tilefit.kernels.core.proof import is_locked
from tilefit.kernels.core.registry import KERNELS, Target
from tilefit.kernels.core.spec import Kernel, Problem
from tilefit.kernels.custom import load_user_kernels
from tilefit.tuner.engines.model_bench.config import stored_name
from tilefit.tuner.workloads import Job, select
from tilefit.tuner.workloads.jobs import crossed
from tilefit.tuner.workloads.suite import CALLED_BY_ENGINES


def loaded_kernels(imports: Sequence[str] | None) -> dict[str, KernelInfo]:
    load_user_kernels(imports)
    uncalled = frozenset(kernels.__all__) - CALLED_BY_ENGINES
    return {
        name: KernelInfo(kernel.facts, kernel.operators, uncalled, _incidental(kernel, kernel.problem._field_defaults))
        for name, kernel in KERNELS.items()
    }


def local_gpu() -> DeviceId | None:
    device = identify(default_torch_device())
    return None if device.interprets else device.id


def repeated_flags(imports: Sequence[str] | None, location: Location | None) -> str:
    """For the report's commands, which may be run in another folder. A location never shows its password."""
    modules = (str(Path(each).absolute()) if Path(each).is_file() else each for each in imports or ())
    words = [word for module in modules for word in ("--import", module)]
    return shlex.join([*words, "--db", str(location)] if location else words)


def flags_of(keywords: Mapping[str, Any]) -> dict[str, str]:
    """As command-line options, with files by their absolute paths."""
    paths = {name: Path(keywords[name]).expanduser() for name in ("model", "workload") if name in keywords}
    files = {name: path.absolute() for name, path in paths.items() if path.exists()}
    return {f"--{name.replace('_', '-')}": str(value) for name, value in {**keywords, **files}.items()}


def selection_of(selectors: Mapping[str, Any]) -> Selection:
    """What the keywords of `select` name."""
    calls = calls_of(select(**selectors))
    model = stored_name(selectors["model"], selectors.get("quant")) if "model" in selectors else None
    return Selection(calls, flags_of(selectors), model)


def calls_of(jobs: Iterable[Job]) -> list[Call]:
    return [
        Call(job.op, job.kernel.name, job.kernel.stored(job.problem), _incidental(job.kernel, job.problem._asdict()))
        for job in jobs
    ]


def wanted_problems(results: Results) -> list[Subject]:
    """Those of the model or the workload, or without one, every kernel's usual ones."""
    subjects = results.subjects
    if results.selection:
        return [subjects.of(call.kernel, call.problem, call.op) for call in results.selection.calls]
    return [subjects.of(kernel.name, kernel.stored(problem)) for kernel in KERNELS.values() for problem in kernel.usual]


def launch_inputs(results: Results, catalog: Catalog) -> PageInputs:
    launched, defaults = {}, {}
    winners = {winner.race.id for winner in results.winners}
    for race in results.races:
        # The kernel may not be loaded, may no longer take the problem, or may be a user's whose rules raise anything.
        with contextlib.suppress(Exception):
            kernel, device = KERNELS[race.kernel], Device(*race.device)
            (job,) = crossed(Target(kernel.name, kernel, {}), race.problem)
            if race.id in winners and (config := _instead_of_winner(race, kernel, job.problem, catalog)):
                launched[race.id] = config
            if race.heuristic_us and all(each.us != race.heuristic_us for each in race.finalists):
                defaults[race.id] = dict(sorted(kernel.heuristics(job.problem, device)[0].items()))
    return PageInputs(launched=launched, defaults=defaults)


def _instead_of_winner(race: Race, kernel: Kernel, problem: Problem, catalog: Catalog) -> Fields | None:
    """The config that launches get if they pass over the winner, spelled as the race stores it if it is a finalist."""
    device = Device(*race.device)
    winner = kernel.validated(problem, race.finalists[0].config, device)
    # A whole lookup for each of thousands of races would take seconds.
    if winner and not deterministic() and not is_locked(kernel, kernel.variant(winner["variant"]), device, catalog):
        return None
    config = next((each.config for each in ranked(kernel, problem, device, catalog) if not each.locked), None)
    if config is None or config == winner:
        return None
    return next(
        (each.config for each in race.finalists if kernel.validated(problem, each.config, device) == config), config
    )


def _incidental(kernel: Kernel, fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if name in kernel.incidental}
