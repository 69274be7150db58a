"""Jitted helpers and constants in other files: they reach the workers, and editing one makes results stale."""

import sys

import pytest
import torch
import triton
import triton.language as tl

from tilefit.kernels.core.device import INTERPRETING, identify
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.fingerprint import fingerprint
from tilefit.kernels.core.program import Runner
from tilefit.kernels.core.registry import KERNELS
from tilefit.kernels.custom import load_user_kernels
from tilefit.tuner.workers.pickling import PickledKernels

pytestmark = pytest.mark.kernel

HEADER = "import torch, triton, triton.language as tl\n"
INNER = """
CONSTANT = tl.constexpr(2)
PLAIN = 2
SWITCH = tl.constexpr(2 > 2.5)
@triton.jit
def double(x): return x * 2 + tl.zeros_like(x)
@triton.constexpr_function
def factor(): return 2
"""
OUTER = """
from helpers_package.inner import double
@triton.jit
def nested(x): return double(x) + tl.zeros_like(x)
"""
KERNEL = """
import helpers_package.inner
from helpers_package import inner as short
from helpers_package.inner import CONSTANT, SWITCH, double as alias, factor
from helpers_package.outer import nested
from tilefit.kernels import register
WRAPPED = tl.constexpr(alias)

@triton.jit
def kernel(x_ptr, out_ptr, BLOCK: tl.constexpr, KNOB: tl.constexpr, PASSED: tl.constexpr):
    x = tl.load(x_ptr + tl.arange(0, BLOCK))
    tl.store(out_ptr + tl.arange(0, BLOCK), {use})

@register(
    kernel,
    knobs=dict(BLOCK=[4], KNOB=[{knob}]),
    inputs=lambda n, device: torch.ones(n, device=device),
    problem=lambda x: dict(n=len(x)),
    reference=lambda x: 2 * x,
)
def twice(kernel, x):
    kernel[(1,)](x, out := torch.empty_like(x), PASSED={passed})
    return out
"""


def load(folder, inner, use, knob=None, passed=None):
    (folder / "helpers_package").mkdir(parents=True)
    files = {"helpers_package/__init__": "", "helpers_package/inner": inner, "helpers_package/outer": OUTER}
    for name, source in (files | {"helpers_user": KERNEL.format(use=use, knob=knob, passed=passed)}).items():
        (folder / f"{name}.py").write_text(HEADER + source)
    for name in [name for name in sys.modules if name.startswith("helpers_")]:
        del sys.modules[name]
    sys.path.insert(0, str(folder))
    load_user_kernels(["helpers_user"])
    return KERNELS["twice"]


@pytest.mark.parametrize(
    ("use", "given"),
    [
        ("alias(x)", {}),
        ("nested(x)", {}),
        ("short.double(x)", {}),
        ("helpers_package.inner.double(x)", {}),
        pytest.param("WRAPPED(x)", {}, marks=pytest.mark.skipif(not INTERPRETING, reason="Triton cannot hash it")),
        ("x * CONSTANT", {}),
        ("x * short.PLAIN", {}),
        ("x * factor()", {}),
        ("x * 3 if SWITCH else x * 2", {}),
        ("KNOB(x)", {"knob": "alias"}),
        ("PASSED(x)", {"passed": "short.double"}),
    ],
)
def test_a_helper_reaches_the_workers_and_the_fingerprint(use, given, tmp_path, device):
    sources = {"commented": INNER.replace("\n@", "\n# A reason.\n@"), "edited": INNER.replace(" 2\n", " 3\n")}
    sources["edited"] = sources["edited"].replace("(2", "(3").replace("* 2", "* 3")
    prints = {name: load(tmp_path / name, each, use, **given).facts.fingerprints for name, each in sources.items()}
    kernel = load(tmp_path / "original", INNER, use, **given)
    assert prints["commented"] == kernel.facts.fingerprints != prints["edited"]

    kernels = PickledKernels(frozenset())
    kernel, problem = kernels.refer_to(kernel, kernel.problem(4)).open()
    kernels.close()
    args = kernel.make_args(problem, Draw(device))
    Runner(kernel, problem, args, kernel.heuristics(problem, identify(device))[0])(args)
    assert torch.equal(args.returned_0, 2 * args.x)


def test_a_fingerprint_covers_what_a_factorys_kernel_captures():
    def made(step):
        STEP = tl.constexpr(step)

        @triton.jit
        def helper(x):
            return x + STEP

        @triton.jit
        def kernel(x):
            helper(x)

        return fingerprint([kernel])

    assert made(1) == made(1) != made(2)
