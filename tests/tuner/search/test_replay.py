import json

import pytest

from tilefit.cli import main
from tilefit.tuner.search.recording import read_recording

PLAIN = """problem.m,problem.dtype,knob.variant,knob.BLOCK,knob.SWAP,us
1,fp8,tiled,16,true,13.5
1,fp8,tiled,1024,false,1234.25
1,fp8,library,,,
4096,fp8,tiled,16,true,7.125
"""
READ = {
    (("m", 1), ("dtype", "fp8")): {
        (("variant", "tiled"), ("BLOCK", 16), ("SWAP", True)): 13.5,
        (("variant", "tiled"), ("BLOCK", 1024), ("SWAP", False)): 1234.25,
        (("variant", "library"),): None,
    },
    (("m", 4096), ("dtype", "fp8")): {(("variant", "tiled"), ("BLOCK", 16), ("SWAP", True)): 7.125},
}
HEADER, BODY = PLAIN.split("\n", 1)
REORDERED = "us,knob.SWAP,knob.BLOCK,knob.variant,problem.dtype,problem.m\n7.125,true,16,tiled,fp8,4096\n"
GERMAN = HEADER.replace(",", ";") + "\n" + BODY.replace(",", ";").replace(".", ",")


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "times.csv").write_bytes(text.encode(encoding))
        return tmp_path / "times.csv"

    return save


@pytest.fixture
def command(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as end:
            main(["replay", *map(str, arguments)])
        return end.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (PLAIN, "utf-8"),
        (PLAIN.replace("\n", "\r\n").replace("true", "TRUE"), "utf-8-sig"),
        (PLAIN.replace(",", "\t"), "utf-16"),
        (f"Timings, in µs\n\n{PLAIN},,,,,\n# done\nTotal,,,1056,,1254\n{HEADER}\n", "cp1252"),
        (PLAIN.replace(",", " , ").replace("16 ", "16.0"), "utf-8"),
        (PLAIN.replace("1234", '"1,234').replace(".25", '.25"').replace("4096", '"4,096"'), "utf-8"),
        (PLAIN.replace(",,,\n", ",,,NaN\n").replace("problem.", "Problem."), "utf-8"),
        (PLAIN.replace(",", ";"), "utf-8"),
        (PLAIN.replace("4096,fp8,tiled,16,true,7.125", "Average,,,,,623") + REORDERED, "utf-8"),
        (GERMAN, "utf-8"),
        (GERMAN.replace("1234", "1.234").replace("4096", "4.096"), "utf-8"),
    ],
)
def test_files_as_people_and_spreadsheets_save_them(saved, text, encoding):
    assert read_recording(saved(text, encoding)) == READ


def test_a_repeated_config_gets_its_median_unless_it_ever_failed(saved):
    path = saved("knob.x,us,note\n1,5,\n1,50,cold\n1,6,\n2,1,\n2,,\n")
    assert read_recording(path) == {(): {(("x", 1),): 6, (("x", 2),): None}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no `knob.*` or `us` column"),
        ("problem.m,knob.x,ms\n1,2,3\n", "no `us` column"),
        ("problem.m,knob.x,us\n", "no rows"),
        ("knob.x,knob.x,us\n1,2,3\n", "two columns for knob.x"),
        ("problem.m,knob.x,us\n1,2,fast\n", "line 2: us must be a positive number"),
        ("problem.m,knob.x,us\n1,2,3\n1,4,0\n", "line 3: us must be a positive number"),
        ("problem.m,knob.x,us\n1,2,3,5\n", "line 2 has more cells"),
        ("problem.m,knob.x,us\n1,32 KB,3\n", "line 2: write '32 KB' as a plain number"),
        ("problem.m,knob.x,us\n1,2\n", "line 2 has no cell for us"),
        ("problem.m,knob.x,us\n1,2,3\n,4,5\n", "line 3 has no problem values"),
        ("problem.m;knob.x;us\n1;16;6.215\n1;32;7.050\n", "line 2: us is 6.215, whose '.' may mark thousands"),
        ("problem.m;knob.x;us\n1;16;6.215\n1;32;7,05\n", "line 2: us is 6.215, whose '.' may mark thousands"),
        ("problem.m\tknob.x\tus\n1\t16\t950\n1\t32\t7,050\n", "line 3: us is 7,050, whose ',' may mark thousands"),
        ('knob.x,us,note\n1,2,"cold\n2,3,\n', "line 2 opens a quote"),
        ("problem.dtype,knob.x,us\nfp8,1,2\nfp8;2;3\n", "line 3 has no cell for knob.x"),
        ("knob.x,knobs.y,us\n1,1,2\n1,2,3\n", "'knobs.y' is not read; is it meant to be knob.y?"),
        ("knob.x,us\nfp8\x00,2\n", "line 2: write 'fp8\\x00' as a plain number or word"),
        ("knob.x,knob.y,us\n1,#REF!,2\n", "line 2: write '#REF!' as a plain number"),
    ],
)
def test_bad_files_exit_2_and_name_the_cause(saved, command, text, message):
    code, out, err = command(saved(text))
    assert (code, out) == (2, "") and message in err and "times.csv" in err


def test_regret_is_the_best_found_over_the_optimum(saved, command):
    rows = [f"{m},{x},{10 + abs(x - 30)}" for m in (1, 2) for x in range(60)]
    path = saved("\n".join(["problem.m,knob.x,us", *rows, "3,1,"]))
    code, out, err = command(path, "--trials", 3, "--sampler", "Random", "--json")
    first, second, failed = json.loads(out)
    assert code == 0 and "1 of 3 problems" in err
    assert (first["problem"], first["measured"], first["configs"]) == ({"m": 1}, 3, 60)
    assert first["regret"] == (10 + abs(first["config"]["x"] - 30)) / 10
    assert second["regret"] <= first["regret"]
    assert (failed["regret"], failed["measured"]) == (None, 1)


def test_later_problems_start_from_the_nearest_earlier_winner(saved, command):
    best = {1: 3, 4096: 0, 2: 3}
    rows = [f"{m},{x},{1 if x == best[m] else 9}" for m in best for x in range(4) if m == 2 or x == best[m]]
    _, out, _ = command(saved("\n".join(["problem.m,knob.x,us", *rows])), "--trials", 1, "--json")
    assert [each["regret"] for each in json.loads(out)] == [1, 1, 1]


def test_the_table(saved, command):
    code, out, err = command(saved(PLAIN))
    assert code == 0 and "variant=tiled BLOCK=16 SWAP=true" in out and "3 of 3" in out
    assert "1.0000 in geometric mean" in err


def test_replay_loads_no_torch(saved, python):
    script = "import sys, tilefit.cli.commands.replay as c; c.replay(sys.argv[1]); print('torch' in sys.modules)"
    assert python("-c", script, saved(PLAIN)).endswith("False\n")
