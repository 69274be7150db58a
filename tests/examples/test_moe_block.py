import re
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "moe_block.py"


@pytest.mark.slow
def test_the_block_is_tuned_timed_and_right(python, database):
    output = python(EXAMPLE, "--trials", 1)
    assert re.search(r"tuned [1-9] of the block's problems", output)
    assert re.findall(r"^(.+?) +[\d.]+ µs", output, re.MULTILINE) == [
        "PyTorch, bf16",
        "tilefit, untuned",
        "tilefit, tuned",
    ]
    assert "OK" in output
    assert not database.exists()
