"""Piped output fits 120 columns, and loses nothing."""

import contextlib
import io
import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilefit.cli.output import print_table
from tilefit.db.location import SHIPPED
from tilefit.kernels.core.registry import OPERATORS

CELLS = st.lists(st.text("abc=,-0123", min_size=1, max_size=24), min_size=1, max_size=8).map(" ".join)


@given(st.integers(1, 16).flatmap(lambda width: st.lists(st.lists(CELLS, min_size=width, max_size=width), min_size=1)))
def test_any_table_fits_and_keeps_every_word_whole(rows):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        print_table(rows[0], rows[1:], numeric=rows[0][1:])
    assert max(map(len, out.getvalue().splitlines())) <= 120
    assert Counter(word for row in rows for cell in row for word in cell.split()) <= Counter(out.getvalue().split())


def test_a_table_that_fits_has_a_line_for_each_row(capsys):
    print_table(["name", "µs"], [["a b", 10], ["c", None]], numeric=["µs"])
    assert capsys.readouterr().out == "name  µs\n────────\na b   10\nc      -\n"


@pytest.mark.parametrize(
    "line",
    [
        "ops",
        "shapes --model deepseek-v3 --tp 16 --ep 16",
        "explain fp8_blockwise_scaled_mm m=4000 n=4096 k=7168 --device h100",
        f"db list --db {SHIPPED}",
    ],
)
def test_commands_fit(tilefit, monkeypatch, line):
    monkeypatch.delenv("TILEFIT_SHIPPED")
    assert max(map(len, tilefit(line).out.splitlines())) <= 120


def test_each_operators_page_fits_but_for_the_command_to_copy(tilefit):
    lines = [line for op in OPERATORS for line in tilefit(f"ops {op}").out.splitlines()]
    assert all(len(line) <= 120 or line.startswith("tilefit tune") for line in lines)


def test_many_batch_sizes_take_several_rows(tilefit):
    sizes = list(range(1000, 1060))
    line = f"shapes fp8_scaled_mm m={','.join(map(str, sizes))} n=64 k=128"
    rows = tilefit(line).out.splitlines()[2:]
    assert [size for row in rows for size in json.loads(f"[{row.split()[1].removeprefix('m=')}]")] == sizes
