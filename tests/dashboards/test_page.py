"""The dashboard in headless Chromium."""

import random

import pytest
from browsing import QUESTIONS, ask, expect
from reported import KERNELS, MARKUP, benched, model_benched, raced, read, run
from results import with_trials

from tilefit.dashboards.page.names import card_name, peer_names
from tilefit.dashboards.report import Report
from tilefit.db.records import DeviceId, Trial
from tilefit.db.store import Store


def test_each_question_is_answered(show, sample):
    page = show(sample)
    assert [ask(page, question) for question in QUESTIONS] == [
        "No model has been timed on NVIDIA H100.",
        "A call runs 2.45× as fast as with PyTorch, over 2 problems.",
        "The median problem that is large enough to fill the device runs at 67% of its limit.",
        "Of 4 problems, 1 still to tune and 1 stale.",
        "fp8_mm m=16 n=4096 k=4096: runs in 10.0 µs, 2.00× as fast as tilefit untuned.",
        "NVIDIA H200 runs 1.25× as fast as NVIDIA H100, over 1 shared problem.",
    ]
    assert "interpreter" not in page.inner_html("#view")

    page.select_option("#device", "cpu-interpreter")
    expect(page.locator("#interpreter")).to_be_visible()
    answers = [ask(page, question) for question in QUESTIONS]
    assert "54,321 µs" in answers[4] and answers[5] == "There is nothing to compare yet."


def test_sorting_filtering_and_drilling_down(show, sample):
    page = show(sample)
    times = page.locator("tbody td:nth-child(4)")
    expect(times).to_have_text(["200", "10.0", "12.0"])
    expect(page.locator("tbody tr").first).to_contain_text(f"{MARKUP}, timed earlier")
    page.click("th:has-text('tilefit')")
    expect(times).to_have_text(["10.0", "12.0", "200"])
    page.click("th:has-text('tilefit')")
    expect(times).to_have_text(["200", "12.0", "10.0"])
    page.select_option("#operator", "fp8_mm")
    expect(times).to_have_text(["200", "10.0"])
    page.fill("input[type=search]", "m=102")
    expect(times).to_have_count(0)
    page.fill("input[type=search]", "M=16 torch")
    expect(times).to_have_text(["10.0"])

    page.click("tbody tr")
    expect(page.locator("h2")).to_contain_text("fp8_mm m=16 n=4096 k=4096: runs in 10.0 µs")
    expect(page.locator("section:has-text('Which knobs mattered') .bartext")).to_have_text(["+10.0% at 64"])
    failures = page.locator("section:has-text('Failures by cause') tbody td")
    expect(failures).to_have_text(["did not compile", "1", MARKUP, "wrong result", "1", "=1+1"])

    page.click("summary")
    page.click("details tr:has-text('m=7 ')")
    expect(page.locator("h2")).to_contain_text("no config passed")
    expect(failures).to_have_text(["crashed", "1", "illegal access"])


def test_markup_stays_text_in_charts(show, database):
    bench = run("bench", "bench")
    Store(database).add([bench, *benched(bench, 16, 10.0, ("peer", "torch", 5.0), op=MARKUP)])
    page = show(database)
    expect(page.locator(".ytick")).to_have_text([MARKUP])
    expect(page.locator("#view a, #view img")).to_have_count(0)


@pytest.mark.usefixtures("without_charts")
def test_an_operator_that_no_engine_calls_is_in_no_overall_mean(show, database, monkeypatch):
    monkeypatch.setitem(KERNELS, "product", KERNELS["product"]._replace(uncalled=frozenset({"int8_mm"})))
    bench = run("bench", "bench")
    called = benched(bench, 16, 10.0, ("peer", "torch", 11.0))
    Store(database).add([bench, *called, *benched(bench, 32, 10.0, ("peer", "torch", 90.0), op="int8_mm")])
    expect(show(database).locator(".tiles")).to_contain_text("1.10×")


@pytest.mark.usefixtures("without_charts")
def test_the_first_view_has_the_readmes_mean_of_the_latest_model_benchmarks(show, database):
    old, new = run("old", "bench"), run("new", "bench", day=1)
    steps = ("decode", 1), ("decode", 16), ("decode", 64), ("decode", 256)
    records = [
        *model_benched(old, "a:fp8", "decode", 1, 100.0, stock=900.0),
        *(each for step in steps for each in model_benched(new, "a:fp8", *step, 100.0, stock=300.0, other=200.0)),
        *model_benched(new, "a:fp8", "prefill", 8192, 1000.0, stock=997.0),
        *model_benched(new, "a:fp8", "prefill", 1024, 100.0, stock=5000.0),
        *model_benched(old, MARKUP, "decode", 1, 100.0, stock=400.0),
    ]
    Store(database).add([old, new, *records])
    page = show(database)
    mean = (2**4 * 0.997 * 4) ** (1 / 6)
    expect(page.locator("h2")).to_have_text(f"Inside vLLM on NVIDIA H100, layers run {mean:.2f}× as fast with tilefit.")
    cells = page.locator("tr:has-text('a, fp8') td.number")
    expect(cells).to_have_text([*["2.00×25.0 → 12.5"] * 4, "50.0×625 → 12.5", "0.997×125 → 125", "1.74×"])
    expect(page.locator("#operator option")).to_have_text(["All"])
    assert ask(page, "gains") == "Nothing has been timed on this device."
    assert ask(page, "coverage") == "No problem is asked of this device."
    assert ask(page, "changes") == "B runs 1.00× as fast as A, over 1 shared problem."


@pytest.mark.parametrize(
    ("stored", "shown"),
    [("h100-80gb-hbm3", "H100 80GB HBM3"), ("h100-pcie", "H100 PCIe"), ("geforce-rtx-4090", "GeForce RTX 4090")],
)
def test_cards_have_their_own_names(stored, shown):
    assert card_name(DeviceId(stored, 90, 132)) == f"NVIDIA {shown}"


def test_peers_go_by_their_makers():
    titles = [peer_names(name)[1] for name in ("vLLM CUTLASS", "torch", "torch.mm, unpacked", "torchao")]
    assert titles == ["vLLM's kernel (CUTLASS)", "PyTorch", "PyTorch (mm, unpacked)", "torchao"]


def test_an_empty_database_says_what_to_run(show, database):
    Store(database)
    expect(show(database).locator("main")).to_contain_text("tilefit tune --model")


@pytest.mark.slow
def test_100_000_trials_stay_under_15_mb(database):
    draw, tune = random.Random(0), run("tune")
    knobs = "BLOCK_K", "BLOCK_M", "BLOCK_N", "band", "num_stages", "num_warps", "programs_per_sm", "split_k"

    def trial(number):
        config = {"variant": "portable", **{knob: 2 ** draw.randrange(5) for knob in knobs}}
        return Trial(number, config, "ok", draw.uniform(5, 500))

    store = Store(database)
    store.add([tune])
    for m in range(1, 101):
        store.add(with_trials(raced(tune, m, 5.0), map(trial, range(1000))))
    assert len(Report(read(database)).html().encode()) < 15e6


def test_a_kernel_under_tritons_autotuner_is_shown_and_never_sent_to_tune(show, database):
    first, second = run("first"), run("second", day=1)
    own = {"kernel": "app.add_kernel", "offered": ("a", "b")}
    Store(database).add([first, second, raced(first, 16, 5.0, fingerprint="old", **own), raced(second, 32, 6.0, **own)])
    page = show(database)
    assert all(ask(page, question) for question in QUESTIONS)
    assert "1 stale" in ask(page, "coverage")
    assert "tilefit run --tune" in (text := page.inner_text("#view")) and "tilefit tune" not in text
