import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilefit.tuner.workloads import select

EXPECTED = [("fp8_scaled_mm", (1, 4096, 7168), 1200), ("int8_scaled_mm", (16, 512, 256), 1)]
PLAIN = "op,m,n,k,count\nfp8_scaled_mm,1,4096,7168,1200\nint8_scaled_mm,16,512,256,\n"
FIRST = {"op": "fp8_scaled_mm", "m": 1, "n": 4096, "k": 7168, "count": 1200}
SECOND = {"op": "int8_scaled_mm", "problem": {"m": 16, "n": 512, "k": 256}, "us": 3.5}


@pytest.fixture
def read(tmp_path):
    def read(name, content, op=None):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [(job.op, job.problem[:3], job.count) for job in select(op, workload=tmp_path / name)]

    return read


SPELLINGS = {
    "plain.csv": PLAIN,
    "excel.csv": ("sep=;\n" + PLAIN.replace(",", ";")).replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode.txt": PLAIN.replace(",", "\t").encode("utf-16"),
    "legacy.csv": ("Größen, März\n" + PLAIN).replace("\n", "\r").encode("cp1252"),
    "titled.csv": "Shapes (m, n, k),,\n\n" + PLAIN.upper().replace("\n", "\n,,,,\n") + "Total,,,,1201\n# the end\n",
    "offset.csv": ",Operator, Tokens ,N,K,Calls,Notes\n,fp8_scaled_mm,1,4096,7168,1200,qkv\n,int8_scaled_mm,16,512,256",
    "grouped.csv": PLAIN.replace("4096,7168,1200", '"4,096","7,168.00","1,200"'),
    "scientific.csv": PLAIN.replace("1200", "1.200E+03"),
    "german.csv": PLAIN.replace(",", ";").replace("1;4096;7168;1200", "1,0;4.096;7 168;1,2E+03"),
    "repeated.csv": (PLAIN.replace("1200", "600").replace("256,", "256,0.5") * 2) + "bmm_fp8,1,1,1,0\n",
    "fenced.csv": "```\nname,op,m,n,k,count\n-,fp8_scaled_mm,1,4096,7168,1200\nsum,int8_scaled_mm,16,512,256,-\n```",
    "words.csv": "op,problem,count\nfp8_scaled_mm,m=1 n=4096 k=7168,1200\nint8_scaled_mm,m=16 n=512 k=256\n",
    "aligned.txt": "op              m  n    k    count\nfp8_scaled_mm   1  4096 7168 1200\nint8_scaled_mm 16  512  256",
    "table.md": "|op|m|n|k|count|\n|--|:-|-|-|-|\n|fp8_scaled_mm|1|4096|7168|1200|\n|int8_scaled_mm|16|512|256||\n",
    "stacked.csv": "op,m,n,k,count\nfp8_scaled_mm,1,4096,7168,1200\n\nk,n,m,op\n256,512,16,int8_scaled_mm\n",
    "widened.csv": "op,m,n,k\nfp8_scaled_mm,1,4096,7168\n\n" + PLAIN.replace("1200", "1199"),
    "quoted.csv": 'note,op,m,n,k,count\n"q, k\nand v",fp8_scaled_mm,1,4096,7168,1200\n'
    '"o" proj,int8_scaled_mm,16,"512" ,256',
    "labels.csv": "layer,op,m,n,k,count\naverage,fp8_scaled_mm,1,4096,7168,1200\n# 2,bmm_fp8,1,8,8\n"
    "#N/A,int8_scaled_mm,16,512,256",
    "commented.csv": PLAIN + "#bmm_fp8,1,8,8,1\n# m, n, k\n",
    "padded.yaml": "- {op: fp8_scaled_mm, m: 01, n: 0x1000, k: 7_168, count: 01200}\n"
    "- {op: int8_scaled_mm, m: 016, n: 512, k: 256, count: ~}",
    "merged.yaml": "- &a {op: fp8_scaled_mm, m: 1, n: 4096, k: 7168, count: 1200}\n"
    "- {<<: *a, op: int8_scaled_mm, m: 16, n: 512, k: 256, count: 1}",
    # Backtracking over these spaces would take longer than the limit of any test.
    "spaced.yaml": f"- {json.dumps(FIRST)}\n- int8_scaled_mm m=16{' ' * 1_000_000}n=512 k=256",
    "list.json": json.dumps([FIRST, SECOND], indent=1).encode("utf-8-sig"),
    "wrapped.json": json.dumps({"name": "chat", "problems": [FIRST, SECOND]}),
    "lines.jsonl": f"{json.dumps(FIRST)}\n\n{json.dumps(SECOND)}\n",
    "list.yaml": "- {OP: fp8_scaled_mm, M: 1, n: '4096', k: 7168, count: 1.2e3}\n- int8_scaled_mm m=16 n=512 k=256",
    "by-op.yml": "fp8_scaled_mm: {m: [1], n: 4096, k: 7168, count: 1200}\nint8_scaled_mm:\n- m=16 n=512 k=256\n",
    "stream.yaml": f"---\n{json.dumps(FIRST)}\n---\n{json.dumps(SECOND)}\n---\n",
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_of_one_workload(read, name):
    assert read(name, SPELLINGS[name]) == EXPECTED


@pytest.mark.parametrize(
    "encoding",
    ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "cp1252", "cp850", "mac_roman"],
)
def test_encodings(read, encoding):
    table = "name|op|m|n|k|count\nµ|fp8_scaled_mm|1|4\xa0096|7168|1200\nà|int8_scaled_mm|16|512|256"
    assert read("table.txt", table.encode(encoding)) == EXPECTED
    assert read("list.yaml", f"# Größe\n{SPELLINGS['list.yaml']}".encode(encoding)) == EXPECTED


def test_a_note_added_in_another_encoding(read):
    assert read("mixed.csv", PLAIN.encode("utf-8-sig") + "# Größe".encode("cp1252")) == EXPECTED


@pytest.mark.parametrize(
    ("written", "sizes"),
    [
        ("{m: '1,16,64'}", [1, 16, 64]),
        ("{m: '128,256,512'}", [128, 256, 512]),
        ("{m: '7, 168'}", [7, 168]),
        ("{m: [7,168]}", [7, 168]),
        ("{m: [1,128, 256]}", [1, 128, 256]),
        ("m=1,128", [1, 128]),
        ("m=50,100,200", [50, 100, 200]),
        ("m=7, 168", [7, 168]),
    ],
)
def test_commas_that_make_a_list(read, written, sizes):
    entry = written.replace("}", ", n: 8, k: 8}") if "{" in written else f"{written} n=8 k=8"
    assert [problem[0] for _, problem, _ in read("list.yaml", f"bmm_fp8:\n- {entry}")] == sizes


def recording(*counts):
    rows = ({"op": "fp8_scaled_mm", "problem": {"m": 1, "n": 64, "k": 128}, "count": count} for count in counts)
    return "\n".join(map(json.dumps, [{"format": "tilefit-traffic", "version": 1}, *rows])) + "\n"


def test_a_recordings_unfinished_lines_are_named(read, caplog):
    content = recording(2, 100)[:-4] + "\n\ufeff" + recording(3)
    assert read("traffic.jsonl", content) == [("fp8_scaled_mm", (1, 64, 128), 5)]
    assert "1 damaged or unfinished lines of the recording: [3]" in caplog.text


def test_an_operator_on_the_command_line_fills_in_and_filters(read):
    assert read("sizes.csv", "M;N;K\n16;512;256\n", "int8_scaled_mm") == EXPECTED[1:]
    assert read("plain.csv", PLAIN, "int8_scaled_mm") == EXPECTED[1:]


def test_columns_of_no_operator_are_reported_and_passed_over(read, caplog):
    assert read("extra.csv", "op,m,n,k,owner\nint8_scaled_mm,16,512,256,ops\n") == EXPECTED[1:]
    assert "owner" in caplog.text


def test_values_without_a_title_or_beside_the_list_are_reported(read, caplog):
    assert read("pandas.csv", ",op,m,n,k\n0,int8_scaled_mm,16,512,256") == EXPECTED[1:] and not caplog.text
    assert read("untitled.csv", "op,m,n,k,\nint8_scaled_mm,16,512,256,5") == EXPECTED[1:]
    assert read("beside.json", json.dumps({"name": "a", "repeat": 100, "problems": [SECOND]})) == EXPECTED[1:]
    assert "column 5, which has no title" in caplog.text and "['repeat']" in caplog.text


@pytest.mark.parametrize(("mark", "second"), [("# ", (2, 32, 16)), ("", (2, 16, 32))])
def test_a_commented_header_counts_where_the_first_is_commented_too(read, mark, second):
    found = read("two.csv", f"{mark}op,m,n,k\nbmm_fp8,1,8,8\n# op,m,k,n\nbmm_fp8,2,16,32")
    assert [problem for _, problem, _ in found] == [(1, 8, 8), second]


ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
REFUSED = {
    "empty.csv": ("\n", "holds no problems"),
    "header.csv": ("op,m,n,k\n", "holds no problems"),
    "headless.csv": ("fp8_scaled_mm,1,2,3\n", "no header row"),
    "no-op.csv": ("m,n,k\n1,2,3\n", "line 2: it names no operator"),
    "short.csv": (PLAIN + "\nfp8_scaled_mm,1,2\n", "line 5: fp8_scaled_mm needs k"),
    "long.csv": (PLAIN + "fp8_scaled_mm,1,4,096,7168,5\n", "line 4 has more cells"),
    "twice.csv": ("op,m,M,n,k\nfp8_scaled_mm,1,2,3,4\n", "two columns for m"),
    "slip.csv": ("op,m,n,k,bais\nfp8_scaled_mm,1,2,3,true\n", "no key 'bais'"),
    "cell-list.csv": ('op,m,n,k\nfp8_scaled_mm,"1,16",2,3\n', "line 2: m is 1,16, but a cell holds one number"),
    "ambiguous.csv": ("op;m;n;k\nfp8_scaled_mm;4.000;2;3\n", "line 2: m is 4.000, whose '.' may mark thousands"),
    "negative.csv": (PLAIN.replace("1200", "-1"), "line 2: count must be a number"),
    "nan.csv": (PLAIN.replace("1200", "nan"), "line 2: count must be a number"),
    "open-quote.csv": ('op,m,n,k,note\nbmm_fp8,1,8,8,"qkv\nbmm_fp8,2,8,8,o\n', "line 2 opens a quote"),
    "last-quote.csv": ('op,m,n,k,note,count\nbmm_fp8,1,8,8,"qkv,5', "line 2 opens a quote"),
    "two-quotes.csv": ('op,m,n,k,note\nbmm_fp8,1,8,8,"qkv\nbmm_fp8,2,8,8,"o"\n', "line 2 opens a quote"),
    "hash-label.csv": ("layer,op,m,n,k\n#1,bmm_fp8,1,8,8\nlast,bmm_fp8,2,8,8", "line 2 starts with '#1'"),
    "hash-label.md": ("| layer | op | m | n | k |\n| #1 | bmm_fp8 | 1 | 8 | 8 |", "line 2 starts with '#1'"),
    "closed-later.csv": ('op,m,n,k,note\nbmm_fp8,1,8,8,"qkv\nbmm_fp8,2,8,8"\n', "line 2 opens a quote"),
    "closed-later.yaml": (
        '- op: bmm_fp8\n  note: "qkv\n- op: bmm_fp8\n  note: o"\n  m: 1',
        "line 2 opens a quote that takes in the next entry",
    ),
    "spaced.txt": ("op m n k count\nbmm_fp8 16 4 096 7168", "line 2: spaces separate cells, so write 4 096"),
    "listed.yaml": ("- op: bmm_fp8\n  k: [7,168, 14,336]", "line 2: k is '7,168', which may be one"),
    "unbracketed.yaml": ("- {op: bmm_fp8, m: '512, 1,500', n: 8, k: 8}", "line 1: m is '1,500', which may be one"),
    "spaced-words.yaml": ("- bmm_fp8 m=512, 1,500 n=8 k=8", "line 1: m is '1,500', which may be one"),
    "formula.csv": (PLAIN + "#REF!,1,8,8\n", "line 4: .*#ref!"),
    "sorted.csv": ("bmm_fp8,1,8,8\n" + PLAIN, "line 1 looks like a row, but is above the header on line 2"),
    "two-delimiters.csv": ("op;m;n;k\nbmm_fp8;1;8;8\n" + PLAIN, "line 2 looks like a row"),
    "unquoted.csv": ("op,m,n,k,count\nbmm_fp8,1,4,096,7168", "line 2: commas separate cells, so write 4,096"),
    "batches.csv": ('op,m,n,k\nbmm_fp8,"64,128,256",8,8', "line 2: m is 64,128,256, but a cell holds one number"),
    "thousands.yaml": ("# sizes\n- op: bmm_fp8\n  m: 1\n  n: 8\n  k: 7,168", "line 5: k is '7,168', which may be one"),
    "thousands.json": (json.dumps([FIRST | {"n": "128,256"}]), "entry 1: n is '128,256', which may be one"),
    "words.yaml": ("- bmm_fp8 m=1 n=8 k=8\n- bmm_fp8 m=1 n=8 k=7,168", "line 2: k is '7,168', which may be one"),
    "cut-apart.yaml": ("- {op: bmm_fp8, m: [1, 2,048], n: 8, k: 8}", "line 1: m is '2,048', which may be one"),
    "cut.yaml": ("- {op: bmm_fp8, m: [1,2,048], n: 8, k: 8}", "line 1: m: .* write 2,048 without one"),
    "flow-list.yaml": ("- {op: bmm_fp8, m: 1,16,64, n: 8, k: 8}", "line 1: '16' has no value"),
    "no-space.yaml": ("- {op: bmm_fp8, m: 1, n: 8, k: 8, count:5}", "line 1: 'count:5' has no value"),
    "same-op.yaml": ("bmm_fp8: m=1 n=8 k=8\nbmm_fp8: m=2 n=8 k=8", "line 2: 'bmm_fp8' is given twice"),
    "no-dash.yaml": ("- op: bmm_fp8\n  m: 1\n  op: bmm_fp8\n  m: 2", "line 3: 'op' is given twice"),
    "synonyms.yaml": ("- {op: bmm_fp8, m: 1, tokens: 2, n: 8, k: 8}", "line 1: 'm' is given twice, as 1 and as 2"),
    "range.yaml": ("- op: bmm_fp8\n  m: 1:16\n  n: 8\n  k: 8", "line 2: m must be a whole number, got '1:16'"),
    "points.yaml": ("- {op: bmm_fp8, m: 4.000, n: 8, k: 8}", "line 1: m must be a whole number, got '4.000'"),
    "endless.yaml": ("&a [*a]", "limit of 32 levels"),
    "twice.json": ('[{"op": "bmm_fp8", "m": 1, "m": 2}]', "'m' is given twice, as 1 and as 2"),
    "beside.json": (json.dumps([SECOND | {"m": 1}]), "entry 1: m is 16 in problem, but 1 beside it"),
    "slip.json": (json.dumps([SECOND | {"cuont": 5}]), "entry 1: .* no key 'cuont'"),
    "cut.jsonl": (f"{json.dumps(FIRST)}\n\n{{}}\n", "line 3: it names no operator"),
    "negative.jsonl": (recording(5, -5), "line 3: count and missed must be 0 or more"),
    "fraction.jsonl": (recording(2.5), "line 2: count must be a whole number"),
    "newer.jsonl": (recording(1) + recording(1).replace('n": 1', 'n": 2'), "line 3: it is a version 2 recording"),
    "book.xlsx": (b"PK\x03\x04\x00", "save the sheet as CSV"),
    "cut.json": ('[{"op": ', "not valid JSON: .* line 1"),
    "number.json": ("[1]", "entry 1: expected an operator"),
    "tabs.yaml": ("- op: a\n\tm: 1", "not valid YAML"),
    "tag.yaml": ("- !!python/name:os.getcwd", "not valid YAML"),
    "crossed.json": (json.dumps([FIRST | {key: [*range(1, 101)] for key in "mnk"}]), "limit of 10,000"),
    "many.csv": ("op,m,n,k\n" + "".join(f"bmm_fp8,{m},8,8\n" for m in range(1, 10_002)), "limit of 10,000"),
    "huge.csv": (PLAIN * 120_000, "limit of 8 MiB"),
    "deep.json": ("[" * 100_000, "limit of 32 levels"),
    "nested.json": ("[" * 40 + "]" * 40, "limit of 32 levels"),
    "deep.yaml": ("[" * 100_000, "limit of 32 levels"),
    "aliases.yaml": (ALIASES, "limit of 200,000"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_name_the_file_and_the_cause(read, name):
    content, message = REFUSED[name]
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        read(name, content)


def test_a_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        select(workload=tmp_path / "absent.csv")


KEYS = st.sampled_from(["op", "problem", "count", "m", "n", "k", "out", "problems", "fp8_scaled_mm"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | KEYS
DOCUMENTS = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner))


@given(DOCUMENTS, st.dictionaries(KEYS, DOCUMENTS, max_size=2))
def test_any_document_gives_jobs_or_a_message(tmp_path_factory, document, changes):
    path = tmp_path_factory.mktemp("workload") / "any.json"
    for content in (document, [FIRST | changes]):
        path.write_text(json.dumps(content))
        try:
            assert all(job.count > 0 for job in select(workload=path))
        except ValueError as error:
            assert str(error).startswith(str(path))
