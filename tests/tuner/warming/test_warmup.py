import json
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import results
import triton

from tilefit.cli import main
from tilefit.db.lookup import Catalog
from tilefit.db.records import DeviceId, Finalist
from tilefit.kernels.core.device import INTERPRETING, Device
from tilefit.tuner import warmup
from tilefit.tuner.run.devices import target_device
from tilefit.tuner.warming.sweep import warm
from tilefit.tuner.workloads import select

SUPPORT = Path(results.__file__).parent
NOWHERE = "/proc/nowhere"  # Any miss in the shipped cache fails, because Triton cannot make its own here.


@pytest.fixture
def image():
    """A folder that another user may enter, as pytest's own are not."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


def race(m, *blocks):
    configs = ({"variant": "triton", "BLOCK": block, "num_warps": 4, "num_stages": 3} for block in blocks)
    finalists = tuple(Finalist(config, 1, 0, "old") for config in configs)
    return results.race(kernel="negate", problem={"m": m}, device=DeviceId("made-up-gpu", 90, 100), finalists=finalists)


@pytest.mark.kernel
def test_a_moved_read_only_cache_serves_eight_ranks_at_every_batch_size(python, database, tmp_path, image):
    # Batch sizes from 8 to 32 get a winner that does not compile, and so its runner-up. The rest get the heuristic.
    results.filled(database, race(16, 48, 64), race(4000, 32))
    module = SUPPORT / "warmed_kernel.py"
    arguments = "negate", "m=3,600", "--import", module, "--device", "made-up", "--out", tmp_path / "cache", "--json"
    printed = python("-m", "tilefit.cli", "warmup", *arguments, TRITON_INTERPRET=None)
    warmed = json.loads(printed)
    # For BLOCK=32, m is 1, a multiple of 16 or neither; for BLOCK=64, one of the last two.
    assert (warmed["shapes"], warmed["problems"], warmed["binaries"]) == (1, 600, 5)
    assert "BLOCK=48" in warmed["notes"][0] and "power of 2" in warmed["notes"][0]

    moved = Path(shutil.move(tmp_path / "cache", image))
    for path in [moved, *moved.rglob("*")]:
        path.chmod(path.stat().st_mode & 0o555)
    served = python(module, 600, TRITON_INTERPRET=None, TILEFIT_CACHE=str(moved), TRITON_CACHE_DIR=NOWHERE)
    assert served == f"5 {[0] * 8}\n"


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("sm_90", Device("sm_90:132", 90, 132)),
        ("SM90a:114", Device("sm_90:114", 90, 114)),
        ("NVIDIA H100", Device(*results.H100)),
    ],
)
def test_naming_a_device(name, device):
    assert target_device(name, Catalog.of([results.race()], shipped=False)) == device


@pytest.mark.parametrize(
    ("sizes", "device", "message"),
    [
        ({"m": 2**30}, None, "above the limit of 5,000,000"),
        ({"m": 1}, "sm_103", "add the number of SMs"),
        ({"m": 1}, "voodoo", "no device matches 'voodoo'.*as in sm_90"),
    ],
)
def test_bad_requests_are_refused_before_any_work(sizes, device, message):
    with pytest.raises(ValueError, match=message):
        warm(None, select("fp8_scaled_mm", {"n": 64, "k": 64} | sizes), device=device)


def test_a_recorded_shape_is_swept_once_whatever_its_misses():
    jobs = select("fp8_scaled_mm", {"m": [3_000_000, 6_000_000], "n": 64, "k": 64})
    with pytest.raises(ValueError, match="makes 6,000,000 problems"):
        warm(None, [replace(job, missed=missed) for missed, job in enumerate(jobs)])


@pytest.mark.skipif(not INTERPRETING, reason="is about machines without a GPU")
def test_the_interpreter_needs_no_binaries_and_can_make_none(tmp_path, capsys):
    with pytest.warns(UserWarning, match="nothing compiles"):
        assert warmup("fp8_scaled_mm", m=[1, 9], n=[64, 128], k=64).shapes == 2
    with pytest.raises(SystemExit, match="2"):
        main(["warmup", "fp8_scaled_mm", "--out", str(tmp_path / "cache")])
    assert "TRITON_INTERPRET" in capsys.readouterr().err and not (tmp_path / "cache").exists()


@pytest.mark.skipif(not INTERPRETING, reason="would compile")
def test_a_mistyped_database_is_named(tmp_path):
    with pytest.warns(UserWarning, match="nothing compiles|does not exist"):
        warmed = warmup("fp8_scaled_mm", m=1, n=64, k=64, db=tmp_path / "typo.sqlite")
    assert "typo.sqlite does not exist" in warmed.notes[0]


@pytest.mark.gpu
def test_after_warmup_no_batch_size_compiles_and_a_first_call_can_be_captured(python, database, tmp_path):
    results.filled(database)
    largest, n, k = 2048, 512, 1024
    warmed = warmup("fp8_blockwise_scaled_mm", m=largest, n=n, k=k, out=tmp_path / "cache")
    assert warmed.binaries and not warmed.notes
    assert json.loads((tmp_path / "cache/tilefit-cache.json").read_text())["triton"] == [triton.__version__]
    variables = {"TILEFIT_CACHE": warmed.out, "TRITON_CACHE_DIR": NOWHERE, "CC": "false"}
    assert python(SUPPORT / "sweep_batches.py", largest, n, k, **variables) == "[]\n"
