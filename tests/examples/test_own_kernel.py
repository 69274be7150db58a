import json
from pathlib import Path

import pytest

from tilefit.db.store import Store

pytestmark = pytest.mark.kernel

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_kernel.py"


def test_the_script_tunes_its_own_kernel_and_the_command_line_finds_the_winner(python, database):
    assert "rms_norm matches PyTorch" in python(EXAMPLE)
    (race,) = Store(database, read_only=True).races(kernel="rms_norm")
    assert race.problem == {"m": 4, "k": 1024, "dtype": "fp16"}

    arguments = "rms_norm", "m=4", "k=1024", "--import", EXAMPLE, "--json"
    (benched,) = json.loads(python("-m", "tilefit.cli", "bench", *arguments))
    assert benched["config"] == race.finalists[0].config
    assert benched["us"] > 0 and benched["peers"]["reference"] > 0
