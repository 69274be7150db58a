"""`tilefit engine-configs`."""

import os
import shlex
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tilefit.db.records import Trial, knobs_of, words
from tilefit.db.settings import seconds
from tilefit.tuner.engines import require_installed
from tilefit.tuner.engines.moe_configs import ENGINES, MEASURER, TRIALS, USUAL_BATCH_SIZES
from tilefit.tuner.settings import Settings
from tilefit.tuner.workers.pool import Pool

from ..options import AsJson, Seed, Timeout, Trials
from ..output import microseconds, note, print_json, print_table, speed_up
from ..progress import note_time
from ..selection import Ep, Quant, Tp

if TYPE_CHECKING:
    from tilefit.tuner.engines.moe_configs.engine import MoeEngine
    from tilefit.tuner.engines.moe_configs.layer import Problem
    from tilefit.tuner.engines.moe_configs.search import Outcome
    from tilefit.tuner.engines.moe_configs.tuning import TunedLayer

Engine = Annotated[str, typer.Option(metavar="NAME", help="vllm or sglang, which must be installed here.")]
Model = Annotated[
    str, typer.Option("--model", metavar="MODEL", help="A config.json, its folder, a hub id or a preset.")
]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder that the engine's variable is to name.")]
BatchSizes = Annotated[
    str | None, typer.Option(metavar="LIST", help="Token counts, as in 1,16,256. By default the engines' 18, to 4096.")
]


def engine_configs(
    engine: Engine,
    model: Model,
    out: Out,
    tp: Tp = 1,
    ep: Ep = 1,
    quant: Quant = None,
    batch_sizes: BatchSizes = None,
    trials: Trials = TRIALS,
    seed: Seed = Settings.seed,
    timeout: Timeout = None,
    as_json: AsJson = False,
) -> None:
    """Tune the Triton MoE kernel of vLLM or SGLang, and write the config files that the engine loads."""
    began = time.monotonic()
    settings, limit = Settings(trials=trials, seed=seed), seconds("--timeout", timeout)
    root = out.expanduser().absolute()
    if (name := engine.strip().lower()) not in ENGINES:
        raise ValueError(f"--engine must be {' or '.join(ENGINES)}, got {engine!r}")
    if root.exists() and not root.is_dir():
        raise ValueError(f"--out must be a folder, and {out} is a file")
    with Pool.for_tuning(measurer=MEASURER) as pool:
        # Imported only now, while the workers' server imports much the same.
        from tilefit.tuner.engines.moe_configs.shapes import layers_of
        from tilefit.tuner.engines.moe_configs.tuning import ConfigFolder
        from tilefit.tuner.run.machine import Machine
        from tilefit.tuner.workloads.selection import batch_sizes_of

        sizes = batch_sizes_of(batch_sizes) or USUAL_BATCH_SIZES
        problems = layers_of(name, model, tp, ep, quant)
        require_installed(name)
        machine = Machine(pool, limit)
        machine.seconds["starting"] = time.monotonic() - began
        folder = ConfigFolder(machine, ENGINES[name], root)
        note(f"{folder.engine.title} {folder.installed.version} on {machine.host.device.name}")
        layers = []
        for problem in folder.one_for_each_file(problems):
            note(f"Tuning {_shape(problem)}")
            layers.append(folder.tune(problem, sizes, settings, _note_search))
            if not as_json:
                _print_layer(layers[-1])
    if as_json:
        print_json({"environment": {folder.engine.variable: root}, "layers": list(map(_document, layers))})
    if any(layer.files for layer in layers):
        _advise(folder.engine, root, note if as_json else print)
    _note_failures([trial for layer in layers for trial in layer.failed])
    note_time(machine.seconds, len(machine.builds), began)
    if failed := [size for layer in layers for size in layer.sizes if size.error]:
        note("\n".join(f"error: {size.tokens} tokens: {size.error}" for size in failed))
        raise typer.Exit(1)


def _shape(problem: "Problem") -> str:
    implied = {**problem._field_defaults, "m": problem.m, "dtype": None}
    return words({key: value for key, value in problem._asdict().items() if implied.get(key) != value})


def _note_search(tokens: int, outcome: "Outcome") -> None:
    tuned = outcome.tuned
    note(f"  {tokens} tokens, {tuned.trials} trials: {f'{microseconds(tuned.us)} µs' if tuned.us else tuned.status}")


def _note_failures(failed: Sequence[Trial]) -> None:
    for status, count in Counter(trial.status for trial in failed).items():
        first = next(trial for trial in failed if trial.status == status)
        note(f"Failed trials: {count} {status}, such as {words(knobs_of(first.config))}: {first.reason}")


def _print_layer(layer: "TunedLayer") -> None:
    baselines = list(layer.sizes[0].baselines)
    numeric = ["tokens", "µs", *(header for name in baselines for header in (f"{name} µs", f"gain over {name}"))]
    rows = (
        (
            size.tokens,
            microseconds(size.us),
            *(cell for us in size.baselines.values() for cell in (microseconds(us), speed_up(us, size.us))),
            size.config and words(knobs_of(size.config)),
        )
        for size in layer.sizes
    )
    print(f"\n{_shape(layer.problem)}: times of the whole layer\n")
    print_table([*numeric, "config"], rows, numeric=numeric)
    print()
    for name in baselines:
        if gains := [us / size.us for size in layer.sizes if size.us and (us := size.baselines[name])]:
            mean = statistics.geometric_mean(gains)
            print(f"Gain over the {name} configs: {mean:.3f}× in the geometric mean, and {max(gains):.3f}× at most.")
        if failed := [str(size.tokens) for size in layer.sizes if size.us and not size.baselines[name]]:
            note(f"warning: the {name} config failed or gave a wrong result at {', '.join(failed)} tokens")
    for path in layer.files:
        print(f"Wrote {path}")
    for path in layer.backups:
        print(f"Kept the earlier file as {path}")


def _document(layer: "TunedLayer") -> dict[str, Any]:
    sizes = [
        {
            "tokens": size.tokens,
            "config": size.config and knobs_of(size.config),
            "us": size.us,
            **{f"{name}_us": us for name, us in size.baselines.items()},
            "error": size.error,
        }
        for size in layer.sizes
    ]
    problem = {key: value for key, value in layer.problem._asdict().items() if key != "m"}
    return {
        "problem": problem,
        "files": layer.files,
        "backups": layer.backups,
        "failures": Counter(trial.status for trial in layer.failed),
        "sizes": sizes,
    }


def _advise(engine: "MoeEngine", root: Path, show: Callable[[str], None]) -> None:
    show(f"\nServe with:\n  export {engine.variable}={shlex.quote(str(root))}")
    show(f"{engine.title} reads the files only for its Triton MoE kernel, which `{engine.backend_option}` selects.")
    if (other := os.environ.get(engine.variable)) and Path(other).resolve() != root.resolve():
        note(f"warning: {engine.variable} now names {other}, whose files were neither raced nor copied")
