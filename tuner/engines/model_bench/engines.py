"""Starts and calls a group of engines, each in a process that ends with the group."""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import platformdirs

from tilefit.db.records import canonical
from tilefit.engines import requested_families

from ...workers.pool import Pool
from ...workers.worker import Future, Value
from .. import OFFLINE
from .batches import Batch
from .config import Model
from .in_vllm import Started, VllmWorker

WORKER = "tilefit.tuner.engines.model_bench.in_vllm:VllmWorker"
STOCK, PLUGIN = "stock", "tilefit"

_BACKEND = re.compile(r"(linear|moe)(?:[-_]backend)?\s*[=:]\s*(\w+)")
_OUT_OF_MEMORY = re.compile(r"out of memory|OutOfMemory|Free memory on device|ALLOC_FAILED")
_PLUGIN_WARNING = re.compile(r"(?:WARNING tilefit \(pid \d+\)|Warning: tilefit): (.+)")
_SETTINGS = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # The worker steps the engine itself.
    "VLLM_DEEP_GEMM_WARMUP": "skip",  # It would compile for every batch size, which takes minutes.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}


class DoesNotFit(RuntimeError):
    """The GPU ran out of memory."""


def arms_of(backends: Sequence[str]) -> list[str]:
    """An arm is one way to run the model: vLLM as it comes, with one of its other backends, or with our plugin."""
    others = []
    for backend in (each.strip().lower() for given in backends for each in given.split(",")):
        if not (match := _BACKEND.fullmatch(backend)):
            raise ValueError(f"--backend must be linear=NAME or moe=NAME, as in linear=humming, got {backend!r}")
        others.append(f"{match[1]}={match[2]}")
    return [STOCK, *dict.fromkeys(others), PLUGIN]


def cache_folder() -> Path:
    return platformdirs.user_cache_path("tilefit", ensure_exists=True) / "vllm"


class Engines:
    """`pool` has a dedicated `WORKER` for each arm."""

    def __init__(self, pool: Pool, model: Model, arms: Sequence[str]) -> None:
        self._model = model
        self._pool = pool
        self._workers = dict(zip(arms, pool.dedicated, strict=True))
        # vLLM keys what it has compiled by the model's path, so that stays the same from run to run. Other arms get
        # another, so that no process that has just compiled is timed against one that has only loaded.
        identity = canonical([model.config, arms, requested_families()])
        self._folder = cache_folder() / hashlib.sha256(identity.encode()).hexdigest()[:16]

    def start(self, batches: Sequence[Batch], db: str | None, seconds: float) -> dict[str, Started]:
        """All at once, since starting is nearly all work for the CPU."""
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / "config.json").write_text(canonical(self._model.config))
        futures = {}
        for arm, worker in self._workers.items():
            kind, _, backend = arm.partition("=")
            options = {f"{kind}_backend": backend} if backend else {}
            settings = self._environment(arm, db), options, self.log(arm), seconds
            futures[arm] = worker.call(VllmWorker.start, self._model, self._folder, batches, *settings)
        return self._answers(futures, "starting")

    def call_all(self, method: Callable[[VllmWorker, Batch], Value], batch: Batch) -> dict[str, Value]:
        futures = {arm: worker.call(method, batch) for arm, worker in self._workers.items()}
        return self._answers(futures, _running(batch))

    def call(self, arm: str, method: Callable[[VllmWorker, Batch], Value], batch: Batch) -> Value:
        return self._answers({arm: self._workers[arm].call(method, batch)}, _running(batch))[arm]

    def log(self, arm: str) -> Path:
        return self._folder / f"{arm}.log"

    def plugin_warnings(self) -> list[str]:
        return list(dict.fromkeys(_PLUGIN_WARNING.findall(self.log(PLUGIN).read_text(errors="replace"))))

    def _environment(self, arm: str, db: str | None) -> dict[str, str]:
        families = ",".join(requested_families()) or "1"
        return {
            **OFFLINE,
            **_SETTINGS,
            "TILEFIT_ENABLE": families if arm == PLUGIN else "0",
            "VLLM_CACHE_ROOT": str(self._folder / arm),
            "DG_JIT_CACHE_DIR": os.environ.get("DG_JIT_CACHE_DIR", str(cache_folder() / "deep_gemm")),
            **({"TILEFIT_DB": db} if db else {}),
        }

    def _answers(self, futures: Mapping[str, Future[Value]], activity: str) -> dict[str, Value]:
        """Raises at the first fault, without waiting for the others."""
        while True:
            for arm, future in futures.items():
                if future.fault:
                    kind = DoesNotFit if _OUT_OF_MEMORY.search(future.fault.reason) else RuntimeError
                    reason = future.fault.reason.rstrip(".")
                    raise kind(f"vLLM ({arm}) failed while {activity}: {reason}. Its log is {self.log(arm)}")
            if all(future.done for future in futures.values()):
                return {arm: future.value for arm, future in futures.items()}
            self._pool.poll()


@contextlib.contextmanager
def engines_for(model: Model, arms: Sequence[str]) -> Iterator[Engines]:
    with Pool(dedicated=[WORKER] * len(arms)) as pool:
        yield Engines(pool, model, arms)


def _running(batch: Batch) -> str:
    return f"running a {batch.phase} of {batch.tokens:,} tokens"
