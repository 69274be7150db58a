"""Has one process tune a key, while the others that meet it wait for its winner."""

import functools
import os
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from triton.runtime import Autotuner

from tilefit.db.demand import Item
from tilefit.db.preference import Match
from tilefit.db.records import Race, Trial, canonical, words

from ..results import Tuned
from ..service.queue_client import QueueClient
from ..service.work_units import Finished
from ..workers.handler import reason_of
from .capture import captured
from .key import Key, NotTuned, knobs_in_words
from .tuning import KeyTuning, Outcome
from .workers import Workers

_POLL_SECONDS = 0.2
_NAMED_CONFIGS = 3

_client = functools.cache(QueueClient)
os.register_at_fork(after_in_child=_client.cache_clear)


def tune_once(
    autotuner: Autotuner, key: Key, named: Mapping[str, Any], workers: Workers, say: Callable[[str], None]
) -> Match:
    """Raises NotTuned."""
    if key.device.arch:
        torch.cuda.synchronize()  # The program's work would disturb the times, and may be waiting for another rank.
    item = Item(key.device, key.facts.name, canonical(key.problem))
    with workers.in_use():
        client = _client(os.environ.get("TILEFIT_DB"))
        while True:
            with client.lease_if_any([item]) as lease:
                match = key.match(client.catalog_if_any())
                outcome, began = Outcome(), time.monotonic()
                if lease.held and key.untuned(match):
                    outcome = _tune(autotuner, key, named, match, workers)
                if lease.held and not lease.finish(_finished(item, key, outcome)):
                    continue  # The lease ran out, and the process that has it now decides.
            if outcome.error and match and key.is_settled_by(match):
                say(f"{key} keeps its winner, and its new configs are not tried: {outcome.error}")
                return match
            if outcome.error:
                raise outcome.error
            if outcome.race:
                _report(key, outcome.race, outcome.trials, time.monotonic() - began, say)
                for line in (client.store.advice or "").splitlines():
                    say(line)
                return Match(outcome.race, "user", stale=False)
            if match and not key.untuned(match):
                return match
            time.sleep(_POLL_SECONDS)


def _tune(autotuner: Autotuner, key: Key, named: Mapping[str, Any], match: Match | None, workers: Workers) -> Outcome:
    try:
        with captured(autotuner, key.configs, named) as (kernel, copy_tensors):
            tuning = KeyTuning(workers.machine, kernel, key, match)
            tuning.start_compiling()
            copy_tensors()
            return tuning.run()
    except Exception as error:  # The program's own functions ran, and may raise anything.
        return Outcome(error=NotTuned(reason_of(error)))


def _finished(item: Item, key: Key, outcome: Outcome) -> Finished:
    subject: dict[str, Any] = {"op": item.kernel, "problem": key.problem, "label": words(key.problem)}
    error = str(outcome.error) if outcome.error else None
    result = Tuned(**subject, device=key.device.name, status="failed" if error else "tuned", error=error)
    return Finished(item, result, outcome.records)


def _report(key: Key, race: Race, trials: Sequence[Trial], seconds: float, say: Callable[[str], None]) -> None:
    failures = Counter(trial.status for trial in trials if trial.status != "ok")
    failed = "".join(f", {count} {status.replace('_', ' ')}" for status, count in failures.items())
    winner = race.finalists[0]
    say(
        f"tuned {key} in {seconds:.1f} s ({len(trials)} of {len(key.configs)} configs tried{failed}): "
        f"{knobs_in_words([winner.config])}, {winner.us:,.1f} µs{'' if key.device.arch else ' in the interpreter'}"
    )
    if wrong := [trial for trial in trials if trial.status == "wrong"]:
        more = f"; and {len(wrong) - _NAMED_CONFIGS} more" if len(wrong) > _NAMED_CONFIGS else ""
        say(
            f"warning: these configs of {key.facts.name} disagree with the others, and cannot win: "
            f"{knobs_in_words(trial.config for trial in wrong[:_NAMED_CONFIGS])}{more} ({wrong[0].reason})"
        )
