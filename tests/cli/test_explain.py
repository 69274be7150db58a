"""`ops` and `explain`, which measure nothing."""

import json

import pytest
import triton
from results import filled, race

from tilefit.db.records import DeviceId, Finalist
from tilefit.kernels.core.device import Device
from tilefit.kernels.core.registry import OPERATORS, find

OP = "fp8_blockwise_scaled_mm"
CARD = DeviceId("h900-test", 90, 132)
KERNEL = find(OP).kernel
PROBLEM = KERNEL.problem(1024, 4096, 7168)


def store_race(database, release):
    configs = KERNEL.heuristics(PROBLEM, Device(*CARD))
    finalists = tuple(Finalist(each, 50.0, 0.5, KERNEL.facts.fingerprints[each["variant"]]) for each in configs)
    fields = {"kernel": KERNEL.name, "problem": KERNEL.stored(PROBLEM), "device": CARD, "heuristic_us": 75.0}
    filled(database, race(**fields, triton=release, finalists=finalists))
    return configs


@pytest.mark.parametrize(("m", "source"), [(1024, "user"), (777, "nearest"), (100, "heuristic")])
def test_explain_names_the_source_and_its_evidence(tilefit, database, m, source):
    winner, *_ = store_race(database, triton.__version__)
    found = json.loads(tilefit(f"explain {OP} m={m} n=4096 k=7168 --device H900 --json").out)
    assert (found["source"], found["device"], found["stale"]) == (source, CARD.name, False)
    if source == "heuristic":
        assert found["race"] is None
        assert found["notes"] == [f"To tune this very problem: tilefit tune {OP} m=100 n=4096 k=7168"]
    else:
        assert (found["config"], found["race"]["problem"]["m"]) == (winner, 1024)


def test_explain_advises_only_the_command_that_unlocks_a_variant(tilefit, database, triton_release):
    triton_release("3.99.0")
    locked, portable = store_race(database, "3.0.0")
    assert KERNEL.variant(locked["variant"]).needs_proof
    printed = tilefit(f"explain {OP} m=1024 n=4096 k=7168 --device h900").out
    assert f"config: variant={portable['variant']} " in printed
    assert "1.50×" in printed
    assert f"To unlock it: tilefit tune {OP} m=1024 n=4096 k=7168 --force" in printed
    assert "not 3.0." in printed
    assert printed.count("tilefit tune") == 1


@pytest.mark.parametrize(("m", "remedy"), [(1024, "To recheck it: tilefit tune --stale"), (777, "To tune this very")])
def test_a_stale_race_has_one_remedy(tilefit, database, m, remedy):
    store_race(database, "3.0.0")
    found = json.loads(tilefit(f"explain {OP} m={m} n=4096 k=7168 --device h900 --db {database} --json").out)
    cause, advice = found["notes"]
    assert cause.startswith("The race is stale") and "tilefit" not in cause
    assert advice.startswith(remedy) and advice.endswith(f"{OP} m={m} n=4096 k=7168 --db {database}")


@pytest.mark.parametrize(
    ("name", "device", "source"), [("sm_90", "sm_90:132", "nearest"), ("SM_89:58", "sm_89:58", "heuristic")]
)
def test_explain_takes_an_architecture(tilefit, database, name, device, source):
    store_race(database, triton.__version__)
    found = json.loads(tilefit(f"explain {OP} m=1024 n=4096 k=7168 --device {name} --json").out)
    assert (found["device"], found["source"]) == (device, source)


def test_an_unknown_operator_may_need_an_import(tilefit):
    assert "needs --import" in tilefit("explain my_norm m=1", 2).err


def test_explain_says_what_runs_when_a_variant_cannot_read_a_layout(tilefit, database):
    winner, *_, portable = store_race(database, triton.__version__)
    command = f"explain {OP} m=1024 n=4096 k=7168 --device h900"
    found = json.loads(tilefit(f"{command} --json").out)
    assert (found["config"], found["other_layouts"]["config"]) == (winner, portable)
    assert "since the operands must have aligned, contiguous rows: variant=triton" in " ".join(
        tilefit(command).out.split()
    )

    ragged = json.loads(tilefit("explain grouped_mm m=8192 n=1004 k=1024 --device h900 --json").out)
    assert (ragged["config"]["variant"], ragged["other_layouts"]) == ("triton", None)
    assert "comes first, but cannot run this problem: the result must have aligned" in ragged["notes"][0]


def test_the_advised_command_imports_what_explain_did(tilefit, tmp_path):
    (tmp_path / "no kernels.py").touch()
    problem = f"{OP} m=3 n=384 k=128 --import 'no kernels.py'"
    assert f"tilefit tune {problem}\n" in tilefit(f"explain {problem}").out


def test_explain_refuses_several_problems_and_unknown_devices(tilefit, database):
    assert "these words name 2" in tilefit(f"explain {OP} m=1,2 n=128 k=128", 2).err
    assert "no device matches 'z80'; choose from" in tilefit(f"explain {OP} m=1 n=128 k=128 --device z80", 2).err
    assert not database.exists()


def test_explain_warns_of_a_mistyped_database(tilefit, tmp_path):
    printed = tilefit(f"explain {OP} m=1 n=128 k=128 --db typo.sqlite")
    assert printed.err == f"warning: there is no database at {tmp_path / 'typo.sqlite'}\n"


def test_ops_lists_every_operator_with_keys_and_knobs(tilefit):
    listed = {each["op"]: each for each in json.loads(tilefit("ops --json").out)}
    assert listed.keys() >= OPERATORS.keys()
    assert listed[OP]["keys"]["m"]["kind"] == "batch size"
    assert "dtype" not in listed[OP]["keys"]
    assert f"{OP} m n k [out=bf16] " in " ".join(tilefit("ops").out.split())
    assert all(word in tilefit(f"ops {OP}").out for word in ("num_stages", "programs_per_sm", f"tilefit tune {OP} m="))
