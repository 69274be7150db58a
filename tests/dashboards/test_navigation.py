"""What the dashboard remembers, filters and compares, in headless Chromium."""

import pytest
from browsing import ask, card, expect, rows, tab
from reported import H200, benched, config, raced, run

from tilefit.db.records import Finalist
from tilefit.db.store import Store

pytestmark = pytest.mark.usefixtures("without_charts")


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """Two cards with 40 problems of one operator and one of another. The H100 has two benchmarks, the second slower."""
    runs = run("tune"), run("other", device=H200), run("first", "bench", day=1), run("second", "bench", day=2)
    races = [raced(each, m, 10.0 + m, heuristic_us=500.0) for each in runs[:2] for m in range(4, 164, 4)]
    races += [raced(each, 16, 7.0, fields={"dtype": "int8"}) for each in runs[:2]]
    times = {(2, 16): 26.0, (3, 16): 40.0, (2, 160): 170.0, (3, 160): 170.0}
    timed = [each for (place, m), us in times.items() for each in benched(runs[place], m, us)]
    path = tmp_path_factory.mktemp("many") / "many.sqlite"
    Store(path).add([*runs, *races, *timed])
    return path


def test_a_reload_or_a_shared_address_shows_the_same_problem(show, many):
    page = show(many)
    page.select_option("#device", "h200")
    page.select_option("#operator", "fp8_mm")
    page.click("tr:has-text('m=24 ')")
    address = page.url[page.url.index("#") :]
    page.reload()
    for _ in ("reloaded", "shared"):
        expect(page.locator("h2")).to_contain_text("fp8_mm m=24 n=4096 k=4096: runs in 34.0 µs")
        assert (page.input_value("#device"), page.input_value("#operator")) == ("h200", "fp8_mm")
        page.goto("about:blank")
        show(many, address)


def test_an_address_of_another_report_falls_back(show, many):
    page = show(many, "#search?device=a100&op=gone&problem=%zz&run=x&problems.page=-3&problems.sort=Nothing&A=x")
    expect(page.locator("h2")).to_contain_text("runs in")
    assert "shared problem" in ask(page, "changes")


def test_back_restores_a_tables_filter_order_and_page(show, many):
    page = show(many)
    page.fill("input[type=search]", "fp8_mm")
    page.dblclick("th:has-text('tilefit')")
    page.click("[aria-label='Next page']")
    before = rows(page)
    page.locator("tbody tr").last.scroll_into_view_if_needed()
    height = page.evaluate("scrollY")
    page.locator("tbody tr").last.click()
    expect(page.locator("h2")).to_contain_text(before[-1][1])
    page.go_back()
    expect(page.locator(".controls")).to_contain_text("13–24 of 40")
    expect(page.locator("[aria-sort=descending]")).to_contain_text("tilefit")
    assert page.input_value("input[type=search]") == "fp8_mm" and rows(page) == before
    assert height > 0
    page.wait_for_function("height => scrollY === height", arg=height)


def test_a_tab_opens_at_its_top_and_keeps_the_focus(show, many):
    page = show(many)
    page.evaluate("scrollTo(0, 200)")
    assert page.evaluate("scrollY") > 0
    tab(page, "limits").press("Enter")
    expect(card(page, "Roofline")).to_be_visible()
    expect(tab(page, "limits")).to_be_focused()
    assert page.evaluate("scrollY") == 0


def test_filters_take_any_key_and_value(show, many):
    page = show(many)
    counts = {
        "gains": {"op=int8_mm": 1, "op=fp8": 40, "operator = FP8_MM m=16,160": 2, "dtype=int8": 1, "BLOCK=3": 0},
        "coverage": {"m=16": 2, "m=160": 1, "m=1": 0, "status=tuned op=int8_mm": 1, "status=untuned": 0},
        "limits": {"m=160": 1, "op=int8_mm": 1},
        "changes": {"verdict=slower": 1, "verdict=same,slower": 2, "variant=portable m=16": 1},
    }
    for question, expected in counts.items():
        ask(page, question)
        for query, count in expected.items():
            page.locator("input[type=search]").first.fill(query)
            found = page.locator(".controls .note").first.inner_text()
            assert found.endswith(f" of {count}" if count else "Nothing matches"), (question, query, found)


def test_a_chosen_pair_outlasts_an_operator_and_a_reload(show, many):
    page = show(many, "#changes")
    a, b = page.get_by_label("From A"), page.get_by_label("to B")
    a.select_option("second")
    b.select_option("first")
    for act in (lambda: page.select_option("#operator", "fp8_mm"), page.reload):
        act()
        assert (a.input_value(), b.input_value()) == ("second", "first")
        expect(page.locator("h2")).to_contain_text("B runs 1.24× as fast as A")
    page.select_option("#operator", "int8_mm")
    expect(page.locator("h2")).to_have_text("A and B have no problem of int8_mm in common.")
    assert (a.input_value(), b.input_value()) == ("second", "first")


def test_changes_count_what_they_do_not_compare(show, many):
    page = show(many, "#changes?A=tune&B=first")
    expect(page.locator("#view")).to_contain_text("Not compared: 39 only in A.")


def test_changes_never_open_on_a_tune_against_a_bench(show, database):
    tune, bench = run("tune"), run("bench", "bench", day=1)
    Store(database).add([tune, bench, raced(tune, 16, 10.0), *benched(bench, 16, 11.0)])
    page = show(database, "#changes")
    expect(page.locator("h2")).to_have_text("No two runs have timed a problem in the same way.")
    page.get_by_label("From A").select_option("tune")
    page.get_by_label("to B").select_option("bench")
    expect(page.locator("#view .notice")).to_contain_text("One side is a tuning run and the other a benchmark")


def test_a_benchmark_from_before_the_latest_race_counts_only_against_its_alternatives(show, database):
    bench, tune = run("bench", "bench"), run("tune", day=1)
    untuned = "heuristic", "heuristic", 24.0
    timed = [*benched(bench, 16, 12.0, untuned, ("peer", "torch", 36.0)), *benched(bench, 32, 12.0, untuned)]
    Store(database).add([bench, tune, *timed, *(raced(tune, m, 10.0, heuristic_us=15.0) for m in (16, 32))])
    page = show(database, "#gains")
    expect(page.locator(".tile")).to_contain_text(["3.00×over PyTorch", "1.50×over tilefit untuned2 problems"])
    assert [row[3] for row in rows(page)] == ["† 12.0", "10.0", "10.0"]
    page.click("tbody tr")
    expect(page.locator("h2")).to_contain_text("runs in 10.0 µs")
    expect(card(page, "The latest benchmark")).to_contain_text("before the race above")
    ask(page, "limits")
    assert [row[2] for row in rows(page)] == ["10.0", "10.0"]


def test_the_final_race_marks_the_default_the_incumbent_and_the_knobs_that_differ(show, database):
    runs = [run(f"run{day}", day=day) for day in range(3)]

    def race(during, m, heuristic_us, *times):
        finalists = tuple(Finalist(config(block) | {"warps": 4}, us, 0.1, "source") for block, us in times)
        return raced(during, m, 1.0, heuristic_us=heuristic_us, finalists=finalists)

    first, second = race(runs[0], 16, 12.0, (32, 11.0), (16, 12.0)), race(runs[1], 16, 13.0, (64, 10.0), (32, 11.0))
    Store(database).add([*runs, first, second, race(runs[2], 8, 9.95, (32, 10.0), (16, 9.95))])
    expected = {
        "m=16 n=4096 k=4096&run=run0": ([["winner", "11.0"], ["incumbent, default", "12.0"]], "BLOCK=16"),
        "m=16 n=4096 k=4096": ([["winner", "10.0"], ["incumbent", "11.0"], ["default", "13.0"]], "BLOCK=32"),
        "m=8 n=4096 k=4096": ([["default", "9.95"], ["winner, incumbent", "10.0"]], "BLOCK=16"),
    }
    for problem, (roles, knob) in expected.items():
        table = card(show(database, f"#search?problem=fp8_mm {problem}"), "The final race")
        expect(table.locator("td:first-child")).to_have_text([role for role, _ in roles])
        assert [row[:2] for row in rows(table)] == roles
        expect(table.locator("mark")).to_have_text([knob])
    expect(table).to_contain_text("It kept the win, since the faster config's lead was within the noise.")
