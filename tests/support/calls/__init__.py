"""Sample calls of the public operators, one module per family, which the suites that cover every operator run."""

import importlib
import pkgutil
from collections.abc import Callable
from typing import NamedTuple


class Call(NamedTuple):
    op: str
    """A name in `tilefit.kernels`."""
    label: str
    make: Callable
    """`make(draw, rows)` gives keyword arguments for `rows` tokens, 0 included. Another seed gives other values,
    indices, masks and group sizes in the same shapes. Output buffers are filled with a fixed value."""
    writes: tuple[str, ...] = ()
    """The arguments that the call writes."""
    tolerances: tuple = ()
    """One for each returned tensor that is compared, then one for each written argument."""
    layout_fixed: tuple[str, ...] = ()
    """Arguments whose memory layout is part of the contract, so that the suites do not restride them."""


def all_calls():
    modules = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return [call for module in modules for call in module.CALLS]
