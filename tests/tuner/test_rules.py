"""The tuner's decisions that need no worker."""

import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st
from results import race

from tilefit.db.records import Cost, Finalist, Trial
from tilefit.db.settings import seconds
from tilefit.tuner.measure.inputs import Inputs, copy_count
from tilefit.tuner.measure.timers import Timing
from tilefit.tuner.run import finals
from tilefit.tuner.run.finals import TimedConfig
from tilefit.tuner.search import SAMPLERS
from tilefit.tuner.settings import SAMPLER_NAMES

GIB = 1 << 30


def config(number, variant="a"):
    return {"variant": variant, "BLOCK": number}


def placed(number, us, spread=0.0, variant="a"):
    return TimedConfig(config(number, variant), Timing(us, spread))


@pytest.mark.parametrize(("incumbent_us", "spread", "winner"), [(10.05, 0.03, 2), (10.07, 0.03, 1), (10.4, 0.5, 1)])
def test_the_incumbent_keeps_a_tie_within_the_noise_and_one_percent(incumbent_us, spread, winner):
    field = [placed(1, 10, spread), placed(2, incumbent_us, spread), placed(3, 10.02, spread)]
    assert finals.ranking(field, config(2))[0].config == config(winner)


def test_a_final_has_the_leaders_each_variants_best_and_the_guests_that_passed():
    times = {(1, "a"): 10, (2, "a"): 10.5, (3, "a"): 12, (4, "a"): 30, (5, "b"): 40, (6, "b"): 50, (7, "a"): None}
    trials = [Trial(0, config(*key), "ok" if us else "wrong", us) for key, us in times.items()]
    assert finals.entrants(trials, [config(4), config(7)]) == [config(1), config(2), config(5, "b"), config(4)]


@given(st.lists(st.tuples(st.floats(1, 100), st.sampled_from("abc")), min_size=1, max_size=9))
def test_stored_finalists_keep_their_order_the_winner_and_every_variant(entries):
    ranked = finals.ranking([placed(i, us, variant=name) for i, (us, name) in enumerate(entries)], None)
    stored = finals.worth_storing(ranked)
    assert stored[0] == ranked[0]
    assert stored == [each for each in ranked if each in stored]
    assert len(stored) == min(len(ranked), 4)
    assert {each.config["variant"] for each in stored} == {name for _, name in entries}


@pytest.mark.parametrize(
    ("field", "lost"),
    [
        ([placed(1, 10.5), placed(2, 11)], False),
        ([placed(2, 10), placed(1, 10.2)], False),
        ([placed(2, 9), placed(1, 10)], True),
        ([placed(1, 12), placed(2, 13)], True),
        ([placed(2, 9)], True),
    ],
)
def test_a_winner_loses_ground_when_overtaken_slowed_or_gone(field, lost):
    assert finals.lost_ground(race(finalists=(Finalist(config(1), 10, 0, ""),)), config(1), field) is lost


@pytest.mark.parametrize(
    ("moved", "size", "count"),
    [(1000, 1000, 48), (16 << 20, 16 << 20, 10), (GIB // 2, GIB // 2, 2), (2 * GIB, 2 * GIB, 1), (1000, 4 * GIB, 3)],
)
def test_copies_exceed_l2_without_filling_the_device(moved, size, count):
    assert copy_count(Cost(moved), size, 80 * GIB) == count


def test_copies_keep_values_strides_and_aliasing():
    def make_args(problem, draw):
        both = draw.normal((problem.m, 9), torch.float32)
        return toys.Args(both[:, 1:5], both[:, 5:])

    first, second, *_ = Inputs(toys.kernel(make_args=make_args), toys.Problem(3), torch.device("cpu"), GIB).copies
    assert torch.equal(second.x, first.x)
    assert (second.x.stride(), second.x.storage_offset()) == ((9, 1), 1)
    assert second.out.data_ptr() - second.x.data_ptr() == 16
    assert second.x.data_ptr() != first.x.data_ptr()


def test_settings_know_every_sampler():
    assert tuple(SAMPLERS) == SAMPLER_NAMES


def test_a_timing_is_the_median_and_half_the_interquartile_range():
    assert Timing.of_rounds([[900, 10, 12, 11, 13]]) == [pytest.approx((12, 1))]


def test_a_card_that_slows_down_in_mid_round_does_not_change_the_order():
    faster, slower = Timing.of_rounds([[100, 100, 120, 120, 120], [104, 104, 104, 124.8, 124.8]])
    assert slower.us / faster.us == pytest.approx(1.04)


def test_the_limit_is_the_slower_of_memory_and_arithmetic():
    ceilings = {"memory": 1e12, "fp8": 1e15}
    assert Cost(2_000_000, 10**9, "fp8").limit_us(ceilings) == pytest.approx(2)
    assert Cost(2_000_000, 10**10, "fp8").limit_us(ceilings) == pytest.approx(10)
    assert Cost(2_000_000).limit_us({}) is None


@pytest.mark.parametrize(
    ("typed", "value"), [("90s", 90), ("90", 90), (2.5, 2.5), (" 5 Min ", 300), ("1h30m", 5400), ("1m 30s", 90)]
)
def test_durations(typed, value):
    assert seconds("--budget", typed) == value


@pytest.mark.parametrize("typed", ["", "soon", "0", "-5s", "500ms", "1,5m", "nan", "1e999", "1:30"])
def test_bad_durations_are_named(typed):
    with pytest.raises(ValueError, match="--budget must be a positive time"):
        seconds("--budget", typed)
