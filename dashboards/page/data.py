"""What the dashboard's scripts read. Values that repeat are listed once, and referred to by position."""

import base64
import gzip
import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilefit.db.records import (
    TESTED_TRITONS,
    WHOLE_MODEL,
    DeviceId,
    Fields,
    Race,
    Run,
    Trial,
    minor_version,
    recency,
    words,
)

from ..configs import Positions
from ..gaps import Need, by_shape
from ..results import Results
from ..subjects import Subject, model_key
from ..timings import Timing
from .inputs import ModelSteps, PageInputs
from .names import card_name, peer_names

Json = dict[str, Any]

_REASON_LENGTH = 400


class PageData:
    def __init__(self, results: Results, inputs: PageInputs) -> None:
        self._results = results
        self._inputs = inputs
        self._winners = {winner.race.id: winner for winner in results.winners}
        self._devices, self._subjects, self._runs, self._configs, self._keys = (Positions() for _ in range(5))

    def build(self, needs: Sequence[Need]) -> Json:
        searches, trials = [], []
        for search, tried in self._searches():
            searches.append(search | {"trials": len(tried), "failures": sum(each.status != "ok" for each in tried)})
            trials.append(tried)
        selection = self._results.selection
        return {
            "selectors": {flag: shlex.quote(value) for flag, value in selection.flags.items()} if selection else {},
            "triton": minor_version(self._results.triton),
            "isTritonTested": minor_version(self._results.triton) in TESTED_TRITONS,
            "timings": list(self._timings()),
            "searches": searches,
            "trials": _packed(trials),
            "needs": [self._need(need, batches) for need, batches in by_shape(needs)],
            "models": [self._model(model) for model in self._inputs.models],
            "benchCommand": self._inputs.bench_command,
            "op": self._results.op,
            # These come last, since the above fill them.
            "runs": [self._run(self._results.runs[run_id]) for run_id in self._runs],
            "subjects": _finite([self._subject(subject) for subject in self._every_subject()]),
            "configs": _finite(self._configs.as_configs()),
            "devices": [self._device(device) for device in self._devices],
        }

    def _placed(self, device: DeviceId, subject: Subject) -> Json:
        return {"device": self._devices[device], "subject": self._subjects[subject]}

    def _timings(self) -> Iterator[Json]:
        """A winner that launches pass over is followed by the finalist that they get instead."""
        for timing in self._results.timings:
            yield self._timing(timing)
            if launched := self._inputs.launched.get(timing.id):
                for config, us, spread, _ in self._winners[timing.id].race.finalists:
                    if config == launched and us:
                        # The heuristic that was timed may be passed over too, so there is no gain to show.
                        stand_in = replace(timing, config=config, us=us, spread=spread, heuristic_us=None)
                        yield self._timing(stand_in) | {"standsIn": True}

    def _timing(self, timing: Timing) -> Json:
        return {
            **self._placed(timing.device, timing.subject),
            "run": self._runs[timing.run_id],
            "ordinal": timing.ordinal,
            "won": timing.id in self._winners,
            "config": self._configs.of_config(timing.config),
            "us": _rounded(timing.us),
            "spread": _rounded(timing.spread),
            "noise": _rounded(timing.noise),
            "heuristic": _rounded(timing.heuristic_us),
            "limit": _rounded(self._results.limit_us(timing.cost, timing.device)),
            "cost": timing.cost,
            "peers": [(*peer_names(peer.name), _rounded(peer.us), peer.role == "recorded") for peer in timing.peers],
        }

    def _searches(self) -> Iterator[tuple[Json, Sequence[Trial]]]:
        """Every race, oldest first, with its trials if they were kept, and every search that no config won."""
        results = self._results
        logs = {search.id: search for search in results.searches}
        for race in sorted(results.races, key=lambda race: recency(race.created)):
            log = logs.pop(race.id, None)
            yield self._race(race), log.trials if log else ()
        for log in logs.values():
            placed = self._placed(results.runs[log.run_id].device, results.subject_of(log))
            yield {**placed, "run": self._runs[log.run_id], "state": "failed", "finalists": []}, log.trials

    def _race(self, race: Race) -> Json:
        winner = self._winners.get(race.id)
        launched = self._inputs.launched.get(race.id)
        stored = next((each.config for each in race.finalists if each.us == race.heuristic_us), None)
        default = stored or self._inputs.defaults.get(race.id)
        state = "superseded" if not winner else "passed over" if launched else "stale" if winner.staleness else "in use"
        return {
            **self._placed(race.device, self._results.subject_of(race)),
            "run": self._runs[race.run_id],
            "state": state,
            "isFirst": self._results.had_none_to_borrow(race),
            "heuristic": _rounded(race.heuristic_us),
            "default": default and self._configs.of_config(default),
            "launched": launched and self._configs.of_config(launched),
            "finalists": [
                (self._configs.of_config(each.config), _rounded(each.us), _rounded(each.spread))
                for each in race.finalists
            ],
        }

    def _need(self, need: Need, batches: Sequence[object]) -> Json:
        return {
            **self._placed(need.device, need.subject),
            "batches": batches,
            "status": need.status,
            "detail": need.detail,
            "commands": {each.op: need._replace(subject=each).command(batches) for each in self._aliases(need.subject)},
        }

    def _model(self, model: ModelSteps) -> Json:
        return {
            "id": model.selectors,
            "name": model.title,
            "key": model.benched_as and model_key(model.benched_as),
            "device": self._devices[model.device],
            "leftOut": model.steps[0]["left_out"],
            "steps": [
                {"tokens": step["tokens"], "phase": step["phase"], "parts": list(self._parts(step["parts"]))}
                for step in model.steps
            ],
        }

    def _parts(self, parts: Sequence[Mapping[str, Any]]) -> Iterator[tuple[object, ...]]:
        for part in parts:
            incidental = self._results.kernels[part["kernel"]].incidental
            stored = {name: value for name, value in part["problem"].items() if name not in incidental}
            subject = self._results.subjects.of(part["kernel"], stored, part["op"])
            if self._results.keeps(subject):
                name, recorded, _ = (part["peer"] or "").partition(", recorded")
                peer = name and peer_names(name)[1] + (", timed earlier" if recorded else "")
                times = (_rounded(part[key]) for key in ("us", "limit_us", "peer_us"))
                yield part["layer"], self._subjects[subject], part["count"], part["source"], peer, *times

    def _run(self, run: Run) -> Json:
        return {
            "id": run.id,
            "kind": run.kind,
            "created": f"{run.created:%Y-%m-%d %H:%M}",
            "triton": minor_version(run.versions.get("triton", "?")),
            "vllm": run.versions.get("vllm", "?"),
            "timing": run.timing,
            "source": self._results.sources[run.id],
        }

    def _aliases(self, subject: Subject) -> list[Subject]:
        """The problem under its own operator, and under the others that share its race, which a filter may ask for."""
        ops = self._results.operators_of(subject)
        return [subject, *(self._results.subjects.of(subject.kernel, subject.fields, op) for op in ops)]

    def _every_subject(self) -> list[Subject]:
        return list(
            dict.fromkeys([*self._subjects, *(alias for each in self._subjects for alias in self._aliases(each))])
        )

    def _subject(self, subject: Subject) -> Json:
        kernel = self._results.kernels.get(subject.kernel)
        return {
            "op": subject.op,
            "kernel": subject.kernel,
            "isModel": subject.kernel == WHOLE_MODEL,
            **({"modelKey": model_key(subject.fields.get("model"))} if subject.kernel == WHOLE_MODEL else {}),
            "isAutotuned": subject.is_autotuned,
            "uncalled": kernel is not None and subject.op in kernel.uncalled,
            "key": self._keys[subject.key],
            "fields": subject.fields,
            "label": subject.label,
            "shape": words(subject.shape),
            "batch": next(iter(subject.batch.items()), None),
            "command": subject.tune_command(),
        }

    def _device(self, device: DeviceId) -> Json:
        name = self._results.device_name(device)
        return {
            "id": name,
            "name": card_name(device) + name.removeprefix(device.name),
            "interprets": not device.arch,
            "ceilings": self._results.ceilings[device],
        }


def _packed(searches: Sequence[Sequence[Trial]]) -> str:
    """Trials outnumber all else, so they are compressed, and only the view that shows them unpacks them."""
    configs = Positions()
    rows = [
        [
            (
                each.number,
                configs.of_config(each.config),
                each.status,
                _rounded(each.us),
                (each.reason or "")[:_REASON_LENGTH],
            )
            for each in trials
        ]
        for trials in searches
    ]
    text = json.dumps({"searches": rows, "configs": _finite(configs.as_configs())}, separators=(",", ":"))
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=3, mtime=0)).decode()


def _finite(rows: Sequence[Fields]) -> list[Fields]:
    """A knob or a field may be infinite, which a browser's JSON has no number for."""
    return json.loads(json.dumps(rows, default=dict), parse_constant=str)


def _rounded(us: float | None) -> float | None:
    return None if us is None else float(f"{us:.5g}")
