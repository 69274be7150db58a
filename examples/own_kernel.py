"""A Triton kernel of your own under tilefit's tuner, database and launch path.

tilefit tune rms_norm m=1,64 k=4096 --import examples/own_kernel.py
python examples/own_kernel.py
"""

import torch
import triton
import triton.language as tl

from tilefit.kernels import register
from tilefit.tuner import tune


@triton.jit
def rms_norm_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    stride_xm: tl.tensor,
    stride_xk: tl.tensor,
    stride_weight: tl.tensor,
    k: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * stride_xm
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, k, BLOCK):
        offs = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + offs * stride_xk, mask=offs < k, other=0).to(tl.float32)
        squares += x * x
    scale = tl.rsqrt(tl.sum(squares) / k + eps)
    for start in range(0, k, BLOCK):
        offs = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + offs * stride_xk, mask=offs < k).to(tl.float32)
        weight = tl.load(weight_ptr + offs * stride_weight, mask=offs < k)
        tl.store(out_ptr + row * k + offs, x * scale * weight, mask=offs < k)


def make_inputs(m: int, k: int, dtype: torch.dtype = torch.float16, *, device: torch.device) -> tuple:
    return torch.randn(m, k, dtype=dtype, device=device), torch.randn(k, dtype=dtype, device=device)


@register(
    rms_norm_kernel,
    knobs={"BLOCK": [256, 512, 1024, 2048, 4096], "num_warps": [2, 4, 8]},
    inputs=make_inputs,
    problem=lambda x, weight, eps: {"m": x.shape[0], "k": x.shape[1], "dtype": x.dtype},
    reference=lambda x, weight, eps: torch.nn.functional.rms_norm(x, weight.shape, weight, eps),
)
def rms_norm(kernel: triton.JITFunction, x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    """Divides each row by its root mean square, and multiplies it by a weight."""
    m, k = x.shape
    out = torch.empty(m, k, dtype=x.dtype, device=x.device)
    kernel[(m,)](x, weight, out, *x.stride(), *weight.stride(), k, eps)
    return out


if __name__ == "__main__":
    (tuned,) = tune(rms_norm, m=4, k=1024, trials=8, force=True)
    print(f"winner: {tuned.config}, {tuned.us:.1f} µs against {tuned.heuristic_us:.1f} µs untuned")

    x, weight = make_inputs(4, 1024, device=torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    torch.testing.assert_close(rms_norm(x, weight), torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6))
    print("rms_norm matches PyTorch")
