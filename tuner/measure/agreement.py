"""The check for a kernel that has no reference: a launch must leave its tensors as another config's launch does."""

import contextlib
import functools
import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from tilefit.kernels.core.fingerprint import helpers_first
from tilefit.kernels.core.tolerance import Close, Codes, bits, exact

Launched = Callable[[], contextlib.AbstractContextManager[None]]
"""Makes a launch, whose outputs are in place for the block."""

# Configs add in different orders, and round to their coarsest type at different points. `dot` rounds fp32 to tf32.
_RELATIVE_ERRORS = {r"bfloat16|float8|dot_scaled": 0.02, r"float16|\bdot\b|_mma\b": 0.004, "": 1e-4}
_WORST_OVER_RMS = 5
_CODES = Codes(0.01)


class View(NamedTuple):
    """A tensor, as a place in one of a call's storages."""

    storage: int
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def of(self, storages: Sequence[torch.Tensor]) -> torch.Tensor:
        home = storages[self.storage]
        return home.new_empty(0, dtype=self.dtype).set_(home.untyped_storage(), self.offset, self.shape, self.strides)


def relative_error(views: Iterable[View], function: Any) -> float:
    """How far right configs may differ, by the coarsest type among a kernel's tensors and in its source."""
    sources = (inspect.getsource(each.fn) for each in helpers_first([function]))
    text = " ".join([*(str(view.dtype) for view in views), *sources])
    return next(error for pattern, error in _RELATIVE_ERRORS.items() if re.search(pattern, text))


class AgreedOutputs:
    """What the `reference` launch makes of `storages`, starting from their `initial` bytes."""

    def __init__(
        self,
        storages: Sequence[torch.Tensor],
        initial: Sequence[torch.Tensor],
        reference: Launched,
        views: Mapping[View, str],
        error: float,
    ) -> None:
        self._storages = storages
        self._initial = initial
        self._reference = reference
        self._views = _widened(views, storages)
        self._close = Close(error, error * _WORST_OVER_RMS)

    def restore(self) -> None:
        for storage, initial in zip(self._storages, self._initial, strict=True):
            storage.copy_(initial)

    def difference(self, launched: Launched) -> str | None:
        wanted = self._wanted
        self.restore()
        with launched():
            for view, name in self._views.items():
                if not torch.equal(self._storages[view.storage], wanted[view.storage]):
                    if fault := self._compare(view.of(self._storages), view.of(wanted), view.of(self._initial)):
                        return f"{name}: {fault}"
        return None

    @functools.cached_property
    def _wanted(self) -> list[torch.Tensor]:
        self.restore()
        with self._reference():
            pairs = zip(self._storages, self._initial, strict=True)
            return [before if torch.equal(after, before) else after.clone() for after, before in pairs]

    def _compare(self, got: torch.Tensor, want: torch.Tensor, before: torch.Tensor) -> str | None:
        if not got.is_floating_point():
            return exact(got, want)
        # What neither wrote may be uninitialized, and its size would hide any error.
        written = (bits(got) != bits(before)) | (bits(want) != bits(before))
        if got.element_size() == 1:
            return _CODES(bits(got)[written], bits(want)[written])
        return self._close(got.where(written, math.nan), want.where(written, math.nan))


class Agreement(NamedTuple):
    """A `Check` that makes a launch of its own, since hooks may undo the outputs of the one that was timed."""

    outputs: AgreedOutputs
    launched: Launched

    def reset(self) -> None:
        self.outputs.restore()

    def fault(self) -> str | None:
        return self.outputs.difference(self.launched)


def _widened(views: Mapping[View, str], storages: Sequence[torch.Tensor]) -> dict[View, str]:
    """A kernel gets only an address, and may write past its view. So a storage of one dtype is compared whole."""
    compared: dict[View, str] = {}
    for view, name in views.items():
        if all(other.dtype == view.dtype for other in views if other.storage == view.storage):
            view = View(view.storage, view.dtype, 0, (len(storages[view.storage]) // view.dtype.itemsize,), (1,))
        compared.setdefault(view, name)
    return compared
