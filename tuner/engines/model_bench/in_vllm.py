"""A worker that holds one vLLM engine, and runs batches through it."""

import contextlib
import importlib.metadata
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from tilefit import kernels

from ...measure.measurer import Host, describe_host
from ...workers.handler import Handler
from .batches import GENERATED_TOKENS, TOKENS_PER_STEP, Batch
from .config import Model
from .trace import Event, kernel_times
from .weights import seed_weights

_WARM_STEPS, _TIMED_STEPS, _SCORED_STEPS = 4, 12, 4
_WARM_REPLAYS, _TIMED_REPLAYS = 2, 10
_TIMED_PREFILLS = 5
_SCORED_SEQUENCES, _SCORED_TOKENS = 8, 128
_LEAST_MEMORY_SHARE = 0.01  # vLLM refuses to start with less than this free. The cache's size is given in bytes.


class Started(NamedTuple):
    host: Host
    operators: frozenset[str]
    """Those that the plugin ran while the engine started."""


class Sample(NamedTuple):
    wall_us: float
    graph_us: float | None
    """None where the step is not one CUDA graph."""


class VllmWorker(Handler):
    def start(
        self,
        model: Model,
        folder: Path,
        batches: Sequence[Batch],
        environment: Mapping[str, str],
        options: Mapping[str, str],
        log: Path,
        seconds: float,
    ) -> Started:
        self.announce(None, seconds)
        with log.open("w") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        os.environ.update(environment)
        host = describe_host()
        if host.device.interprets:
            return Started(host, frozenset())
        self._vocabulary, self._seconds = model.vocabulary, seconds
        with kernels.record() as recording:
            self._llm = _start_engine(model, folder, batches, options)
        host = host._replace(versions={**host.versions, "vllm": importlib.metadata.version("vllm")})
        return Started(host, frozenset(each["op"] for each in recording.problems))

    def logprobs(self, batch: Batch) -> list[float]:
        """Of tokens that are the same in every engine. Whatever the batch needs compiled is compiled here."""
        self.announce(None, self._seconds)
        if batch.phase == "prefill":
            outputs = self._generate(batch, prompt_logprobs=0)
            scored = (zip(each.prompt_token_ids[1:], each.prompt_logprobs[1:], strict=True) for each in outputs)
            return [found[token].logprob for positions in scored for token, found in positions]
        tokens = list(range(_SCORED_TOKENS))
        outputs = self._generate(batch, logprob_token_ids=tokens)[:_SCORED_SEQUENCES]
        middle = GENERATED_TOKENS // 2  # By then no sequence is in its prefill, and none has ended.
        steps = (step for each in outputs for step in each.outputs[0].logprobs[middle : middle + _SCORED_STEPS])
        return [step[token].logprob for step in steps for token in tokens]

    def sample(self, batch: Batch) -> Sample:
        if batch.phase == "prefill":
            return Sample(min(self._prefill_us(batch) for _ in range(_TIMED_PREFILLS)), None)
        with self._decoding(batch) as step:
            wall_us = statistics.median(_wall_us(step) for _ in range(_TIMED_STEPS))
            graph = _only_graph(step)
            return Sample(wall_us, None if graph is None else _graph_us(graph))

    def profile(self, batch: Batch) -> dict[str, float]:
        """GPU µs by kernel. The profiler slows every later launch of the process, so wall times must come first."""
        if batch.phase == "prefill":
            return _profiled(lambda: self._generate(batch))
        with self._decoding(batch) as step:
            graph = _only_graph(step)
            return _profiled(step if graph is None else graph.replay)

    def _requests(self, batch: Batch, **scoring: Any) -> tuple[list[dict[str, list[int]]], list[Any]]:
        """Each sequence may only repeat its first token, so that every engine routes the same tokens to experts."""
        from vllm import SamplingParams

        prompts = batch.prompts(self._vocabulary)
        tokens = GENERATED_TOKENS if batch.phase == "decode" else 1
        fixed = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0, "detokenize": False}
        return [{"prompt_token_ids": prompt} for prompt in prompts], [
            SamplingParams(allowed_token_ids=prompt[:1], **fixed, **(scoring if number < _SCORED_SEQUENCES else {}))
            for number, prompt in enumerate(prompts)
        ]

    def _generate(self, batch: Batch, **scoring: Any) -> list[Any]:
        return self._llm.generate(*self._requests(batch, **scoring), use_tqdm=False)

    def _prefill_us(self, batch: Batch) -> float:
        requests = self._requests(batch)
        return _wall_us(lambda: self._llm.generate(*requests, use_tqdm=False))

    @contextlib.contextmanager
    def _decoding(self, batch: Batch) -> Iterator[Callable[[], None]]:
        """Gives a function that takes one step in which every sequence decodes."""
        engine = self._llm.llm_engine
        for number, (prompt, parameters) in enumerate(zip(*self._requests(batch), strict=True)):
            engine.add_request(str(number), prompt, parameters)

        def step() -> None:
            if len(engine.step()) != batch.sequences:
                raise RuntimeError(f"it did not decode {batch.sequences} sequences at once; use smaller --batch-sizes")

        while engine.has_unfinished_requests() and len(engine.step()) < batch.sequences:
            pass
        for _ in range(_WARM_STEPS):
            step()
        yield step
        while engine.has_unfinished_requests():
            engine.step()


def _start_engine(model: Model, folder: Path, batches: Sequence[Batch], options: Mapping[str, str]) -> Any:
    from vllm import LLM
    from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader

    @register_model_loader("dummy")
    class SeededLoader(DummyModelLoader):
        def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
            super().load_weights(model, model_config)
            seed_weights(model)

    return LLM(
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        language_model_only="vision_config" in model.config,
        enable_prefix_caching=False,
        max_model_len=max(batch.length for batch in batches) + GENERATED_TOKENS,
        max_num_seqs=max(batch.sequences for batch in batches),
        max_num_batched_tokens=TOKENS_PER_STEP,
        kv_cache_memory_bytes=model.cache_bytes_per_token * max(batch.cached_tokens for batch in batches) * 9 // 8,
        gpu_memory_utilization=_LEAST_MEMORY_SHARE,
        compilation_config={"cudagraph_capture_sizes": [each.tokens for each in batches if each.phase == "decode"]},
        **options,
    )


def _wall_us(run: Callable[[], object]) -> float:
    began = time.perf_counter()
    run()
    return (time.perf_counter() - began) * 1e6


def _only_graph(step: Callable[[], None]) -> torch.cuda.CUDAGraph | None:
    """The CUDA graph that holds a step's whole forward pass, if one does. Replaying it repeats that step's work."""
    graph_class = torch.cuda.CUDAGraph
    with mock.patch.object(graph_class, "replay", autospec=True, side_effect=graph_class.replay) as replay:
        step()
    torch.cuda.synchronize()
    return replay.call_args.args[0] if replay.call_count == 1 else None


def _graph_us(graph: torch.cuda.CUDAGraph) -> float:
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(_WARM_REPLAYS + _TIMED_REPLAYS)]
    for end in ends:
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    timed = ends[_WARM_REPLAYS - 1 :]
    return statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(timed)) * 1e3


def _profiled(run: Callable[[], object]) -> dict[str, float]:
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    on_gpu = [each for each in profiler.events() if each.device_type == torch.autograd.DeviceType.CUDA]
    if not on_gpu:
        raise RuntimeError("PyTorch's profiler saw no kernel, as happens when another profiler holds the GPU")
    return kernel_times(Event(each.name, each.time_range.start, each.time_range.end) for each in on_gpu)
