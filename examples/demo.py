"""The whole loop in a scratch database: tune a product, benchmark it, then launch it with the stored winner."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Before anything imports Triton.

HAS_FP8 = not ON_GPU or torch.cuda.get_device_capability() >= (8, 9)
OP, DTYPE = ("fp8_scaled_mm", torch.float8_e4m3fn) if HAS_FP8 else ("int8_scaled_mm", torch.int8)
M, N, K = (16, 7168, 2048) if ON_GPU else (16, 128, 512)
BATCH_SIZES = "1,16,128,1024" if ON_GPU else "1,16"


def tilefit(*arguments: str) -> None:
    print(f"\n$ tilefit {' '.join(arguments)}", flush=True)
    subprocess.run([sys.executable, "-m", "tilefit.cli", *arguments], check=True)


def launch() -> None:
    from tilefit import kernels

    device = "cuda" if ON_GPU else "cpu"
    a, weights = ((20 * torch.randn(rows, K, device=device)).clamp(-127, 127).to(DTYPE) for rows in (M, N))
    scales_a, scales_b = torch.rand(M, 1, device=device), torch.rand(N, 1, device=device)
    print(f"\n>>> tilefit.kernels.{OP}(a, weights.T, scales_a, scales_b, torch.bfloat16)")
    with kernels.record() as recording:
        out = getattr(kernels, OP)(a, weights.T, scales_a, scales_b, torch.bfloat16)
    exact = (a.float() * scales_a) @ (weights.float() * scales_b).T
    error = float((out.float() - exact).norm() / exact.norm())
    (launched,) = recording.problems
    print(f"{launched['count']} launch, {launched['missed']} without a stored winner; relative error {error:.1e}")
    if launched["missed"] or error > 5e-3:
        sys.exit("The launch did not use the winner, or its result is wrong.")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TILEFIT_DB"] = str(Path(folder, "demo.sqlite"))
        tilefit("tune", OP, f"m={BATCH_SIZES}", f"n={N}", f"k={K}", *([] if ON_GPU else ["--trials", "6"]))
        tilefit("bench", OP, f"m={BATCH_SIZES}", f"n={N}", f"k={K}")
        tilefit("explain", OP, f"m={M}", f"n={N}", f"k={K}")
        launch()
    if not ON_GPU:
        print("\nThere is no GPU here. These times are Triton's interpreter's, and say nothing about a GPU's.")


if __name__ == "__main__":
    main()
