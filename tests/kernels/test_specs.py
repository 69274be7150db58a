"""Every kernel against its reference, on sampled configs and generated shapes."""

import random

import pytest
from checking import assert_right, readable
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tilefit.kernels  # noqa: F401
from tilefit.kernels.core.device import ARCHITECTURES, Device, identify
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.program import plan_config
from tilefit.kernels.core.registry import KERNELS
from tilefit.kernels.core.verify import Expectation

pytestmark = pytest.mark.kernel

BUILT_IN = [kernel for kernel in KERNELS.values() if kernel.examples]
every_kernel = pytest.mark.parametrize("kernel", BUILT_IN, ids=lambda kernel: kernel.name)
every_example = pytest.mark.parametrize(
    ("kernel", "problem"),
    [
        pytest.param(each, problem, id=f"{each.name}-{i}")
        for each in BUILT_IN
        for i, problem in enumerate(each.examples)
    ],
)


def sampled_configs(kernel, problem, device, rng, count):
    """Valid configs of each variant, from all of its knobs' values, not only those that a search would try."""
    for variant in kernel.variants:
        drawn = ({"variant": variant.name} | {k: rng.choice(v) for k, v in variant.knobs.items()} for _ in range(500))
        yield from [config for config in drawn if kernel.validated(problem, config, device)][:count]


def checked_configs(kernel, problem, card):
    sampled = sampled_configs(kernel, problem, card, random.Random(str(problem)), 1)
    return readable(kernel, problem, [*kernel.heuristics(problem, card), *sampled], card)


@every_example
def test_sampled_configs_match_the_reference(kernel, problem, device):
    assert_right(kernel, problem, checked_configs(kernel, problem, identify(device)), device)


@every_kernel
def test_the_examples_reach_every_variant(kernel):
    card = Device("card", 90, 132)
    reached = {config["variant"] for problem in kernel.examples for config in checked_configs(kernel, problem, card)}
    assert reached == {variant.name for variant in kernel.variants}


@every_kernel
@settings(max_examples=4)
@given(data=st.data())
def test_generated_shapes_match_the_reference(kernel, device, data):
    problem = data.draw(st.sampled_from(kernel.examples))
    size = data.draw(st.sampled_from(kernel.sizes))
    value = getattr(problem, size)
    changes = {size: data.draw(st.sampled_from([value + 1, value + 32, value + 128, value * 2]))} if value else {}
    if kernel.batch:
        changes[kernel.batch] = data.draw(st.integers(1, 40))
    problem = problem._replace(**changes)
    try:
        kernel.check_problem(problem)
    except ValueError:
        assume(False)
    card = identify(device)
    assert_right(kernel, problem, readable(kernel, problem, kernel.heuristics(problem, card), card), device)


@every_example
def test_a_launch_that_writes_nothing_fails_the_gate(kernel, problem, device):
    assert Expectation(kernel, problem, kernel.make_args(problem, Draw(device))).fault() is not None


@every_kernel
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_heuristics_are_valid_at_every_batch_size(kernel, arch):
    card = Device("card", arch, 132)
    for problem in (*kernel.usual, *kernel.examples):
        if arch < kernel.min_arch(problem):
            with pytest.raises(NotImplementedError, match=f"sm_{kernel.min_arch(problem)}"):
                kernel.require_support(problem, card)
            continue
        for rows in (0, 1, 24, 100, 777, 8192) if kernel.batch else (None,):
            resized = problem._replace(**{kernel.batch: rows}) if kernel.batch else problem
            configs = kernel.heuristics(resized, card)
            if kernel.batch_invariant:
                configs.append(kernel.batch_invariant(resized, card))
            assert kernel.variant(configs[-1]["variant"]).architectures is None
            assert all(kernel.validated(resized, config, card) == config for config in configs), (resized, configs)


@every_kernel
def test_every_knob_changes_the_launch(kernel):
    card = Device("card", 90, 132)

    def launches(problem, config):
        plan = plan_config(kernel, problem, kernel.make_args(problem, Draw("meta")), config, card)
        return repr([(each.grid, each.arguments, each.options) for each in plan.launches])

    def changes_something(variant, knob):
        for problem in (*kernel.usual, *kernel.examples):
            for base in (config for config in kernel.space(problem, card) if config["variant"] == variant.name):
                configs = [base | {knob: value} for value in variant.knobs[knob]]
                if len({launches(problem, each) for each in configs if kernel.validated(problem, each, card)}) > 1:
                    return True
        return False

    idle = [(each.name, knob) for each in kernel.variants for knob in each.knobs if not changes_something(each, knob)]
    assert not idle
