"""Scales for each row and channel, less what weights with a zero point for each channel added to the sum."""

import torch
import triton
import triton.language as tl

from ..epilogue import Epilogue, by_channel, by_row


@triton.jit
def _apply(total: tl.tensor, rows: tl.tensor, channels: tl.tensor, sums: tl.tensor, zeros: tl.tensor) -> tl.tensor:
    out = total.to(tl.float32) * channels
    # Spelled as an fma so that every config rounds alike.
    return tl.fma(out, tl.broadcast(rows, out)[0], -zeros * sums)


def zero_point(rows: torch.Tensor, channels: torch.Tensor, sums: torch.Tensor, zeros: torch.Tensor) -> Epilogue:
    """`sums` are those of each row's scaled tokens, and `zeros` each channel's scaled zero point."""
    return Epilogue((by_row(rows), by_channel(channels), by_row(sums), by_channel(zeros)), _apply)
