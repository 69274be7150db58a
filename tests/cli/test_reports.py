"""`tilefit report` and `tilefit compare`."""

import gc
import json
import re
from pathlib import Path

import pandas as pd
import pytest
from reported import H200, benched, raced, run

from tilefit.db.store import Store

PROBLEM = {"m": 16, "n": 6144, "k": 4096, "dtype": "fp8"}


@pytest.fixture
def results(database):
    runs = run("tune"), run("other", device=H200), run("1111-a", "bench", day=1), run("2222-b", "bench", day=2)
    named = {"kernel": "scaled_mm", "problem": PROBLEM}
    races = [raced(each, 16, 10.0, **named) for each in runs[:2]]
    races.append(raced(runs[0], 16, 10.0, kernel="scaled_mm", problem=PROBLEM | {"dtype": "int8"}))
    timed = [benched(each, 16, us, op="fp8_scaled_mm", **named)[0] for each, us in zip(runs[2:], (10, 12), strict=True)]
    Store(database).add([*runs, *races, *timed])


def test_the_extension_chooses_the_format(tilefit, results, tmp_path):
    for name, start in (("a.HTML", "<!doctype html>"), ("new/a.md", "<!-- tilefit report"), ("a.csv", "device,op,")):
        assert "3 winners and 2 benchmarks" in tilefit(f"report --out {name}").out
        assert (tmp_path / name).read_text(encoding="utf-8").startswith(start)


def test_filters(tilefit, results):
    printed = tilefit("report --out a.csv --device 'NVIDIA H100' --op fp8_scaled_mm --json")
    assert json.loads(printed.out)["winners"] == 1
    rows = pd.read_csv("a.csv")[["device", "op", "problem"]].values.tolist()
    assert rows == [["h100", "fp8_scaled_mm", "m=16 n=6144 k=4096"]]


def test_a_models_coverage_has_commands_that_name_its_problems(tilefit, results):
    tilefit("report --out a.csv --table coverage --device h200 --model llama-3.1-8b --quant fp8 --batch-sizes 16,999")
    found = pd.read_csv("a.csv")
    assert set(found["status"]) == {"stale", "nearest", "untuned"}
    for row in found[found["status"] != "stale"].to_dict("records"):
        (job,) = json.loads(tilefit(row["command"].replace("tilefit tune", "shapes --json")).out)
        stored = {key: row[f"problem.{key}"] for key in job["problem"] if pd.notna(row.get(f"problem.{key}"))}
        assert job["op"] == row["op"] and stored.items() <= job["problem"].items()


def test_a_model_narrows_the_tables_and_their_commands_repeat_the_database(tilefit, results, database):
    model = "--model llama-3.1-8b --quant int8 --batch-sizes 16"
    assert "1 winners and 0 benchmarks" in tilefit(f"report --out a.csv {model}").out
    assert "no results for these problems" in tilefit(f"report --out a.csv {model} --op fp8_scaled_mm").out
    tilefit(f"report --out a.csv {model} --table coverage --db {database.name}")
    assert pd.read_csv("a.csv")["command"].str.endswith(f" --db {database}").all()


def test_a_races_name_in_a_table_does_not_depend_on_the_benchmarks(tilefit, database):
    tune, named = run("tune"), {"kernel": "bf16_mm", "problem": {"m": 1, "n": 256, "k": 7168}}
    Store(database).add([tune, raced(tune, 1, 4.0, **named), *benched(tune, 1, 4.0, op="dsv3_router_gemm", **named)])
    tilefit("report --out a.csv")
    assert list(pd.read_csv("a.csv")["op"]) == ["dsv3_fused_a_gemm"]


def test_a_report_on_nothing_makes_no_database(tilefit, database):
    assert "run `tilefit tune`" in tilefit("report").out
    assert not database.exists()


def test_a_regression_past_the_threshold_exits_1(tilefit, results):
    printed = tilefit("compare 1111 2222-b", code=1)
    assert "10.00 12.00 +20.0% regression" in " ".join(printed.out.split())
    assert "1 of 1 got slower by more than 5%" in printed.err
    assert "1 faster, 0 slower" in tilefit("compare latest previous").out
    for threshold in ("25%", "0.25", "25"):
        assert "0 faster, 1 slower" in tilefit(f"compare previous latest --threshold {threshold}").out
    (change,) = json.loads(tilefit("compare previous latest --threshold 19% --json", code=1).out)
    assert (change["before"]["us"], change["after"]["us"], change["regression"]) == (10, 12, True)


def test_a_race_set_against_a_benchmark_is_pointed_out(tilefit, results):
    assert "In 1, a time from `tune` meets one from `bench`" in tilefit("compare tune 1111").out
    assert "`tune`" not in tilefit("compare latest previous").out


def test_the_manuals_ci_recipe_benchmarks_the_baselines_winners(tilefit, results, database):
    manual = (Path(__file__).parents[2] / "docs/reports.md").read_text()
    prepare, bench, compare = re.findall(r"^tilefit (.* --db ci\.sqlite)$", manual, re.MULTILINE)
    tilefit("db export baseline.jsonl")
    tilefit(prepare)
    job = Store(bench.split()[-1])
    assert job.races() == Store(database).races()
    timed = run("job", "bench", day=3)
    job.add([timed, *benched(timed, 16, 20.0, op="fp8_scaled_mm", kernel="scaled_mm", problem=PROBLEM)])
    assert "1 of 1 got slower" in tilefit(compare, code=1).err


def test_a_report_keeps_the_link_and_the_mode_of_the_file_that_it_replaces(tilefit, results):
    Path("real.csv").touch(0o600)
    Path("link.csv").symlink_to("real.csv")
    tilefit("report --out link.csv")
    assert Path("link.csv").is_symlink() and Path("real.csv").stat().st_mode & 0o777 == 0o600
    assert len(pd.read_csv("real.csv")) == 3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("report --out a.pdf", "must end in .html, .md or .csv"),
        ("report --table trials", "--table goes with"),
        ("report --device a10", "no device is named 'a10'"),
        ("report --op fp8_mm", "no operator or kernel is named"),
        ("report --tp 8", "need a --model"),
        ("compare latest missing.sqlite", "there is no database at"),
        ("compare latest previous --threshold=-1", "such as 5% or 0.05"),
    ],
)
def test_bad_input_exits_2(tilefit, results, tmp_path, line, message):
    assert message in tilefit(line, code=2).err
    assert not (tmp_path / "report.html").exists() and gc.isenabled()
