"""The measuring worker checks and times candidates that have no plan."""

import math

import pytest
import toys

from tilefit.tuner.candidates.base import LibraryCall
from tilefit.tuner.measure.measurer import Measurer
from tilefit.tuner.workers.pickling import PickledKernels
from tilefit.tuner.workers.pool import Pool

pytestmark = pytest.mark.kernel


@pytest.fixture(scope="module")
def measure():
    job = toys.job(toys.kernel(peers={"adds": lambda problem, args: lambda: args.x + args.x}))
    kernels = PickledKernels(frozenset())
    ref = kernels.refer_to(job.kernel, job.problem)
    with Pool.for_tuning() as pool:
        yield lambda method, *args: pool.wait(pool.dedicated[0].call(method, ref, *args, 60))
    kernels.close()


def test_a_trial_times_the_right_one_and_refuses_the_wrong_one(measure):
    assert measure(Measurer.trial, toys.Multiply(2), math.inf).value > 0
    assert measure(Measurer.trial, toys.Multiply(3), math.inf).fault == ("wrong", "out: 20 of 20 values differ", 0)


def test_one_that_cannot_be_checked_races_only_as_a_peer(measure):
    unchecked = LibraryCall("adds")
    assert measure(Measurer.race, [toys.Multiply(2), unchecked], {}, False).fault.culprit == 1
    times = measure(Measurer.race, [toys.Multiply(2)], {"adds": unchecked, "triples": toys.Multiply(3)}, True).value
    assert (len(times.candidates), list(times.peers), list(times.refused)) == (1, ["adds"], ["triples"])
