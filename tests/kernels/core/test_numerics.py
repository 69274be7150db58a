import pytest
import torch
import triton
import triton.language as tl

from tilefit.kernels.core.fingerprint import fingerprint
from tilefit.kernels.core.numerics import cast, widen
from tilefit.kernels.core.tolerance import Close, Codes, exact

pytestmark = pytest.mark.kernel


@triton.jit
def round_trip(x_ptr, narrow_ptr, wide_ptr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    narrow = cast(tl.load(x_ptr + offsets), narrow_ptr.dtype.element_ty)
    tl.store(narrow_ptr + offsets, narrow)
    tl.store(wide_ptr + offsets, widen(narrow))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_casts_round_as_pytorch_does_at_and_beside_every_tie(dtype, device):
    ties = torch.arange(2**17, dtype=torch.int64) << 15
    x = torch.cat([ties - 1, ties, ties + 1]).to(torch.int32).view(torch.float32).nan_to_num(0, 0, 0).to(device)
    limit = torch.finfo(dtype).max if dtype.itemsize == 1 else torch.inf
    narrow, wide = torch.empty_like(x, dtype=dtype), torch.empty_like(x)
    round_trip[(len(x) // 4096,)](x, narrow, wide, 4096)
    want = x.clamp(-limit, limit).to(dtype)
    assert exact(narrow, want) is None
    assert exact(wide, want.float()) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.index_fill(0, torch.tensor([5]), torch.nan), "unwritten"),
        (lambda x: x.nan_to_num(0), "out of place"),
        (lambda x: x.index_fill(0, torch.tensor([5]), 1.1), "1 of 4096 values are off"),
        (lambda x: x.index_fill(0, torch.tensor([5]), torch.inf), "1 of 4096 values are off"),
        (lambda x: x * 1.005, "relative error"),
    ],
)
def test_close_catches_each_kind_of_error(change, message):
    want, close = torch.ones(4096).index_fill(0, torch.tensor([0]), torch.nan), Close(rms=3e-3, worst=1e-2)
    assert close(want * 1.001, want) is None
    assert message in close(change(want), want)


def test_codes_allow_few_single_steps():
    want = torch.tensor([0.0, 1.0, 16.0, -16.0])
    near, far = torch.tensor([-0.0, 1.0, 18.0, -16.0]), torch.tensor([0.0, 1.0, 20.0, -16.0])
    want, near, far = (each.to(torch.float8_e4m3fn) for each in (want, near, far))
    assert [bool(Codes(share)(got, want)) for share, got in ((0.25, near), (0.2, near), (1, far))] == [
        False,
        True,
        True,
    ]


def test_a_fingerprint_follows_helpers_and_constants_but_not_comments(tmp_path):
    def of(source):
        path = tmp_path / f"{abs(hash(source))}.py"
        path.write_text(source)
        namespace = {"triton": triton, "tl": tl, "__name__": "example"}
        exec(compile(source, path, "exec"), namespace)
        return fingerprint([namespace["kernel"]])

    source = "C = tl.constexpr(1)\n@triton.jit\ndef helper(x):\n    return x + C\n"
    source += "@triton.jit\ndef kernel(x):\n    helper(x)\n"
    assert of(source) == of(source.replace("    return", '    """Adds."""\n\n    # A reason.\n    return'))
    assert len({of(source), of(source.replace("x + C", "x - C")), of(source.replace("(1)", "(2)"))}) == 3
