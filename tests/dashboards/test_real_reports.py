"""Dashboards from `tilefit report`, with the real kernels and the shipped results, in headless Chromium."""

import json
import re
import shlex
from pathlib import Path

import pytest
from browsing import QUESTIONS, ask, card, expect, rows
from plotly.offline import get_plotlyjs
from reported import benched, model_benched, raced, run

from tilefit.cli import main
from tilefit.db.records import DeviceId, Finalist
from tilefit.db.store import Store
from tilefit.kernels.core.device import Device, identify
from tilefit.kernels.core.registry import KERNELS
from tilefit.tuner.estimate import Estimator

H100 = DeviceId("h100-80gb-hbm3", 90, 132)
# These were timed inside vLLM, but their shapes are not shipped, so they have no chart.
UNSHIPPED = {
    "Mixtral-8x7B, fp8-block",
    "Qwen2.5-14B, fp8",
    "Qwen2.5-7B-GPTQ",
    "Qwen3-30B-A3B, nvfp4",
    "Qwen3-30B-A3B-int4",
    "Qwen3-32B, fp8",
    "Qwen3-4B, awq",
}


def tilefit(line):
    with pytest.raises(SystemExit) as stopped:
        main(shlex.split(line.removeprefix("tilefit ")))
    assert stopped.value.code == 0, line


def report(folder, options=""):
    tilefit(f"report --out {folder / 'made.html'} {options}")
    return folder / "made.html"


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """The report straight after install."""
    folder = tmp_path_factory.mktemp("shipped")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEFIT_DB", str(folder / "none.sqlite"))
        patch.delenv("TILEFIT_SHIPPED", raising=False)
        return report(folder, "--device h100-80gb-hbm3")


@pytest.fixture(autouse=True)
def with_shipped_results(monkeypatch):
    monkeypatch.delenv("TILEFIT_SHIPPED", raising=False)


def test_it_opens_on_a_models_step_whose_layers_lead_to_their_problems(show, shipped):
    page = show(shipped)
    expect(page.locator("#device option")).to_have_text(["NVIDIA H100 80GB HBM3"])
    expect(page.locator(".command code").last).to_contain_text("tilefit bench --engine vllm --model")
    benched_names = [row[0].partition("\n")[0] for row in rows(card(page, "Stock vLLM"))]
    charted = [name for name in benched_names if name not in UNSHIPPED]
    assert page.get_by_label("Model").locator("option").all_inner_texts()[: len(charted)] == charted
    page.click("tr:has-text('Qwen3-8B-AWQ')")
    expect(card(page, "One GPU's time")).to_be_in_viewport(ratio=0.99)
    steps = Estimator().estimate("qwen3-8b", H100, quant="awq", engine="vllm")
    expect(page.locator(".annotation-text")).to_have_count(len(steps))
    totals = list(map(float, page.locator(".annotation-text").all_text_contents()))
    assert totals == pytest.approx([step["us"] / 1000 for step in steps], rel=0.006)

    page.locator(".barlayer .point").first.click(force=True, position={"x": 20, "y": 2})
    expect(page.locator("h2")).to_contain_text("gated_awq_gemm m=1 n=12288 k=4096: runs in")
    page.go_back()
    expect(page.get_by_label("Model")).to_have_value("--model qwen3-8b --quant awq --engine vllm")


def test_the_shipped_headline_is_the_readmes(show, shipped):
    (figure,) = re.findall(r"\*\*(\S+ as fast)\*\*", (Path(__file__).parents[2] / "README.md").read_text("utf-8"))
    expect(show(shipped).locator("h2").first).to_contain_text(f"layers run {figure} with tilefit")


@pytest.mark.usefixtures("without_charts")
def test_a_preset_finds_the_shipped_benchmark_of_its_checkpoint(show, tmp_path):
    page = show(report(tmp_path, f"--model qwen3-8b --quant fp8 --batch-sizes 1 --device {H100.name}"))
    expect(card(page, "Stock vLLM").locator("tbody tr")).to_contain_text(["Qwen3-8B-FP8-dynamic"])
    expect(card(page, "Stock vLLM").locator("tbody tr")).to_have_count(1)


@pytest.mark.usefixtures("without_charts")
def test_a_models_mean_says_how_few_of_its_problems_it_covers(show, tmp_path):
    page = show(report(tmp_path, f"--model deepseek-v3 --tp 4 --batch-sizes 1,16 --device {H100.name}"), "#gains")
    expect(page.locator("h2")).to_contain_text(re.compile(r"vLLM's kernel, over only \d+ of the \d+ problems timed"))


def test_every_view_uses_plain_words(show, shipped):
    page = show(shipped, "#gains?op=awq_gemm")
    expect(page.locator("h2")).to_contain_text("as with vLLM's kernel")
    for question in QUESTIONS:
        ask(page, question)
        assert not re.findall(r"\b(?:peer|recorded|heuristic|h100-)", page.inner_text("body"), re.IGNORECASE)


def test_operators_that_share_a_kernel_keep_their_own_names_and_times(show, shipped, tmp_path, without_charts):
    light = tmp_path / "light.html"
    light.write_text(shipped.read_text("utf-8").replace(get_plotlyjs(), without_charts), "utf-8")
    page = show(light)
    for op, longer_names in {"dsv3_router_gemm": [], "awq_gemm": ["gated_awq_gemm"]}.items():
        ask(page, "gains")
        page.fill("input[type=search]", op)
        found = rows(page)
        assert {row[0] for row in found} == {op}
        page.click("tbody tr")
        expect(page.locator("h2")).to_contain_text(f"{op} {found[0][1]}: runs in")
        assert ["tilefit", found[0][3].removeprefix("† "), "–"] in rows(card(page, "The latest benchmark"))
        page.click("summary")
        page.fill("details input", op)
        names = [row[0] for row in rows(page.locator("details"))]
        assert set(names) == {op, *longer_names}
        page.locator("details tbody tr").nth(names.index(op)).click()
        expect(page.locator("h2")).to_contain_text(re.compile(rf"\b{op} m="))


@pytest.mark.usefixtures("without_charts")
def test_a_model_narrows_every_view_and_its_commands_run(show, tmp_path, capsys):
    db, bench = tmp_path / "my results.sqlite", run("bench", "bench", device=H100)
    timed = [model_benched(bench, name, "decode", 1, 10.0, stock=20.0) for name in ("org/DeepSeek-V3", "other")]
    Store(db).add([bench, *timed[0], *timed[1]])
    page = show(report(tmp_path, f"--model deepseek-v3 --tp 4 --batch-sizes 1,3 --device {H100.name} --db '{db}'"))
    expect(card(page, "Stock vLLM").locator("tbody tr")).to_have_count(1)
    expect(page.locator("h2").last).to_contain_text("spends about")
    for question in ("gains", "limits", "search"):
        ask(page, question)
        sizes = set(re.findall(r"m=(\d+) [nk]=", page.text_content("#view")))
        assert sizes == {"1"}, question

    ask(page, "coverage")
    operators = page.locator("#operator option").all_inner_texts()
    assert "dsv3_router_gemm" in operators and "dsv3_fused_a_gemm" not in operators
    commands = set()
    for op in operators:
        page.select_option("#operator", label=op)
        commands |= set(page.locator(".command code").all_inner_texts())
    assert f"tilefit tune dsv3_router_gemm m=3 n=256 k=7168 out=fp32 --db '{db}'" in commands
    for command in commands:
        assert command.endswith(f" --db '{db}'")
        capsys.readouterr()
        tilefit(command.removesuffix(f" --db '{db}'").replace("tune", "shapes --json"))
        assert json.loads(capsys.readouterr().out)


@pytest.mark.usefixtures("without_charts")
def test_a_winner_that_launches_pass_over_gives_way_to_the_config_that_runs(show, database, tmp_path, triton_release):
    kernel, tune, bench = KERNELS["blockwise_mm"], run("tune"), run("bench", "bench", day=1)
    problem = kernel.problem(1024, 4096, 7168)
    *_, gluon, portable = kernel.heuristics(problem, Device(*tune.device))
    finalists = Finalist(gluon, 50.0, 0.1, "old"), Finalist(portable, 80.0, 0.1, "old")
    named = {"kernel": kernel.name, "problem": kernel.stored(problem)}
    (timed,) = benched(bench, 1024, 51.0, op="fp8_blockwise_scaled_mm", **named)
    Store(database).add([tune, bench, raced(tune, 1024, 50.0, finalists=finalists, heuristic_us=50.0, **named), timed])
    triton_release("3.99.0")
    page = show(report(tmp_path, "--no-shipped --device h100"), "#gains?device=h100")
    expect(page.locator("#view .notice")).to_contain_text("tilefit tune --suite --force")
    expect(page.locator("h2")).to_contain_text("Calls run 0.63× as fast without their winners")
    assert [row[2:4] for row in rows(page)] == [["triton", "80.0"]]
    page.click("tbody tr")
    expect(page.locator("h2")).to_contain_text("runs in 80.0 µs")
    expect(page.locator(".chips")).to_contain_text("variant=triton")
    assert rows(card(page, "The final race"))[1][:2] == ["runs now", "80.0"]
    assert "in use" not in page.text_content("#view")


@pytest.mark.usefixtures("without_charts")
def test_copy_the_command_tune_report_again_and_the_problem_reads_as_tuned(show, tmp_path, device, database):
    db, workload = tmp_path / "mine.sqlite", tmp_path / "traffic.csv"
    workload.write_text("op,m,k\nshuffle_rows,2,16\n")
    Store(db).add([run("earlier", device=identify(device).id)])
    options = f"--workload {workload} --db {db} --no-shipped"
    page = show(report(tmp_path, options), "#coverage")
    expect(page.locator("h2")).to_have_text("Of 1 problem, 1 still to tune and 0 stale.")
    page.evaluate("navigator.clipboard.writeText = async (text) => { window.copied = text }; null")
    page.click("tbody button")
    expect(page.locator("tbody button")).to_have_text("Copied")

    tilefit(page.evaluate("copied"))
    report(tmp_path, options)
    page.reload()
    expect(page.locator("h2")).to_have_text("Nothing is untuned or stale, of 1 problem.")
    assert rows(page)[0][:3] == ["shuffle_rows", "m=2 k=16", "tuned"] and not database.exists()
    assert ask(page, "search").startswith("shuffle_rows m=2 k=16: runs in")
    expect(card(page, "The final race")).to_contain_text("incumbent, default")
