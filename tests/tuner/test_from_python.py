"""`tilefit.tuner.tune` and `bench`, as a user's script calls them."""

import json

import pytest

SCRIPT = """
import json, torch, triton, triton.language as tl
from tilefit.kernels import register
from tilefit.kernels.core.operator import observers
from tilefit.tuner import bench, tune

@triton.jit
def shift_kernel(x_ptr, y_ptr, size, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + offsets, tl.load(x_ptr + offsets, offsets < size) + 1, offsets < size)

@register(
    shift_kernel,
    knobs={"BLOCK": [32, 64]},
    inputs=lambda size, device: (torch.randn(size, device=device),),
    problem=lambda x: {"size": len(x)},
    reference=lambda x: x + 1,
)
def shift(kernel, x):
    y = torch.empty_like(x)
    kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, y, len(x))
    return y

with open(__file__ + ".runs", "a") as runs:
    runs.write("ran")
tuned = tune(shift, size=[40, 100])
(benched,) = bench("shift", {"size": 100})
touched_cuda = torch.cuda.is_initialized()
sources = []
observers.append(lambda launched: sources.append(launched[0].source))
shift(torch.ones(100, device="cuda" if torch.cuda.is_available() else "cpu"))
print(json.dumps([[each.status for each in tuned], benched.config == tuned[1].config, touched_cuda, sources]))
"""


# The others are names that an operator and a kernel of ours took after programs could already register them.
@pytest.mark.parametrize("name", ["shift", "qk_norm_rope", "kv_cache"])
def test_a_script_without_a_main_guard_tunes_its_own_kernel_and_runs_once(python, tmp_path, name):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT.replace("shift", name))
    assert json.loads(python(script)) == [["tuned", "tuned"], True, False, ["user"]]
    assert (tmp_path / "script.py.runs").read_text() == "ran"


def test_importing_the_tuner_or_the_command_line_loads_nothing_heavy(python):
    code = "import sys, tilefit.tuner, tilefit.cli.app as app; app.build_app(); print(*sys.modules)"
    assert not {"torch", "optuna", "sqlalchemy", "pandas"} & set(python("-c", code).split())
