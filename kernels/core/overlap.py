"""Programmatic dependent launch: a kernel starts while the one ahead of it ends, which hides the gap between them."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

FEW_ROWS = tl.constexpr(256)
"""Up to so many, a kernel that passes once over its rows is bound by latency, and gains by work before its wait."""


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Waits until the kernel ahead has finished and its writes are visible, then lets the kernel behind start."""
    await_kernel_ahead(PDL)
    admit_kernel_behind(PDL)


@triton.jit
def admit_then_await(PDL: tl.constexpr) -> None:
    """For a short kernel: the one behind starts at once, and may so overlap the one ahead too."""
    admit_kernel_behind(PDL)
    await_kernel_ahead(PDL)


@triton.jit
def await_kernel_ahead(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_wait()


@triton.jit
def await_kernel_ahead_with(ready: tl.tensor, PDL: tl.constexpr) -> None:
    """Has `ready`, which is never negative, worked out before the wait. Else ptxas puts its divisions after it."""
    if ready >= 0:
        await_kernel_ahead(PDL)


@triton.jit
def admit_kernel_behind(PDL: tl.constexpr) -> None:
    """A kernel that streams weights calls this after its last load, or the next one's prefetches would delay those."""
    if PDL:
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor, PDL: tl.constexpr) -> None:
    """Asks L2 for the lines at `pointers`. All writes go through L2, so this is safe before `await_inputs`."""
    if PDL:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], tl.int32, is_pure=False, pack=1
        )


@triton.jit
def prefetch_runs(pointers: tl.tensor, size: tl.tensor, PDL: tl.constexpr) -> None:
    """Like `prefetch`, for the `size` bytes from each pointer on. Both are multiples of 16; a size below 1 skips."""
    if PDL:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }",
            "=r,l,r",
            [pointers, size],
            tl.int32,
            is_pure=False,
            pack=1,
        )
