"""What the dashboard's scripts read. Values that repeat are listed once, and referred to by position."""

import base64
import gzip
import json
from collections.abc import Iterator, Sequence
from typing import Any

from tilefit.db.records import DeviceId, Fields, Race, Run, Trial, minor_version, words

from ..configs import Positions
from ..gaps import Need, by_shape
from ..results import Results
from ..subjects import Subject
from ..timings import Timing

Json = dict[str, Any]

_REASON_LENGTH = 400


class PageData:
    def __init__(self, results: Results) -> None:
        self._results = results
        self._winners = {winner.race.id: winner for winner in results.winners}
        self._devices, self._subjects, self._runs, self._configs, self._keys = (Positions() for _ in range(5))

    def build(self, needs: Sequence[Need]) -> Json:
        searches, trials = [], []
        for search, tried in self._searches():
            searches.append(search | {"trials": len(tried), "failures": sum(each.status != "ok" for each in tried)})
            trials.append(tried)
        return {
            "timings": [self._timing(timing) for timing in self._results.timings],
            "searches": searches,
            "trials": _packed(trials),
            "needs": [self._need(need, batches) for need, batches in by_shape(needs)],
            # These come last, since the above fill them.
            "runs": [self._run(self._results.runs[run_id]) for run_id in self._runs],
            "subjects": [self._subject(subject) for subject in self._subjects],
            "configs": _finite(self._configs.as_configs()),
            "devices": [self._device(device) for device in self._devices],
        }

    def _placed(self, device: DeviceId, subject: Subject) -> Json:
        return {"device": self._devices[device], "subject": self._subjects[subject]}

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
            "peers": [(peer.name, _rounded(peer.us), peer.role == "recorded") for peer in timing.peers],
        }

    def _searches(self) -> Iterator[tuple[Json, Sequence[Trial]]]:
        """Every race, with its trials if they were kept, and every search that no config won."""
        results = self._results
        logs = {search.id: search for search in results.searches}
        for race in results.races:
            log = logs.pop(race.id, None)
            yield self._race(race), log.trials if log else ()
        for log in logs.values():
            placed = self._placed(results.runs[log.run_id].device, results.subject_of(log))
            yield {**placed, "run": self._runs[log.run_id], "state": "failed", "finalists": []}, log.trials

    def _race(self, race: Race) -> Json:
        winner = self._winners.get(race.id)
        return {
            **self._placed(race.device, self._results.subject_of(race)),
            "run": self._runs[race.run_id],
            "state": "superseded" if winner is None else "stale" if winner.staleness else "in use",
            "heuristic": _rounded(race.heuristic_us),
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
            "command": need.command(batches),
        }

    def _run(self, run: Run) -> Json:
        return {
            "id": run.id,
            "kind": run.kind,
            "created": f"{run.created:%Y-%m-%d %H:%M}",
            "triton": minor_version(run.versions.get("triton", "?")),
            "timing": run.timing,
            "source": self._results.sources[run.id],
        }

    def _subject(self, subject: Subject) -> Json:
        kernel = self._results.kernels.get(subject.kernel)
        return {
            "op": subject.op,
            "uncalled": kernel is not None and subject.op in kernel.uncalled,
            "names": sorted(subject.names),
            "key": self._keys[subject.key],
            "label": subject.label,
            "shape": words(subject.shape),
            "batch": next(iter(subject.batch.items()), None),
        }

    def _device(self, device: DeviceId) -> Json:
        return {
            "name": self._results.device_name(device),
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


def _finite(configs: Sequence[Fields]) -> list[Fields]:
    """A knob may be infinite, which a browser's JSON has no number for."""
    return json.loads(json.dumps(configs), parse_constant=str)


def _rounded(us: float | None) -> float | None:
    return None if us is None else float(f"{us:.5g}")
