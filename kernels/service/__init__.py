"""What a serving process may opt into: reporting its misses, and picking up new winners at an interval."""

import os
import re
import warnings

from tilefit.kernels.core.operator import observers
from tilefit.kernels.service.refresher import Refresher
from tilefit.kernels.service.reporter import Reporter

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}
_OFF = ("", "0", "false", "no", "off")


def start_if_asked() -> None:
    """Reads `TILEFIT_REPORT` and `TILEFIT_REFRESH`. Threads start at the first launch, so a fork may come first."""
    report, refresh = (os.environ.get(name, "").strip().lower() for name in ("TILEFIT_REPORT", "TILEFIT_REFRESH"))
    if report in ("1", "true", "yes", "on"):
        observers.append(Reporter())
    elif report not in _OFF:
        warnings.warn(f"tilefit: TILEFIT_REPORT must be 1 or 0, got {report!r}; nothing is reported", stacklevel=2)
    if interval := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) *([smh]?)", refresh):
        if seconds := float(interval[1]) * _SECONDS[interval[2]]:
            observers.append(Refresher(seconds))
    elif refresh not in _OFF:
        message = f"TILEFIT_REFRESH must be an interval such as 30s or 5m, got {refresh!r}; nothing is refreshed"
        warnings.warn(f"tilefit: {message}", stacklevel=2)
