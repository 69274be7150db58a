"""One problem's trials, each on its way through the compile pool and the measuring worker."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from tilefit.db.records import Trial, canonical
from tilefit.kernels.core.spec import Config

from ..workers.child import Fault
from ..workers.compiler import Build
from ..workers.worker import Ticket
from .station import Berth, ProblemFailed


@dataclass
class _Open:
    config: Config
    build: Build
    measurement: Ticket | None = None


class Trials:
    """No config is tried twice."""

    def __init__(self, berth: Berth) -> None:
        self._berth = berth
        self._open: dict[str, _Open] = {}
        self._ended: dict[str, Trial] = {}

    @property
    def ended(self) -> list[Trial]:
        return list(self._ended.values())

    @property
    def open(self) -> int:
        return len(self._open)

    @property
    def compiling(self) -> int:
        return sum(each.measurement is None for each in self._open.values())

    def outcome(self, config: Config) -> Trial | None:
        return self._ended.get(canonical(config))

    def start(self, configs: Iterable[Config]) -> None:
        for config in configs:
            key = canonical(config)
            if key not in self._open and key not in self._ended:
                self._open[key] = _Open(config, self._berth.build(config))

    def advance(self) -> bool:
        """Moves each trial on as far as it can go, and says whether any ended."""
        self._berth.require_inputs()
        before = len(self._ended)
        for key, each in list(self._open.items()):
            if each.measurement is None and each.build.done:
                if fault := each.build.fault:
                    self._end(key, None, fault)
                else:
                    best = min((trial.us for trial in self._ended.values() if trial.us), default=math.inf)
                    each.measurement = self._berth.trial(each.config, best)
            elif each.measurement is not None and each.measurement.done:
                fault = each.measurement.fault
                if fault and fault.culprit is None:
                    raise ProblemFailed(f"making its inputs and reference failed: {fault.reason}")
                self._end(key, each.measurement.value, fault)
        return len(self._ended) > before

    def disqualify(self, config: Config, fault: Fault) -> None:
        key = canonical(config)
        reason = f"in the final race: {fault.reason}"
        self._ended[key] = self._ended[key]._replace(status=fault.status, us=None, reason=reason)

    def _end(self, key: str, us: float | None, fault: Fault | None) -> None:
        trial = Trial(len(self._ended), self._open.pop(key).config, "ok", us)
        self._ended[key] = trial._replace(status=fault.status, reason=fault.reason) if fault else trial
