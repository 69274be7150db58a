"""Benchmarking one problem: the config that a launch gets, the heuristic and the peers, in one interleaved race."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilefit.db.records import Benchmark, words
from tilefit.kernels.core.choice import Choice
from tilefit.kernels.core.spec import Config

from ..candidates.base import Candidate, LibraryCall
from ..candidates.engine_kernel import engine_kernels
from ..measure.measurer import NO_GRAPH, RaceTimes
from ..measure.timers import Timing
from ..results import Benched
from ..workers.handler import Fault
from ..workers.worker import Task
from .finals import distinct
from .priors import Priors
from .run_log import RunLog
from .trials import ProblemFailed, Trials, failing_alone


@dataclass
class Benchmarking:
    trials: Trials
    engine: str | None
    priors: Priors
    recorded: Mapping[str, float]
    log: RunLog
    fatal_peers: dict[tuple[str, str], str]
    """By kernel and name, why a peer crashed or hung a worker. It does not run again."""

    def __post_init__(self) -> None:
        self._job = job = self.trials.job
        self._engine_peers = engine_kernels(self.engine, job.kernel, job.problem) if self.engine else {}

    def run(self) -> Task[Benched]:
        try:
            result = yield from self._bench()
        except ProblemFailed as failure:
            result = self._result(error=str(failure))
        yield from self.trials.release()
        return result

    def _bench(self) -> Task[Benched]:
        with failing_alone("looking its config up"):
            choices = self.priors.choices(self._job)
        guesses = [choice for choice in choices if choice.source == "heuristic"]
        self.trials.build(guesses[0].config)  # So that both compile at once.
        chosen = yield from self._first_that_builds(choices)
        heuristic = yield from self._first_that_builds(guesses)
        configs = distinct([chosen.config, heuristic.config])
        times = yield from self._race(configs)
        ours, guessed = times.candidates[0], times.candidates[-1]
        # A peer with its host overhead is no fair match, so it does not stand in for a recorded time.
        live = tuple(name for name in self._engine_peers if name in times.peers)
        recorded = {} if live else self.recorded
        self.log.add(
            [
                self._row("tuned", chosen.source, chosen.config, ours),
                self._row("heuristic", "heuristic", heuristic.config, guessed),
                *(self._row("peer", name, None, timing) for name, timing in times.peers.items()),
                *(self._row("recorded", name, None, Timing(us, 0)) for name, us in recorded.items()),
            ]
        )
        cost = self.trials.cost
        limit = cost.limit_us(self.log.run.ceilings)
        return self._result(
            config=chosen.config,
            source=chosen.source,
            us=ours.us,
            spread=ours.spread,
            heuristic_us=guessed.us,
            peers={name: timing.us for name, timing in times.peers.items()},
            engine_peers=live,
            recorded=recorded,
            refused=times.refused,
            tb_per_s=cost.bytes / ours.us / 1e6,
            tflop_per_s=cost.flops / ours.us / 1e6,
            share_of_limit=limit and limit / ours.us,
        )

    def _first_that_builds(self, choices: list[Choice]) -> Task[Choice]:
        """A launch passes over a config that does not compile, so this does too."""
        reason = ""
        for choice in choices:
            build = self.trials.build(choice.config)
            while not build.done:
                yield
            if build.fault is None:
                return choice
            reason = f"{words(choice.config)}: {build.fault.reason}"
        raise ProblemFailed(reason)

    def _race(self, configs: list[Config]) -> Task[RaceTimes]:
        kernel, fatal = self._job.kernel, self.fatal_peers
        own = (name for name in kernel.peers if kernel.peer_applies(name, self._job.problem))
        peers: dict[str, Candidate] = {**{name: LibraryCall(name) for name in own}, **self._engine_peers}
        while True:
            if self._engine_peers:
                # A race in the queue would meet a fatal peer again, and each new worker imports the engine anew.
                yield from self.trials.until_measurer_is_idle()
            barred = {name: fatal[kernel.name, name] for name in peers if (kernel.name, name) in fatal}
            allowed = {name: peer for name, peer in peers.items() if name not in barred}
            outcome = yield from self.trials.race(configs, allowed, one_by_one=True)
            if not isinstance(outcome, Fault):
                return outcome._replace(refused=outcome.refused | barred)
            status, reason, culprit = outcome
            if isinstance(culprit, int):
                raise ProblemFailed(f"{words(configs[culprit])}: {status}: {reason}")
            peer = str(culprit).removesuffix(NO_GRAPH)
            fatal[kernel.name, peer] = f"{status} on {words(self._job.problem._asdict())}: {reason}"

    def _row(self, role: Any, name: str, config: Config | None, timing: Timing) -> Benchmark:
        job = self._job
        return Benchmark(
            run_id=self.log.run.id,
            op=job.op,
            kernel=job.kernel.name,
            problem=job.kernel.stored(job.problem),
            role=role,
            name=name,
            config=config,
            us=timing.us,
            spread=timing.spread,
            cost=self.trials.cost,
        )

    def _result(self, **fields: Any) -> Benched:
        return Benched.of(self._job, self.trials.device.name, run_id=self.log.run.id, **fields)
