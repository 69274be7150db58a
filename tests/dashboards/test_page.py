"""The dashboard in headless Chromium."""

import os
import random
import shutil

import pytest
from reported import KERNELS, MARKUP, benched, raced, read, run
from results import with_trials

from tilefit.dashboards.report import Report
from tilefit.db.records import Trial
from tilefit.db.store import Store

QUESTIONS = ["gains", "limits", "coverage", "search", "changes"]

if os.environ.get("CI"):
    from playwright import sync_api
else:
    sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if chromium is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])


@pytest.fixture
def show(browser, tmp_path):
    """Opens a database's dashboard. The test fails on a console error, a dialog or a request for anything else."""
    path = tmp_path / "report.html"
    page = browser.new_page(viewport={"width": 1280, "height": 800}, offline=True)
    page.set_default_timeout(120_000)
    troubles = []
    page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
    page.on("pageerror", lambda error: troubles.append(error.stack))
    page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.url == path.as_uri() or troubles.append(request.url))

    def opened(database):
        path.write_text(Report(read(database)).html(), encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield opened
    page.close()
    assert troubles == []


def ask(page, question):
    page.click(f"nav a[href='#{question}']")
    expect(page.locator("nav [aria-current=page]")).to_have_attribute("href", f"#{question}")
    expect(page.locator("#view h2")).to_be_visible()
    expect(page.locator(".chart:not(.js-plotly-plot)")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert not {"NaN", "undefined", "null", "Infinity"} & set(page.inner_text("#view").replace("×", " ").split())
    return page.inner_text("#view h2")


def test_each_question_is_answered(show, sample):
    page = show(sample)
    assert [ask(page, question) for question in QUESTIONS] == [
        "Tuned configs run at 1.58× the heuristic's speed. A peer is ahead on 1 of 2 benchmarked problems.",
        "The median problem that is large enough to fill the device runs at 67% of its limit.",
        "Of 4 problems, 1 still to tune and 1 stale.",
        "fp8_mm m=16 n=4096 k=4096: won in 10.0 µs, at 2.00× the heuristic's speed.",
        "B runs at 0.80× A's speed, over 1 shared problem.",
    ]
    assert "cpu-interpreter" not in page.inner_html("#view")

    page.select_option("#device", "cpu-interpreter")
    expect(page.locator("#interpreter")).to_be_visible()
    answers = [ask(page, question) for question in QUESTIONS]
    assert "54,321 µs" in answers[3] and answers[4] == "There is nothing to compare yet."


def test_sorting_filtering_and_drilling_down(show, sample):
    page = show(sample)
    times = page.locator("tbody td:nth-child(4)")
    expect(times).to_have_text(["200", "10.0", "12.0"])
    expect(page.locator("tbody tr").first).to_contain_text(f"{MARKUP} (recorded)")
    page.click("th:has-text('Ours')")
    expect(times).to_have_text(["10.0", "12.0", "200"])
    page.click("th:has-text('Ours')")
    expect(times).to_have_text(["200", "12.0", "10.0"])
    page.select_option("#operator", "fp8_mm")
    expect(times).to_have_text(["200", "10.0"])
    page.fill("input[type=search]", "m=102")
    expect(times).to_have_count(0)
    page.fill("input[type=search]", "M=16 torch")
    expect(times).to_have_text(["10.0"])

    page.click("tbody tr")
    expect(page.locator("h2")).to_contain_text("fp8_mm m=16 n=4096 k=4096: won in 10.0 µs")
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


def test_an_operator_that_no_engine_calls_is_in_no_overall_mean(show, database, monkeypatch):
    monkeypatch.setitem(KERNELS, "product", KERNELS["product"]._replace(uncalled=frozenset({"int8_mm"})))
    bench = run("bench", "bench")
    called = benched(bench, 16, 10.0, ("peer", "torch", 11.0))
    Store(database).add([bench, *called, *benched(bench, 32, 10.0, ("peer", "torch", 90.0), op="int8_mm")])
    expect(show(database).locator(".tiles")).to_contain_text("1.10×")


def test_an_empty_database_says_what_to_run(show, database):
    Store(database)
    expect(show(database).locator("main")).to_contain_text("tilefit tune --model")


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
