"""What `triton.autotune`, `triton.Config` and `triton.heuristics` mean for a registered kernel."""

import enum
import threading

import numpy
import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given
from hypothesis import strategies as st
from results import filled, race

from tilefit.db.records import Finalist
from tilefit.kernels import override, register
from tilefit.kernels.core.device import identify
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.plan import Unsupported
from tilefit.kernels.core.program import Runner
from tilefit.kernels.core.registry import KERNELS
from tilefit.kernels.core.verify import Expectation
from tilefit.tuner.workers.pickling import PickledKernels
from tilefit.tuner.workloads import select

pytestmark = pytest.mark.kernel

BLOCKS = 32, 64, 128


@triton.jit
def sums_kernel(x_ptr, out_ptr, k, BLOCK: tl.constexpr, SHIFT: tl.constexpr = 0):
    """Right only if a row fits in the block. The block's size goes after the sums."""
    offs = tl.arange(0, BLOCK)
    row = tl.load(x_ptr + tl.program_id(0) * k + offs, mask=offs < k, other=0.0)
    tl.store(out_ptr + tl.program_id(0), tl.sum(row) + SHIFT)
    tl.store(out_ptr + tl.num_programs(0), BLOCK)


def sums(kernel, x):
    out = x.new_empty(len(x) + 1)
    kernel[(len(x),)](x, out, x.shape[1])
    return out


def configs(blocks=BLOCKS, **options):
    return [triton.Config({"BLOCK": block}, **options) for block in blocks]


def wide_enough(configs, args, **keywords):
    return [each for each in configs if each.kwargs["BLOCK"] >= (args | keywords)["k"]]


def pruned(prune=wide_enough, listed=None, kernel=sums_kernel, **pruning):
    return triton.autotune(listed or configs(), ["k"], {"early_config_prune": prune, **pruning})(kernel)


def registered(kernel, wrapper=sums, **changes):
    usual = {
        "inputs": lambda m, k, device: torch.rand(m, k, device=device),
        "problem": lambda x, *rest: {"m": x.shape[0], "k": x.shape[1]},
        "reference": lambda x: x.sum(1),
        "name": "mine",
    }
    return register(kernel, **usual | changes)(wrapper)


def blocks_searched(device, **problem):
    (job,) = select("mine", problem)
    return [each["BLOCK"] for each in job.kernel.space(job.problem, identify(device))]


def store_winner(database, device, problem, **knobs):
    config = {"variant": "triton", "num_warps": 4, "num_stages": 3, **knobs}
    finalist = Finalist(config, 1.0, 0.0, KERNELS["mine"].variants[0].fingerprint)
    where = {"device": identify(device).id, "triton": triton.__version__}
    filled(database, race(kernel="mine", problem=problem, finalists=(finalist,), **where))


@pytest.fixture
def ones(device):
    return lambda k: torch.ones(1, k, device=device)


def test_a_pruned_config_is_not_guessed_searched_forced_or_run(ones, device):
    op = registered(pruned())
    assert [op(ones(k)).tolist() for k in (100, 20, 50)] == [[100, 128], [20, 32], [50, 64]]
    assert blocks_searched(device, m=1, k=50) == [64, 128]
    with override(op, BLOCK=64):
        assert op(ones(20)).tolist() == [20, 64]
        with pytest.raises(ValueError, match="override BLOCK=64 is not a valid config"):
            op(ones(100))
    (job,) = select("mine", {"m": 1, "k": 100})
    config = job.kernel.heuristics(job.problem, identify(device))[0] | {"BLOCK": 32}
    with pytest.raises(Unsupported, match="pruning"):
        Runner(job.kernel, job.problem, job.kernel.make_args(job.problem, Draw(device)), config)


def test_a_neighbours_winner_serves_only_where_pruning_keeps_it(ones, database, device):
    op = registered(pruned())
    store_winner(database, device, {"m": 1, "k": 60}, BLOCK=64)
    assert [op(ones(k)).tolist() for k in (30, 70)] == [[30, 64], [70, 128]]


def test_pruning_reads_arguments_that_the_problem_lacks(ones, database, device):
    inputs = lambda m, device: torch.rand(m, 100, device=device)  # noqa: E731
    op = registered(pruned(), inputs=inputs, problem=lambda x: {"m": len(x)})
    store_winner(database, device, {"m": 1}, BLOCK=64)
    assert [op(ones(k)).tolist() for k in (20, 100, 50)] == [[20, 64], [100, 128], [50, 64]]
    with override(op, BLOCK=32):  # Pruned for what `inputs` makes, but not for this call.
        assert op(ones(20)).tolist() == [20, 32]


def test_pruning_reads_keywords_alignment_and_the_grid(ones):
    def prune(configs, args, *, k, grid, warmup):
        assert (list(args), k, grid, warmup) == (["x_ptr", "out_ptr"], 7, (1,), False)
        return configs[1:] if args["x_ptr"].data_ptr() % 16 else configs

    def by_keyword(kernel, x):
        kernel[(1,)](x, out := x.new_empty(2), k=x.shape[1])
        return out

    op = registered(pruned(prune), by_keyword)
    assert [op(ones(7)).tolist(), op(ones(8)[:, 1:]).tolist()] == [[7, 32], [7, 64]]


@given(
    blocks=st.lists(st.sampled_from([16, 32, 64, 128, 256]), min_size=2, unique=True),
    k=st.integers(1, 32),
    ideal=st.integers(1, 300),
    top_k=st.sampled_from([1, 2, 9, 0.5, 1.0]),
)
def test_the_search_has_the_configs_that_triton_would_time(blocks, k, ideal, top_k, device):
    tuned = pruned(listed=configs(blocks), perf_model=lambda BLOCK, **_: abs(BLOCK - ideal), top_k=top_k)
    registered(tuned)
    tuned.nargs = {"k": k}
    assert blocks_searched(device, m=1, k=k) == [each.kwargs["BLOCK"] for each in tuned.prune_configs({})]


def test_a_pruner_may_edit_its_configs_or_make_new_ones(ones, database, device):
    def shrink(configs, args, **_):
        while configs:
            config = configs.pop()
            config.kwargs["BLOCK"] = min(config.kwargs["BLOCK"], triton.next_power_of_2(args["k"]))
            yield from [triton.Config(config.kwargs, num_warps=2)] * (config.kwargs["BLOCK"] >= args["k"])

    op = registered(pruned(shrink))
    store_winner(database, device, {"m": 1, "k": 7}, BLOCK=8, num_warps=2)
    assert [op(ones(k)).tolist() for k in (7, 3, 100)] == [[7, 8], [3, 4], [100, 128]]
    assert blocks_searched(device, m=1, k=7) == [8]


def test_pruning_holds_for_every_launch_of_a_wrapper_and_for_given_knobs(ones):
    def twice(kernel, x):
        sums(kernel, x)
        return sums(kernel, x[:, :5])

    assert registered(pruned(), twice)(ones(50)).tolist() == [5, 64]
    assert registered(pruned(), knobs={"BLOCK": [8, 16, 256]})(ones(50)).tolist() == [50, 256]


def test_a_lone_config_is_not_pruned_and_none_left_is_an_error(ones):
    assert registered(pruned(lambda *_, **__: [], configs([64])))(ones(9)).tolist() == [9, 64]
    op = registered(pruned())
    for attempt in (lambda: op(ones(200)), lambda: select("mine", {"m": 1, "k": 200})):
        with pytest.raises(ValueError, match="leave no config of mine for m=1 k=200"):
            attempt()


def test_heuristics_above_feed_the_pruner_and_those_below_read_the_config(ones):
    above = triton.heuristics({"k": lambda args: args["x_ptr"].shape[1]})
    below = triton.heuristics({"SHIFT": lambda args: args["BLOCK"] * 100, "num_warps": lambda args: 2})

    def without_k(kernel, x):
        kernel[(1,)](x, out := x.new_empty(2))
        return out

    assert registered(above(pruned(kernel=below(sums_kernel))), without_k)(ones(50)).tolist() == [6450, 64]


def test_configs_may_set_different_knobs(ones):
    listed = [triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 64, "SHIFT": 0.5}, num_warps=2, maxnreg=64)]

    def with_default(kernel, x):
        assert kernel.best_config in listed
        kernel[lambda meta: (1 + int(meta["SHIFT"]),)](x, out := x.new_empty(2), x.shape[1])
        return out

    op = registered(sums_kernel, with_default, knobs=listed)
    assert op(ones(3)).tolist() == [3, 32]
    for knobs in (listed[1].all_kwargs(), {"BLOCK": 64}):
        with override(op, knobs):
            assert op(ones(3)).tolist() == [3.5, 64]


@triton.jit
def halve(x):
    return x / 2


@triton.jit
def pick_kernel(out_ptr, THEN: tl.constexpr, DTYPE: tl.constexpr, PAIR: tl.constexpr, UNUSED: tl.constexpr):
    value = tl.full((), 2.5, tl.float32).to(DTYPE) * PAIR[1]
    if THEN is not None:
        value = THEN(value)
    tl.store(out_ptr, value)


def test_knobs_that_are_not_numbers_are_stored_by_name(ones, database, device):
    def pick(kernel, x):
        kernel[(1,)](out := x.new_empty(()))
        return out

    mode = enum.Enum("Mode", ["FAST"]).FAST
    rows = [(None, tl.float32, (1, 2), numpy.int64(1)), (halve, tl.int32, (1, 3), mode)]
    listed = [triton.Config(dict(zip(pick_kernel.arg_names[1:], row, strict=True))) for row in rows]
    op = registered(pick_kernel, pick, knobs=listed)
    store_winner(database, device, {"m": 1, "k": 1}, THEN="halve", DTYPE="int32", PAIR="(1,3)", UNUSED="FAST")
    assert op(ones(1)).item() == 3
    with override(op, listed[0].kwargs):
        assert op(ones(1)).item() == 5


@triton.jit
def total_kernel(x_ptr, out_ptr, size, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out_ptr, tl.sum(tl.load(x_ptr + offs, mask=offs < size, other=0.0)))


def add_total(kernel, x, out):
    kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel())


def total(kernel, x):
    add_total(kernel, x, out := x.new_empty(1))
    return out


def test_a_configs_hook_runs_before_every_launch_on_the_calls_own_tensors(ones):
    seen = []

    def hook(args):
        seen.append((args["x_ptr"].sum().item(), args["size"], args["BLOCK"], args["num_warps"]))
        args["out_ptr"].fill_(len(seen))

    def twice(kernel, x):
        return total(kernel, total(kernel, x))

    op = registered(total_kernel, twice, knobs=[*configs([32], pre_hook=hook), *configs([64])])
    assert [op(x).item() for x in (ones(100), 2 * ones(100), ones(0))] == [103, 207, 11]
    assert seen[:4] == [(100, 100, 32, 4), (101, 1, 32, 4), (200, 100, 32, 4), (203, 1, 32, 4)]
    with override(op, BLOCK=64):
        op(ones(100))
    assert len(seen) == 6


def test_pruning_picks_between_configs_that_differ_only_in_their_hooks(ones):
    listed = [triton.Config({"BLOCK": 32}, pre_hook=lambda args, start=n: args["out_ptr"].fill_(start)) for n in (0, 7)]
    tuned = triton.autotune(listed, [], {"early_config_prune": lambda configs, args, **_: configs[1:]})(total_kernel)
    assert registered(tuned, total)(ones(3)).item() == 10


def test_an_allocation_in_reset_to_zero_starts_as_zeros_in_every_call(ones):
    op = registered(triton.autotune(configs(), ["size"], reset_to_zero=["out_ptr"])(total_kernel), total)
    assert [op(ones(100)).add_(1).item() for _ in range(3)] == [101] * 3


def faults_in_a_worker(device):
    """What the tuner's check says of each config in turn, for a kernel that went through pickling."""
    (job,) = select("mine", {"m": 2, "k": 20})
    kernels = PickledKernels(frozenset())
    kernel, problem = kernels.refer_to(job.kernel, job.problem).open()
    kernels.close()
    args = kernel.make_args(problem, Draw(device))
    expectation = Expectation(kernel, problem, args)
    faults = []
    for config in kernel.space(problem, identify(device)):
        expectation.reset()
        Runner(kernel, problem, args, config)(args)
        faults.append(expectation.fault())
    return faults


LOCK = threading.Lock()


@pytest.mark.parametrize(
    "options",
    [
        {"reset_to_zero": ["out_ptr"]},
        {"restore_value": ["out_ptr"], "cache_results": True, "do_bench": lambda call, quantiles: LOCK},
        {"pre_hook": lambda args, reset_only=False: 1 / 0, "post_hook": lambda args, exception: 1 / 0},
    ],
)
def test_a_scratch_argument_is_put_back_between_trials(options, device):
    def with_scratch(kernel, x, scratch):
        add_total(kernel, x, scratch)
        add_total(kernel, scratch, out := x.new_zeros(1))
        return out

    start = 5.0 if "reset_to_zero" in options else 0.0
    registered(
        triton.autotune(configs(), ["size"], {"early_config_prune": lambda listed, *_, **__: listed}, **options)(
            total_kernel
        ),
        with_scratch,
        inputs=lambda m, k, device: (torch.rand(m, k, device=device), torch.full([1], start, device=device)),
        reference=lambda x, scratch: x.sum()[None],
    )
    assert faults_in_a_worker(device) == [None] * 3


def test_a_call_leaves_the_callers_tensor_to_the_caller(ones):
    tuned = triton.autotune(configs(), ["size"], reset_to_zero=["out_ptr"], restore_value=["out_ptr"])(total_kernel)
    op, out = registered(tuned, add_total, mutates=["out"]), ones(1)
    op(ones(10), out)
    assert out.item() == 11


def test_an_optional_argument_that_is_written_may_be_none(device):
    def maybe_twice(kernel, x, again=None) -> torch.Tensor:
        if again is not None:
            add_total(kernel, x, again)
        return total(kernel, x)

    tuned = triton.autotune(configs(), ["size"], reset_to_zero=["out_ptr"])(total_kernel)
    registered(tuned, maybe_twice, mutates=["again"], reference=lambda x, again: x.sum()[None])
    assert faults_in_a_worker(device) == [None] * 3


def test_an_optional_output_may_be_none(ones, device):
    def totals(kernel, x, both=False) -> tuple[torch.Tensor | None, torch.Tensor]:
        return total(kernel, x[:, :1]) if both else None, total(kernel, x)

    tuned = triton.autotune(configs(), ["size"], reset_to_zero=["out_ptr"])(total_kernel)
    op = registered(tuned, totals, reference=lambda x, both: (None, x.sum()[None]))
    assert [[each and each.item() for each in op(ones(9), both)] for both in (False, True)] == [[None, 9], [1, 9]]
    assert faults_in_a_worker(device) == [None] * 3
