"""Every operator as a citizen of PyTorch: the dispatcher, `torch.compile`, CUDA graphs, streams and threads."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from calling import assert_match, check, function_of, map_tensors, reference_results, results, tensors_in
from calls import all_calls
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.tolerance import bits

every_call = pytest.mark.parametrize("call", all_calls(), ids=lambda call: f"{call.op}-{call.label}")


class OurOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "tilefit":
            self.seen.append((op, args))
        return op(*args, **(kwargs or {}))


@pytest.fixture
def allclose_takes_fp8(monkeypatch):
    """opcheck finds mutation with `allclose`, which has no fp8 kernel."""
    allclose = torch.allclose

    def widened(a, b, *args, **kwargs):
        return (
            allclose(a.float(), b.float(), *args, **kwargs)
            if a.element_size() == 1
            else allclose(a, b, *args, **kwargs)
        )

    monkeypatch.setattr(torch, "allclose", widened)


@every_call
def test_opcheck(call, device, allclose_takes_fp8):
    with OurOps() as ours:
        check(call, call.make(Draw(device), 3))
    op, args = ours.seen[-1]
    # Memory that an operator leaves unspecified must be the same in the runs that opcheck compares.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}
    finally:
        torch.use_deterministic_algorithms(False)


@every_call
def test_compiles_to_one_graph_for_all_batch_sizes(call, device):
    torch._dynamo.reset()
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function_of(call), backend=backend, fullgraph=True, dynamic=True)
    with torch.fx.experimental._config.patch(use_duck_shape=False), torch._dynamo.config.patch(specialize_float=True):
        for rows in (7, 10, 20):
            check(call, call.make(Draw(device, rows), rows), compiled)
    assert backend.frame_count == 1


@every_call
def test_threads_on_their_own_streams(call, device):
    def work(seed):
        stream = torch.cuda.stream(torch.cuda.Stream()) if device.type == "cuda" else contextlib.nullcontext()
        with stream:
            for _ in range(20 if device.type == "cuda" else 1):
                got = results(call, call.make(Draw(device, seed), 5))
            return [tensor.cpu() for tensor in got]

    with ThreadPoolExecutor(2) as pool:
        outcomes = list(pool.map(work, range(2)))
    for seed, got in enumerate(outcomes):
        assert_match(call, got, reference_results(call, call.make(Draw(device, seed), 5)))


@pytest.mark.gpu
@every_call
def test_graph_captured_at_the_first_call_replays_on_new_inputs(call, device):
    arguments = call.make(Draw(device), 6)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = results(call, arguments)
    for seed in (1, 2):
        fresh = call.make(Draw(device, seed), 6)
        for static, new in zip(tensors_in(arguments), tensors_in(fresh), strict=True):
            bits(static).copy_(bits(new))
        graph.replay()
        assert_match(call, got, reference_results(call, fresh))


@every_call
def test_meta_tensors_give_the_output_shapes(call):
    arguments = call.make(Draw("cpu"), 3)
    want = reference_results(call, arguments)
    returned = tensors_in(want)[: len(want) - len(call.writes)]
    got = function_of(call)(**map_tensors(lambda tensor: tensor.to("meta"), arguments))
    got = [got] if isinstance(got, torch.Tensor) else got or []
    assert [(t.shape, t.dtype) for t in got[: len(returned)]] == [(t.shape, t.dtype) for t in returned]
