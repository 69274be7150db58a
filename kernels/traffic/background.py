"""Starts the reporter and the refresher, if the environment asks for them."""

import os
import warnings

from tilefit.db.settings import BOOLEANS, seconds, switch

from ..core.operator import observers
from .refresher import Refresher
from .reporter import Reporter


def start_if_asked() -> None:
    """Reads `TILEFIT_REPORT` and `TILEFIT_REFRESH`. Threads start at the first launch, so a fork may come first."""
    if switch("TILEFIT_REPORT"):
        observers.append(Reporter())
    if interval := _refresh_interval():
        observers.append(Refresher(interval))


def _refresh_interval() -> float | None:
    text = os.environ.get("TILEFIT_REFRESH", "").strip().lower()
    if not text or BOOLEANS.get(text) is False:
        return None
    try:
        return seconds("TILEFIT_REFRESH", text)
    except ValueError as error:
        warnings.warn(f"tilefit: {error}; nothing is refreshed", stacklevel=1)
        return None
