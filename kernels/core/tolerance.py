"""How close an output must come to its reference. Each tolerance returns what is wrong, or None."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

Tolerance = Callable[[torch.Tensor, torch.Tensor], str | None]

_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, which every PyTorch operation accepts."""
    return tensor.view(_SAME_WIDTH[tensor.element_size()])


def exact(got: torch.Tensor, want: torch.Tensor) -> str | None:
    wrong = int((bits(got) != bits(want)).sum())
    return f"{wrong} of {want.numel()} values differ" if wrong else None


@dataclass(frozen=True)
class Close:
    """Bounds the error as a whole and in each element. NaN, which marks untouched memory, must match."""

    rms: float
    """The most that `‖got − want‖ / ‖want‖` may be."""
    worst: float
    """An element may be off by `worst` times the sum of its own magnitude and the output's RMS."""

    def __call__(self, got: torch.Tensor, want: torch.Tensor) -> str | None:
        if want.numel() == 0:
            return None
        got, want = got.float(), want.float()
        untouched = want.isnan()
        error = torch.where((got == want) | untouched, 0.0, got - want).abs_()
        size = want.nan_to_num(0.0, 0.0, 0.0).abs_()
        norm = torch.linalg.vector_norm(size, dtype=torch.float64)
        scale = norm / (~untouched).sum().clamp(min=1).sqrt()
        counts = (got.isnan() != untouched).sum(), (error > (size + scale.float()) * self.worst).sum()
        error_norm = torch.linalg.vector_norm(error, dtype=torch.float64)
        misplaced, outliers, distance, length = torch.stack([*counts, error_norm, norm]).tolist()
        if misplaced:
            return f"{misplaced:.0f} of {want.numel()} values are NaN, unwritten or written out of place"
        if outliers:
            return f"{outliers:.0f} of {want.numel()} values are off by more than {self.worst:g} of their scale"
        if distance > self.rms * length:
            return f"the relative error is {distance / length:.2g}, above {self.rms:g}"
        return None


@dataclass(frozen=True)
class Codes:
    """For 8-bit codes: none is more than a step off, and few are off at all."""

    share: float

    def __call__(self, got: torch.Tensor, want: torch.Tensor) -> str | None:
        if want.numel() == 0:
            return None
        gap = (_steps(got) - _steps(want)).abs_()
        widest, differing = torch.stack([gap.max(), gap.count_nonzero()]).tolist()
        if widest > 1 or differing > self.share * want.numel():
            return f"{differing} of {want.numel()} codes differ, by up to {widest} steps"
        return None


def _steps(codes: torch.Tensor) -> torch.Tensor:
    if codes.dtype == torch.int8:
        return codes.short()
    byte = bits(codes).short()
    return torch.where(byte < 128, byte, 128 - byte)
