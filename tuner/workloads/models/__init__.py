"""The problems that one rank of a model runs: its config gives parts, and each part's format gives operators."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tilefit.engines import DEFAULT_FAMILIES, requested_families

from ...parsing.values import located
from ..jobs import Job, merged, require_few
from .checkpoints import quantization_of
from .engine_rules import rules_of
from .layouts import parts_of
from .lowering import steps_of
from .parts import Phase, Split
from .plugin_lowering import NEVER_OURS, plugin_steps
from .source import load_config
from .steps import Step

DEFAULT_BATCH_SIZES = tuple(2**power for power in range(14))
LEAST_PREFILL = 512

_logger = logging.getLogger(__name__)


def phase_of(tokens: int) -> Phase:
    """The likelier phase of a step of this size."""
    return "prefill" if tokens >= LEAST_PREFILL else "decode"


class ForwardPass:
    """All that our operators could run for a model, or with an `engine`, what its plugin launches."""

    def __init__(self, model: str | Path, split: Split, quant: str | None, engine: str | None) -> None:
        engine_rules = None if engine is None else rules_of(engine)
        with located(model):
            config = load_config(model, with_format=quant is None)
            if engine_rules is None:
                found = steps_of(parts_of(config, split), quantization_of(config, quant))
            else:
                quantization = quantization_of(config, quant, engine_rules.name.lower())
                rules = engine_rules(config, quantization, split, requested_families() or DEFAULT_FAMILIES)
                found, split = plugin_steps(rules, config), rules.split()
        self._engine = engine_rules and engine_rules.name
        self._attention_groups = split.dense.ranks // split.attention.ranks
        self.steps = {each: count for each, count in found.items() if isinstance(each, Step)}
        self.left_out = [*(each for each in found if isinstance(each, str)), *NEVER_OURS]

    def jobs(self, batch_sizes: Sequence[int] | None) -> list[Job]:
        """The problems of every path. Each size counts those of its likelier phase, so the others have a count of 0."""
        if self._engine:
            _logger.warning(f"left to {self._engine}: {', '.join(self.left_out)}")
        sizes = batch_sizes or DEFAULT_BATCH_SIZES
        require_few(len(self.steps) * len(sizes))
        return merged(
            job if step.at_load else replace(job, count_by_tokens=((tokens, job.count),))
            for step, count in self.steps.items()
            for tokens in (sizes[:1] if step.at_load else sizes)
            for job in step.jobs(tokens, count if step.runs_in(phase_of(tokens)) else 0)
        )

    def calls(self, tokens: int, phase: Phase) -> Iterator[tuple[str, Job]]:
        """Those of one step, each with its layer's name. After data-parallel attention, all groups' tokens meet."""
        for step, count in self.steps.items():
            if step.runs_in(phase) and not step.at_load:
                rows = tokens if step.in_attention else tokens * self._attention_groups
                yield from ((step.layer, job) for job in step.jobs(rows, count) if job.count)
