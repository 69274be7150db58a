import itertools
import logging
import math
import random
import statistics

import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilefit.tuner.search import SAMPLERS, Search


def grid(**knobs):
    return [dict(zip(knobs, values, strict=True)) for values in itertools.product(*knobs.values())]


def run(space, time_of, *, batch=8, starts=(), **options):
    """The configs that a search asks for, in order."""
    search = Search(space, starts=list(starts), **options)
    asked = []
    while not search.done:
        configs = search.ask(batch)
        assert 0 < len(configs) <= batch
        for config in configs:
            search.tell(config, time_of(config))
        asked += configs
    return asked


MIXED = [
    *grid(variant=["tiled"], tile=[16, 32, 64], order=["rows", "columns"], swap=[False, True]),
    *grid(variant=["persistent"], tile=[32, 128], programs=[0, 1, 2], limit=[None, 0.5, 168]),
    {"variant": "library"},
]
TILES = grid(a=[16, 32, 64, 128, 256], b=[16, 32, 64, 128, 256], c=[1, 2, 3, 4, 6], d=[1, 2, 4, 8], e=["x", "y"])


def valley(config):
    """Best at a=64 b=32 c=4 d=2 e=y. The first two knobs have to move together."""
    a, b, d = (math.log2(config[knob]) for knob in "abd")
    return 10 + 3 * abs(a + b - 11) + abs(a - b - 1) + abs(config["c"] - 4) + abs(d - 1) + (config["e"] == "x")


@pytest.mark.parametrize("sampler", SAMPLERS)
@given(
    space=st.lists(st.sampled_from(MIXED), max_size=40),
    starts=st.lists(st.sampled_from([*MIXED, {"variant": "gone", "tile": 48}]), max_size=8),
    trials=st.integers(1, 14),
    seed=st.integers(0, 99),
)
def test_any_order_of_asking_and_telling_spends_the_trials_on_distinct_valid_configs(
    sampler, space, starts, trials, seed
):
    chance = random.Random(seed)
    search = Search(space, trials=trials, starts=starts, sampler=sampler, seed=seed)
    asked, pending = [], []
    while not search.done:
        configs = search.ask(chance.randint(1, 8))
        asked += configs
        pending += configs
        chance.shuffle(pending)
        for _ in range(chance.randint(1, len(pending))):
            search.tell(pending.pop(), chance.choice([None, math.nan, 5.0, 5.0, chance.uniform(1, 1e6)]))
    distinct = sum(config in space for config in MIXED)
    assert len(asked) == (distinct if sampler == "exhaustive" else min(trials, distinct))
    assert all(config in space and asked.count(config) == 1 for config in asked)
    assert not pending and search.ask(8) == []


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_starts_come_first_and_one_outside_the_space_stands_for_its_nearest(sampler):
    starts = [TILES[700], TILES[700], TILES[3] | {"a": 512}]
    asked = run(TILES[600:], valley, trials=4, starts=starts, sampler=sampler)
    assert asked[:2] == [TILES[700], TILES[3] | {"a": 256}]


def test_many_starts_leave_trials_for_the_search():
    asked = run(TILES, valley, trials=20, starts=TILES[:20])
    assert min(map(valley, asked)) < min(map(valley, TILES[:20]))


def test_it_finds_the_bottom_of_a_valley_where_random_search_does_not():
    def best(sampler):
        runs = (run(TILES, valley, trials=40, sampler=sampler, seed=seed) for seed in range(7))
        return statistics.median(min(map(valley, asked)) for asked in runs)

    assert best("tilefit") == 10
    assert best("random") > 10


def test_a_good_start_needs_few_trials():
    start = {"a": 64, "b": 32, "c": 3, "d": 2, "e": "y"}
    runs = [run(TILES, valley, trials=20, starts=[start], seed=seed) for seed in range(7)]
    assert statistics.median(min(map(valley, asked)) for asked in runs) == 10


def test_it_leaves_a_local_optimum_for_a_better_variant():
    space = [*grid(variant=["old"], x=range(10), y=range(10)), *grid(variant=["new"], u=range(6), v=range(6))]

    def time_of(config):
        if config["variant"] == "old":
            return 10 + abs(config["x"] - 5) + abs(config["y"] - 5)
        return 8 + abs(config["u"] - 1) + abs(config["v"] - 4)

    asked = run(space, time_of, trials=40, starts=[{"variant": "old", "x": 5, "y": 5}])
    assert min(map(time_of, asked)) == 8


def test_a_long_search_of_a_large_space_around_failures():
    space = grid(x=range(20), y=range(20), z=range(10))

    def time_of(config):
        return None if config["z"] > 6 else 20 + abs(config["x"] - 13) + abs(config["y"] - 4) + abs(config["z"] - 6)

    assert min(filter(None, map(time_of, run(space, time_of, trials=120)))) == 20


def test_a_seed_repeats_its_search_whatever_the_knobs_are_called():
    renamed = [{knob.upper() * 2: value for knob, value in config.items()} for config in TILES]
    first = run(TILES, valley, trials=20, seed=3)
    again = run(renamed, lambda config: valley(dict(zip("abcde", config.values(), strict=True))), trials=20, seed=3)
    assert [list(each.values()) for each in first] == [list(each.values()) for each in again]
    assert first != run(TILES, valley, trials=20, seed=4)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"sampler": "grid"}, "choose from tilefit, tpe"), ({"trials": 0}, "at least 1"), ({"seed": -1}, "negative")],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        Search(TILES, **{"trials": 5, "starts": []} | options)


def test_a_result_that_was_not_asked_for_is_refused():
    with pytest.raises(ValueError, match="not waiting for variant=library"):
        Search(MIXED, trials=5, starts=[]).tell({"variant": "library"}, 1.0)


def test_optuna_stays_quiet_and_keeps_its_verbosity(caplog):
    logger = logging.getLogger("optuna")
    before = optuna.logging.get_verbosity()
    logger.addHandler(caplog.handler)
    try:
        run(MIXED, lambda config: None, trials=12, sampler="tpe")
    finally:
        logger.removeHandler(caplog.handler)
    assert caplog.records == [] and optuna.logging.get_verbosity() == before
