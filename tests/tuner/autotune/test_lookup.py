"""What `tilefit run` does with stored races."""

import runpy

import pytest
import torch
from autotuned import FOUR, add, add_kernel, config, tuned_add
from triton.runtime.errors import OutOfResources

from tilefit.db.store import Store
from tilefit.tuner.autotune import key

pytestmark = pytest.mark.kernel


def choice(n, configs=FOUR, dtype=torch.float32, **options):
    """The block that a new process launches, or None if Triton's autotuner chose."""
    kernel = tuned_add(configs, restore_value=["total_ptr"], **options)
    assert add(kernel, n, dtype=dtype) == {1}
    return None if kernel.do_bench.calls else kernel.best_config.kwargs["BLOCK"]


def test_the_winner_then_the_nearest_keys_then_tritons(store, database, capsys):
    store(100, 64)
    store(1000, 128)
    assert [choice(n) for n in (100, 1000, 7, 300, 400)] == [64, 128, 64, 64, 128]
    assert choice(100, dtype=torch.float16) is None
    assert len(Store(database).races()) == 2 and not capsys.readouterr().err


def test_a_config_that_is_pruned_or_gone_never_runs(store):
    store(100, 64, 32)
    pruned = {"early_config_prune": lambda configs, named, **keywords: [c for c in configs if c != config(64)]}
    assert choice(100, prune_configs_by=pruned) == choice(100, [config(16), config(32)]) == 32
    assert choice(200, prune_configs_by=pruned) is None
    assert choice(100, [config(16), config(128)]) is None


def test_a_winner_that_does_not_fit_this_call_is_passed_over(store, monkeypatch):
    def refuse(BLOCK, **keywords):
        if BLOCK == 64:
            raise OutOfResources(2, 1, "shared memory")

    run = add_kernel.run
    monkeypatch.setattr(add_kernel, "run", lambda *args, **keywords: refuse(**keywords) or run(*args, **keywords))
    store(100, 64, 32)
    assert (choice(100), choice(200)) == (32, None)


def test_a_stale_race_serves_a_lookup_and_is_tuned_again(store, restart, database):
    store(100, 64, triton="2.0.0")
    assert choice(100) == 64
    restart(tune=True)
    choice(100)
    assert len(Store(database).searches()[0].trials) == 4


def test_only_the_body_makes_a_race_stale(tmp_path):
    def fingerprint(number, blocks, body):
        path = tmp_path / f"library{number}.py"
        path.write_text(
            "import triton, triton.language as tl\n"
            f"@triton.autotune([triton.Config({{'B': b}}) for b in {blocks}], key=[])\n"
            f"@triton.jit\ndef kernel(x, B: tl.constexpr):\n    {body}\n"
        )
        return key.source_fingerprint(runpy.run_path(str(path))["kernel"])

    first = fingerprint(0, (1, 2), "tl.store(x, 1)")
    assert first == fingerprint(1, (1, 2, 4), "tl.store(x, 1)  # One.") != fingerprint(2, (1, 2), "tl.store(x, 2)")


def test_the_offered_configs_survive_an_export(store, database, tmp_path):
    from tilefit.cli import main

    store(100, 64)
    for line in (["export", tmp_path / "a.jsonl"], ["import", tmp_path / "a.jsonl", "--db", tmp_path / "b.sqlite"]):
        with pytest.raises(SystemExit, match="0"):
            main(["db", *map(str, line)])
    assert Store(tmp_path / "b.sqlite").races() == Store(database).races() and Store(database).races()[0].offered
