"""Reports as CSV and Markdown. Text from a database is escaped, so that neither reader takes it for markup."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from tilefit.db.records import CLOCK_SKEW, now

FORMAT = 1

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
# An underscore within a word is plain text, and a bare address would become a link.
_MARKUP = re.compile(r"[\\`*\[\]|~$#!@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})

_SHOWN = {
    "winners": ("op", "problem", "us", "heuristic_us", "speedup", "share_of_limit", "stale", "source", "config"),
    "trials": ("op", "problem", "number", "status", "us", "config", "reason"),
    "benchmarks": (
        "op",
        "problem",
        "role",
        "name",
        "us",
        "speedup",
        "tb_per_s",
        "tflop_per_s",
        "share_of_limit",
        "created",
    ),
    "coverage": ("op", "problem", "status", "detail", "command"),
}
_HEADINGS = {
    "op": "operator",
    "us": "time (µs)",
    "heuristic_us": "heuristic (µs)",
    "speedup": "our speed-up",
    "share_of_limit": "of limit",
    "tb_per_s": "TB/s",
    "tflop_per_s": "TFLOP/s",
    "created": "when (UTC)",
}
_RATIOS = ("speedup", "least", "geometric mean", "most")
_FORMATS = {"share_of_limit": "{:.0%}", "created": "{:%Y-%m-%d %H:%M}"}
_LONG_AGO = pd.Timestamp(0, tz="UTC")
_RIVALS = {"peer": "best peer, same run", "recorded": "best peer, recorded"}
_EMPTY = "There are no results yet. Run `tilefit tune --model MODEL` or `tilefit bench OP`, then report again."


def as_csv(frame: pd.DataFrame) -> str:
    def is_formula(cell: Any) -> bool:
        return isinstance(cell, str) and bool(_FORMULA.match(cell))

    worded = {name: column for name, column in frame.items() if column.dtype.kind in "OU"}
    risky = {name: column for name, column in worded.items() if any(map(is_formula, column.unique()))}
    quoted = {name: column.map(lambda cell: f"'{cell}" if is_formula(cell) else cell) for name, column in risky.items()}
    # With this ending, a cell that holds either half of it is quoted and cannot start a row.
    return frame.assign(**quoted, format=FORMAT).to_csv(index=False, lineterminator="\r\n")


def as_markdown(tables: Mapping[str, pd.DataFrame]) -> str:
    """A section for each device, so that no table mixes two."""
    blocks = [f"<!-- tilefit report, format {FORMAT} -->", "# tilefit report"]
    devices = sorted({device for frame in tables.values() for device in frame["device"]})
    for device in devices:
        blocks.append(f"## {_escaped(device)}")
        own = {name: frame[frame["device"] == device] for name, frame in tables.items()}
        shown = {"speed-ups": _speed_ups(own)} | {name: frame[list(_SHOWN[name])] for name, frame in own.items()}
        for name, frame in shown.items():
            if not frame.empty:
                blocks += [f"### {name.capitalize()}", "\n".join(_table_lines(frame))]
    return "\n\n".join(blocks if devices else [*blocks, _EMPTY]) + "\n"


def _speed_ups(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """By operator, over the heuristic and over the best peer of each problem's latest benchmark."""
    ratios = [tables["winners"].assign(over="heuristic")] if "winners" in tables else []
    if "benchmarks" in tables:
        timed = tables["benchmarks"]
        # A date far in the future is wrong, and counts as older than all others.
        timed = timed.assign(created=timed["created"].where(timed["created"] <= now() + CLOCK_SKEW, _LONG_AGO))
        latest = timed[timed["created"] == timed.groupby(["op", "problem"])["created"].transform("max")]
        rivals = latest.assign(over=latest["role"].map(_RIVALS))
        ratios.append(rivals.groupby(["op", "problem", "over"], as_index=False)["speedup"].min())
    if not ratios:
        return pd.DataFrame()
    known = pd.concat([each[["op", "over", "speedup"]] for each in ratios]).dropna()
    summary = {
        "problems": "size",
        "least": "min",
        "geometric mean": lambda each: np.exp(np.log(each).mean()),
        "most": "max",
    }
    return known.groupby(["op", "over"])["speedup"].agg(**summary).reset_index()


def _table_lines(frame: pd.DataFrame) -> Iterator[str]:
    yield f"| {' | '.join(_HEADINGS.get(name, name) for name in frame.columns)} |"
    yield f"| {' | '.join('---:' if dtype.kind in 'if' else '---' for dtype in frame.dtypes)} |"
    for row in frame.itertuples(index=False):
        yield f"| {' | '.join(map(_cell, frame.columns, row))} |"


def _cell(column: str, value: Any) -> str:
    if pd.isna(value):
        return ""
    if column in _RATIOS:
        return f"{value:.2g}×" if value < 0.1 else f"{value:.2f}×"
    if column in _FORMATS:
        return _FORMATS[column].format(value)
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
    return _escaped(str(value))


def _escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split())).translate(_ENTITIES)
