"""Switches and durations as people type them. They are here because every other package may import this one."""

import math
import os
import re
import warnings

BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}

LOCK_WAIT_S = 20
"""How long a transaction waits for another's lock."""

_DURATION = re.compile(r"(\d+\.?\d*|\.\d+)\s*(seconds?|secs?|s|minutes?|mins?|m|hours?|hrs?|h|$)\s*")
_UNIT_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}


def switch(variable: str, default: bool = False) -> bool:
    """An environment variable that is on or off. A mistyped one must not stop a serving process, so it only warns."""
    text = os.environ.get(variable, "").strip().lower()
    if text and text not in BOOLEANS:
        warnings.warn(f"tilefit: {variable} must be 1 or 0, got {text!r}; it counts as {default:d}", stacklevel=1)
    return BOOLEANS.get(text, default)


def seconds(name: str, duration: str | float | None) -> float | None:
    """Reads `90`, `90s`, `5m` or `1h30m`."""
    if duration is None:
        return None
    text = str(duration).strip().lower()
    total = sum(float(number) * _UNIT_SECONDS[unit[:1]] for number, unit in _DURATION.findall(text))
    if _DURATION.sub("", text) or not 0 < total < math.inf:
        raise ValueError(f"{name} must be a positive time such as 90s, 5m or 1h30m, got {duration!r}")
    return total
