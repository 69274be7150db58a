import csv
import html
import io
import re

import pandas as pd
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from reported import MARKUP, benched, read, run

from tilefit.dashboards.report import Report
from tilefit.dashboards.text import as_csv, as_markdown
from tilefit.db.store import Store

PIECES = [*"=+-@\t\r\n \"',|\\`*_[]()<>&#!~a1", "&lt;", "<b>", "http://a.b"]
TEXT = st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map("".join)


@given(TEXT)
@example("=1+1")
@example("a\r=1+1")
def test_no_csv_cell_is_a_formula(text):
    frame = pd.DataFrame({"typed": pd.Series([text], dtype="string"), "mixed": [text], "group": [-1]})
    _, (*cells, group, version) = csv.reader(io.StringIO(as_csv(frame), newline=""))
    assert (group, version) == ("-1", "1")
    for cell in cells:
        assert cell in (text, f"'{text}") and not cell.lstrip().startswith(tuple("=+-@"))


@given(TEXT)
@example(MARKUP)
@example("fp8_scaled_mm _a_ __b__ a\\|b")
def test_markdown_shows_text_as_it_is(text):
    row = dict.fromkeys(("device", "op", "problem", "status", "command"), "x") | {"detail": text}
    rendered = MarkdownIt().enable(["table", "strikethrough"]).render(as_markdown({"coverage": pd.DataFrame([row])}))
    cells = re.findall(r"<td>(.*?)</td>", rendered)
    assert len(cells) == 5 and "<" not in cells[3]
    assert html.unescape(cells[3]) == " ".join(text.split())


def test_markdown_keeps_devices_apart_and_sums_up_the_losses(sample):
    _, interpreter, h100, h200 = Report(read(sample)).markdown().split("\n## ")
    assert "54,321" in interpreter and "54,321" not in h100 + h200
    assert "| fp8_mm | best peer, recorded | 1 | 0.50× | 0.50× | 0.50× |" in h100
    assert "| fp8_mm | best peer, same run | 2 | 2.00× | 2.45× | 3.00× |" in h100
    assert "| fp8_mm | heuristic | 2 | 1.00× | 1.41× | 2.00× |" in h100


def test_a_heavy_loss_is_not_rounded_to_nothing(database):
    bench = run("bench", "bench")
    Store(database).add([bench, *benched(bench, 16, 1000.0, ("peer", "torch", 2.8))])
    assert "| 1 | 0.0028× | 0.0028× | 0.0028× |" in Report(read(database)).markdown()


def test_an_empty_database_says_what_to_run(database):
    Store(database)
    report = Report(read(database))
    assert "tilefit tune" in report.markdown() and "tilefit tune" in report.html()
    assert report.csv().startswith("device,op,kernel,problem,") and report.csv().count("\n") == 1
