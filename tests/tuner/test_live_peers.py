"""An engine's kernels as peers in `bench`, with stand-ins in real workers."""

import pytest
import toys

from tilefit.db.fallback import FallbackStore
from tilefit.db.store import Store
from tilefit.tuner.engines import peers
from tilefit.tuner.run.session import Session

pytestmark = pytest.mark.kernel

KERNEL = toys.kernel(peers={"adds": lambda problem, args: lambda: args.x + args.x})


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("engine") / "log"


@pytest.fixture(scope="module")
def session(log):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOY_ENGINE_LOG", str(log))
        with Session() as opened:
            yield opened


@pytest.fixture
def bench(session, database, monkeypatch, log):
    def run(*notes, engine="ENGINE"):
        log.write_text("")
        monkeypatch.setitem(peers.ENGINES, "toy_engine", f"toy_engine:{engine}")
        jobs = [toys.job(KERNEL, m, note=note) for m, note in enumerate(notes, 3)]
        recorded = {job: {"elsewhere": 1.5} for job in jobs}
        results = session.bench(jobs, FallbackStore(database), recorded, engine="toy_engine")
        return sorted(results, key=lambda result: result.problem["m"])

    return run


def test_a_live_peer_replaces_the_recorded_time_only_where_it_is_timed(bench, database):
    live, absent, refused = bench("repacks", "", "triples")
    assert (set(live.peers), live.engine_peers, live.recorded) == ({"adds", "repacks"}, ("repacks",), {})
    for result in absent, refused:
        assert (set(result.peers), result.engine_peers, result.recorded) == ({"adds"}, (), {"elsewhere": 1.5})
    assert (absent.refused, set(refused.refused)) == ({}, {"triples"})
    store = Store(database)
    rivals = [(row.problem["m"], row.role, row.name) for row in store.benchmarks() if row.config is None]
    assert sorted(rival for rival in rivals if rival[2] != "adds") == [
        (3, "peer", "repacks"),
        (4, "recorded", "elsewhere"),
        (5, "recorded", "elsewhere"),
    ]
    assert store.runs()[0].versions["toy_engine"] == "1.2.3"


def test_weights_are_repacked_once_and_cloned_for_each_copy_of_the_inputs(bench, log):
    bench("repacks")
    first, *addresses = log.read_text().split()
    assert first == "repacked" and "repacked" not in addresses
    assert len(set(addresses)) == len(addresses) > 0


def test_all_contenders_get_inputs_that_the_engine_can_take(bench):
    (result,) = bench("positive")
    assert (result.error, result.engine_peers) == (None, ("positive",))


def test_a_peer_that_is_wrong_or_fails_is_refused_alone(bench, log):
    first, second = bench("triples narrow cached asserts dies repacks", "dies repacks")
    assert first.engine_peers == second.engine_peers == ("repacks",)
    assert set(first.peers) == {"adds", "repacks"}
    assert "12 of 12 values differ" in first.refused["triples"]
    assert "12 of 12 values differ" in first.refused["cached"]
    assert "torch.float16, not torch.float32" in first.refused["narrow"]
    assert "setting it up, at toy_engine.py:" in first.refused["asserts"]
    assert "Aborted" in first.refused["dies"] and "Aborted" in second.refused["dies"]


def test_an_engine_that_cannot_be_imported_ends_the_run_before_any_work(bench, database):
    with pytest.raises(RuntimeError, match=r"toy_engine did not start .* No module named 'its_extension'"):
        bench("repacks", engine="BROKEN")
    assert not Store(database).benchmarks()


def test_an_engines_kernels_need_a_gpu(bench, session):
    if not session.device.interprets:
        pytest.skip("there is one")
    with pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        bench("repacks", engine="FOR_GPUS")
