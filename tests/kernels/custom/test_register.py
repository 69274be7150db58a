import inspect

import pytest
import torch
import triton
import triton.language as tl

from tilefit.kernels import override, register
from tilefit.kernels.core.device import identify
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.operator import observers
from tilefit.kernels.core.program import Runner
from tilefit.kernels.core.registry import KERNELS
from tilefit.kernels.core.verify import Expectation
from tilefit.tuner.workloads import select

pytestmark = pytest.mark.kernel


@triton.jit
def scale_kernel(x_ptr, out_ptr, size, factor, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + offs, tl.load(x_ptr + offs, mask=offs < size) * factor, mask=offs < size)


@triton.jit
def total_kernel(x_ptr, total_ptr, blocks_ptr, size, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offs) if EVEN else tl.load(x_ptr + offs, mask=offs < size, other=0)
    tl.atomic_add(total_ptr, tl.sum(x))
    tl.store(blocks_ptr, BLOCK)


def launch(kernel, x, out, factor=2.0):
    kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel(), factor)
    return out


def scale(kernel, x, factor=2.0):
    """Multiplies by a factor."""
    assert x.is_cuda
    return launch(kernel, x, torch.empty_like(x), factor)


def make_inputs(m, k, dtype=torch.float32, *, device):
    return torch.randn(m, k, dtype=dtype, device=device)


def registered(wrapper=scale, kernel=scale_kernel, **changes):
    usual = {
        "knobs": {"BLOCK": [16, 32, 64], "num_warps": [1, 2]},
        "inputs": make_inputs,
        "problem": lambda x, *rest: {"m": x.shape[0], "k": x.shape[1], "dtype": x.dtype},
        "reference": lambda x, factor=2.0: x * factor,
        "name": "mine",
    }
    return register(kernel, **usual | changes)(wrapper)


def gate(device, **config):
    """What the tuner's correctness check says of a config."""
    (job,) = select("mine", {"m": 3, "k": 20})
    args = job.kernel.make_args(job.problem, Draw(device))
    expectation = Expectation(job.kernel, job.problem, args)
    Runner(job.kernel, job.problem, args, job.kernel.heuristics(job.problem, identify(device))[0] | config)(args)
    return expectation.fault()


@pytest.fixture
def x(device):
    return torch.arange(60.0, device=device).view(3, 20).clone()


def test_the_operator_is_called_like_its_wrapper(x):
    op = registered()
    assert (op.__name__, op.__doc__, str(inspect.signature(op))) == ("mine", scale.__doc__, "(x, factor=2.0)")
    assert torch.equal(op(x), x * 2) and torch.equal(op(x + 1), x * 2 + 2)
    assert torch.equal(op(x, 3.0), x * 3) and torch.equal(op(factor=4.0, x=x), x * 4)
    assert op(x[:0]).shape == (0, 20)
    with pytest.raises(TypeError, match="unexpected keyword argument 'scale'"):
        op(x, scale=1.0)
    with pytest.raises(TypeError, match="missing a required argument: 'x'"):
        op()


def test_empty_like_keeps_the_strides_that_the_wrapper_relies_on(x):
    out = registered()(x.T)
    assert out.stride() == (1, 20) and torch.equal(out, x.T * 2)


def test_a_wrapper_may_launch_with_run(x):
    def by_run(kernel, x):
        out = torch.empty_like(x)
        for factor, warmup in ((2.0, False), (3.0, True)):
            kernel.run(x, out, x.numel(), factor, grid=(4,), warmup=warmup)
        return out

    assert torch.equal(registered(by_run)(x), x * 2)


def test_a_returned_view_and_a_workspace(x):
    def twice(kernel, x):
        spare = x.new_empty(kernel.config["BLOCK"] + x.numel())[kernel.config["BLOCK"] :]
        return launch(kernel, launch(kernel, x, spare), torch.empty(x.numel(), device="cuda")).view(x.shape)

    assert torch.equal(registered(twice)(x), x * 4)


def test_an_autotuned_kernel_with_heuristics_and_a_zeroed_output(device):
    configs = [triton.Config({"BLOCK": 32}, num_warps=1), triton.Config({"BLOCK": 16}, num_warps=2, maxnreg=64)]
    even = triton.heuristics({"EVEN": lambda args: args["size"] % args["BLOCK"] == 0})

    def total(kernel, x) -> tuple[torch.Tensor, torch.Tensor]:
        sums, block = torch.zeros(1500, device=x.device), x.new_empty((), dtype=torch.int32)
        kernel[lambda meta: (triton.cdiv(meta["size"], meta["BLOCK"]),)](x, sums, block, size=x.numel())
        return sums, block

    op = registered(total, triton.autotune(configs, key=["size"])(even(total_kernel)), knobs=None)
    x = torch.ones(3, 16, device=device)
    for _ in range(2):
        sums, block = op(x)
        assert (sums.tolist(), block.item()) == ([48] + [0] * 1499, 32)
        sums.fill_(7)
    with override(op, configs[1].kwargs, num_warps=2, maxnreg=64):
        assert op(x)[1].item() == 16
    (job,) = select("mine", {"m": 1, "k": 1})
    assert [each["BLOCK"] for each in job.kernel.space(job.problem, identify(device))] == [32, 16]


def test_an_argument_written_in_place(x, device):
    def double(kernel, x):
        launch(kernel, x, x)

    op = registered(double, mutates=["x"], reference=lambda x: x.mul_(2))
    want = x * 4
    assert op(x) is None
    torch.compile(lambda x: op(x), backend="aot_eager", fullgraph=True)(x)
    assert torch.equal(x, want) and gate(device) is None


def test_torch_compile_keeps_one_graph_for_all_batch_sizes(x):
    def plain(kernel, x, factor=2.0):
        return launch(kernel, x, torch.empty_like(x), factor)

    op = registered(plain)
    compiled = torch.compile(lambda x: op(x, factor=3.0) + 1, backend="aot_eager", fullgraph=True, dynamic=True)
    assert torch.equal(compiled(x), x * 3 + 1)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(x.repeat(2, 1)), x.repeat(2, 1) * 3 + 1)


def test_launches_are_observed_under_the_kernels_name(x):
    seen = []
    observers.append(seen.extend)
    try:
        registered()(x)
    finally:
        observers.remove(seen.extend)
    assert [(each.op, tuple(each.problem), each.source) for each in seen] == [("mine", (3, 20, "fp32"), "heuristic")]


def test_the_spec_follows_from_the_declaration(device):
    registered(valid=lambda problem, config: config["BLOCK"] >= problem["k"], flops=lambda problem: problem["m"] * 7)
    (job,) = select("mine", {"m": "3", "k": "40", "dtype": "float16"})
    kernel = job.kernel
    assert (kernel.batch, kernel.sizes, kernel.summary) == ("m", ("k",), "Multiplies by a factor.")
    assert kernel.variants[0].knobs == {"BLOCK": [16, 32, 64], "num_warps": [1, 2]}
    assert {each["BLOCK"] for each in kernel.space(job.problem, identify(device))} == {64}
    assert kernel.heuristics(job.problem._replace(k=1), identify(device))[0]["BLOCK"] == 32
    assert kernel.cost(job.problem)[:2] == (2 * 3 * 40 * 2, 21)
    with pytest.raises(ValueError, match="`valid` accepts no config"):
        select("mine", {"m": 1, "k": 65})


def test_the_gate_passes_a_right_kernel_and_stops_a_wrong_one(device):
    registered()
    assert gate(device) is None
    registered(reference=lambda x, factor: x * 2.02)
    assert "returned_0" in gate(device)
    registered(reference=lambda x, factor: x * 2.02, tolerance=0.02)
    assert gate(device) is None
    registered(reference=lambda x, factor: x[0])
    with pytest.raises(ValueError, match=r"reference returns shapes \[\[20\]\], but the wrapper returns \[\[3, 20\]\]"):
        gate(device)


def reads_values(m, k, dtype=torch.float32, *, device):
    x = torch.randn(m, k, device=device)
    return [x / x.abs().max().item()]


@pytest.mark.parametrize("inputs", [make_inputs, reads_values, lambda m, k, dtype=torch.float32: torch.randn(m, k)])
def test_plain_input_makers_are_seeded_and_give_layouts(inputs, device):
    registered(inputs=inputs)
    (job,) = select("mine", {"m": 3, "k": 20})
    state = torch.get_rng_state()
    first, again, other = (job.kernel.make_args(job.problem, Draw(device, seed)).x for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other) and first.device == device
    assert torch.equal(torch.get_rng_state(), state)
    layout = job.kernel.make_args(job.problem, Draw("meta"))
    assert layout.x.is_meta and layout.returned_0.shape == (3, 20) and layout.factor == 2.0


OUTSIDE = torch.empty(60)


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        (lambda kernel, x: launch(kernel, x.T.contiguous(), torch.empty_like(x)), "`contiguous` computes or copies"),
        (lambda kernel, x: launch(kernel, x, torch.empty_like(x)) + 1, "`add` computes"),
        (lambda kernel, x: launch(kernel, x, torch.ones_like(x)), "`ones_like` computes"),
        (lambda kernel, x: launch(kernel, x, torch.empty_like(x).zero_()), "`zero_` computes"),
        (lambda kernel, x: launch(kernel, x, x), "must not return an argument"),
        (lambda kernel, x: launch(kernel, x, x.new_empty(99))[:60], "must be the whole of one"),
        (lambda kernel, x: launch(kernel, OUTSIDE, torch.empty_like(x)), "from outside the wrapper"),
        (lambda kernel, x: launch(scale_kernel, x, torch.empty_like(x), x.data_ptr()), "launch only the `kernel`"),
        (lambda kernel, x: kernel[1,](x, x, 1, 2.0, BLOCK=16), "BLOCK is a knob"),
        (lambda kernel, x: kernel[1,](x, x, 1), "without factor"),
        (lambda kernel, x: kernel[1,](x, x, 1, 2.0), "nothing to check"),
        (lambda kernel, x, y: None, "`inputs` must return x, y, but returned 1"),
        (lambda kernel, x: x.shape[5], r"IndexError.*\(test_register.py, line \d+\)"),
    ],
)
def test_a_wrapper_that_cannot_be_planned_is_refused_with_the_cause(wrapper, message):
    registered(wrapper)
    with pytest.raises(ValueError, match=message):
        select("mine", {"m": 3, "k": 20})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"problem": lambda x, factor: {"m": 3}}, "must return a dict of m, k, dtype"),
        ({"problem": lambda x, factor: {"m": 20, "k": 3}}, "no call would find the result"),
        ({"problem": lambda x, factor: {"m": 3, "k": 20.0}}, "k must be of type int"),
        ({"inputs": lambda m, k, device: torch.randn(m, k, device="meta").T.view(m * k)}, "`inputs` failed for m=3"),
    ],
)
def test_functions_that_disagree_are_refused_before_tuning(changes, message):
    registered(**changes)
    with pytest.raises(ValueError, match=message):
        select("mine", {"m": 3, "k": 20})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kernel": scale}, "takes a @triton.jit function"),
        ({"knobs": None}, "knobs must map"),
        ({"knobs": {"BLOK": [16]}}, "'BLOK' is neither a parameter of scale_kernel"),
        ({"knobs": {"BLOCK": 16}}, "must have a list of values"),
        ({"knobs": {"BLOCK": [object()]}}, "stored by name, but <object"),
        ({"knobs": {"BLOCK": [lambda: 1, lambda: 2]}}, "would both be stored as <lambda>"),
        ({"knobs": {"BLOCK": range(1000), "size": range(1000)}}, "above the limit of 100,000"),
        ({"knobs": [{"BLOCK": 16}]}, "must hold triton.Config"),
        ({"inputs": lambda m, eps=0.1: None}, "problem keys.*eps=0.1"),
        ({"reference": None}, "reference must be a function"),
        ({"mutates": "out"}, "`mutates` names 'out'"),
        ({"tolerance": -1}, "relative error"),
        ({"wrapper": lambda *args: None}, "must take the kernel and then plain parameters"),
        ({"name": "my kernel"}, "ASCII identifier"),
        ({"name": "fp8_scaled_mm"}, "is taken"),
    ],
)
def test_a_bad_declaration_is_refused_at_once(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        registered(**changes)
    assert "mine" not in KERNELS


@pytest.mark.gpu
def test_a_first_call_inside_a_cuda_graph(x):
    op = registered()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = op(x)
    x += 1
    graph.replay()
    assert torch.equal(out, x * 2)
