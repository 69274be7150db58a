"""Whatever is written out with typing slips is read back the same, or refused with its place."""

import random
import re
from collections import Counter

import pytest

from tilefit.tuner.search.recording import read_recording
from tilefit.tuner.workloads import select

OP, KEYS = "bmm_fp8", ("m", "n", "k", "count")
SIZES = 1, 8, 16, 100, 512, 1536, 2048, 4000, 7168, 14336, 32768
FILES = 400


def typed(number, rng, marks=",. '"):
    """A number, now and then padded, with decimals, or with a mark between its thousands."""
    slips = [f"0{number}", f"{number}.0", *(f"{number:,}".replace(",", mark) for mark in marks)]
    return rng.choice(slips) if rng.random() < 0.15 else str(number)


def table(rows, rng):
    delimiter, lines, header = rng.choice(",;\t|"), rng.choice([[], ["Shapes of 2 models", ""]]), []
    margin = rng.choice(["", "", delimiter])
    for number, row in enumerate(rows):
        if not header or rng.random() < 0.2:
            header = rng.sample(["layer", "op", *KEYS], 6)
            lines.append(margin + delimiter.join(rng.choice([title, title.upper(), f" {title} "]) for title in header))
        label = rng.choice(["qkv"] * 6 + [f"#{number}", '"qkv', '"o"', 'down"', "average", "", "-"])
        numbers = {key: typed(value, rng) for key, value in row.items()}
        cells = {key: f'"{text}"' if delimiter in text else text for key, text in numbers.items()}
        lines.append(margin + delimiter.join((cells | {"op": OP, "layer": label})[title] for title in header))
        lines += rng.choice([[], [], [""], ["# done, for now"], [delimiter * 5]])
    return "table.csv", lines


def yaml(rows, rng):
    lines, by_operator = [], rng.random() < 0.3
    for row in rows:
        if by_operator and (not lines or rng.random() < 0.2):
            lines.append(f"{OP}:")
        pairs = [f"op: {OP}", *(f"{key}: {typed(value, rng)}" for key, value in row.items())]
        if (style := rng.randrange(3)) == 0:
            lines.append("- {" + ", ".join(pair.replace(" ", "", rng.random() < 0.03) for pair in pairs) + "}")
        elif style == 1:
            lines += [("- " if rng.random() < 0.9 else "  ") + pairs[0], *(f"  {pair}" for pair in pairs[1:])]
        else:  # Commas make lists among words, so 4,000 may be refused but 1,500 is two sizes.
            words = (key + rng.choice(["=", " = "]) + typed(value, rng) for key, value in row.items())
            lines.append("- " + " ".join(words) + f" op={OP}")
    return "list.yaml", lines


def json(rows, rng):
    def number(value):
        text = typed(value, rng, marks=", '")  # In JSON a point is always a decimal one.
        return f'"{text}"' if rng.random() < 0.3 else text

    objects = [", ".join([f'"op": "{OP}"', *(f'"{key}": {number(row[key])}' for key in row)]) for row in rows]
    if rng.random() < 0.5:
        return "list.jsonl", [f"{{{each}}}" for each in objects]
    return "list.json", ["[{" + rng.choice(["},\n{"] * 4 + [",\n", "}\n{"]).join(objects) + "}]"]


def outcome(path, lines, rng, read):
    path.write_bytes(rng.choice(["\n", "\r\n"]).join(lines).encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
    try:
        return read(path)
    except ValueError as error:
        assert re.search(r"(line|entry) \d|is given twice", str(error)), lines
        return None


@pytest.mark.parametrize("write", [table, yaml, json])
def test_workloads(write, tmp_path):
    rng, accepted = random.Random(0), 0
    for _ in range(FILES):
        rows = [{key: rng.choice(SIZES) for key in KEYS} for _ in range(rng.randint(1, 4))]
        meant = Counter()
        for row in rows:
            meant[row["m"], row["n"], row["k"]] += row["count"]
        name, lines = write(rows, rng)
        if jobs := outcome(tmp_path / name, lines, rng, lambda path: select(workload=path)):
            assert {(job.problem.m, job.problem.n, job.problem.k): job.count for job in jobs} == meant, lines
            accepted += 1
    assert FILES / 10 < accepted < FILES


def test_lists_of_sizes(tmp_path):
    rng, accepted = random.Random(0), 0
    for _ in range(FILES):
        sizes = rng.sample(SIZES, rng.randint(2, 4))
        listed = ", ".join(f"{size:,}" if rng.random() < 0.3 else str(size) for size in sizes)
        entry = rng.choice([f"m: [{listed}]\n  n: 8\n  k: 8", f"m: {listed}\n  n: 8\n  k: 8", f"m={listed} n=8 k=8"])
        if jobs := outcome(tmp_path / "a.yaml", [f"{OP}:", f"- {entry}"], rng, lambda path: select(workload=path)):
            assert [job.problem.m for job in jobs] == sizes, entry
            accepted += 1
    assert FILES / 10 < accepted < FILES


def test_recordings(tmp_path, caplog):
    rng, accepted = random.Random(0), 0
    for _ in range(FILES):
        counts = {m: rng.choice(SIZES) for m in rng.sample(SIZES, 3)}
        # The first row stays whole, since a recording with none is refused as empty.
        edited = {m: typed(count, rng, marks=", ") for m, count in [*counts.items()][1:]}
        rows = (
            f'{{"op": "{OP}", "problem": {{"m": {m}, "n": 8, "k": 8}}, "count": {count}}}'
            for m, count in (counts | edited).items()
        )
        lines = ['{"format": "tilefit-traffic", "version": 1}', *rows, ""]
        caplog.clear()
        jobs = outcome(tmp_path / "a.jsonl", lines, rng, lambda path: select(workload=path))
        if jobs and "damaged" not in caplog.text:
            assert {job.problem.m: job.count for job in jobs} == counts, lines
            accepted += 1
    assert FILES / 10 < accepted < FILES


def test_timings(tmp_path):
    rng, accepted = random.Random(0), 0
    for _ in range(FILES):
        delimiter, point, decimals = rng.choice(",;\t|"), rng.choice(".,"), rng.randint(1, 4)
        times = {block: round(rng.uniform(0.5, rng.choice([9, 2000])), decimals) for block in (16, 32, 1024)}
        marks = str.maketrans({".": point, ",": rng.choice(["", " ", ",."[point == ","]])})
        lines = [delimiter.join(["knob.B", "us", "note"])]
        for block, us in times.items():
            note = rng.choice([""] * 9 + ['"cold'])
            lines.append(delimiter.join([str(block), f'"{us:,.{decimals}f}"'.translate(marks), note]))
        if found := outcome(tmp_path / "times.csv", lines, rng, read_recording):
            assert found == {(): {(("B", block),): us for block, us in times.items()}}, lines
            accepted += 1
    assert FILES / 10 < accepted < FILES
