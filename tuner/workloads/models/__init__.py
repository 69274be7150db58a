"""The problems that one rank of a model runs: its config gives parts, and each part's format gives operators."""

from collections.abc import Sequence
from pathlib import Path

from ...parsing.values import located
from ..jobs import Job, merged, require_few
from .checkpoints import quantization_of
from .engine_rules import rules_of
from .layout import parts_of
from .lowering import steps_of
from .parts import Split
from .plugin_lowering import plugin_steps
from .source import load_config

DEFAULT_BATCH_SIZES = tuple(2**power for power in range(14))


def model_jobs(
    model: str | Path, split: Split, batch_sizes: Sequence[int] | None, quant: str | None, engine: str | None = None
) -> list[Job]:
    rules = None if engine is None else rules_of(engine)
    with located(model):
        config = load_config(model, with_format=quant is None)
        if rules is None:
            steps = steps_of(parts_of(config, split), quantization_of(config, quant))
        else:
            steps = plugin_steps(rules, config, split, quant)
    sizes = batch_sizes or DEFAULT_BATCH_SIZES
    require_few(len(steps) * len(sizes))
    return merged(
        job
        for step, count in steps.items()
        for tokens in (sizes[:1] if step.at_load else sizes)
        for job in step.jobs(tokens, count)
    )
