"""The models of the dashboard's first view: the one that was named, or those whose problems are shipped."""

import contextlib
import logging
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from tilefit.dashboards.page.inputs import ModelSteps
from tilefit.dashboards.results import Results
from tilefit.dashboards.subjects import Call
from tilefit.kernels.core.device import Device
from tilefit.tuner.engines.model_bench.config import prepare_model, stored_name
from tilefit.tuner.estimate import Estimator
from tilefit.tuner.workloads.models import ForwardPass
from tilefit.tuner.workloads.models.parts import Split
from tilefit.tuner.workloads.shipped import SHIPPED_MODELS

from .report_inputs import calls_of, flags_of

_BENCHED_LAYERS = 8


def shipped_calls() -> list[Call]:
    """One for each shape."""
    passes = [
        ForwardPass(each["model"], Split.of(each.get("tp", 1), 1, 1), each.get("quant"), each.get("engine"))
        for each in SHIPPED_MODELS
    ]
    return calls_of(job for forward in passes for step in forward.steps for job in step.jobs(1, 1))


def model_steps(results: Results, selectors: Mapping[str, Any], shipped: bool) -> list[ModelSteps]:
    """A model that was not asked for is offered only on the GPUs that have timed its shapes."""
    devices = [device for device in results.devices if selectors or device.arch]
    if "workload" in selectors or not devices:
        return []
    estimator, found = Estimator(results.location, shipped=shipped), []
    for model in [selectors] if selectors else SHIPPED_MODELS:
        words = shlex.join(word for flag in flags_of(model).items() for word in flag)
        # Benchmarks run on one GPU, so a split model gets them only if it was asked for.
        benched_as = stored_name(model["model"], model.get("quant")) if selectors or "tp" not in model else None
        for device in devices:
            # The device may have no times to go by, or may not run the model's format.
            with contextlib.suppress(ValueError, NotImplementedError), _unremarked():
                steps = estimator.estimate(device=Device(*device), **model)
                if selectors or all(part["source"] != "estimated" for step in steps for part in step["parts"]):
                    found.append(ModelSteps(_title(model), words, device, steps, benched_as))
    return found


def bench_command(selectors: Mapping[str, Any]) -> str | None:
    """What times the named model inside vLLM. None if that benchmark cannot build it."""
    named = {key: selectors[key] for key in ("model", "quant") if key in selectors}
    named = named if "model" in named else {"model": "qwen3-8b", "quant": "fp8-block"}
    try:
        layers = min(prepare_model(named["model"], None, named.get("quant")).layers, _BENCHED_LAYERS)
    except ValueError:
        return None
    flags = flags_of({"engine": "vllm", **named, "layers": layers})
    return shlex.join(["tilefit", "bench", *(word for flag in flags.items() for word in flag)])


@contextlib.contextmanager
def _unremarked() -> Iterator[None]:
    """Listing the model's problems has given its warnings already, and each device would repeat them."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _title(model: Mapping[str, Any]) -> str:
    splits = (f"{key} {model[key]}" for key in ("tp", "ep", "dp") if key in model)
    engine = {"vllm": "in vLLM", "sglang": "in SGLang"}.get(str(model.get("engine")).lower())
    return ", ".join(filter(None, [stored_name(model["model"], None), model.get("quant"), *splits, engine]))
