"""What a problem's cost says about its time."""

from tilefit.db.records import Cost

# An H100's. Only proportions matter where these are used.
_TYPICAL = {"memory": 3e12, "bf16": 8e14, "fp8": 1.5e15, "int8": 1.5e15}
_LAUNCH_US = 2


def rough_us(cost: Cost) -> float:
    """A guess for ordering work and sizing graphs. It is never reported."""
    return _LAUNCH_US + (cost.limit_us(_TYPICAL) or 0)
