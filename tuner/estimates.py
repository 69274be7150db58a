"""What a problem's cost says about its time."""

from collections.abc import Mapping

from tilefit.db.records import Cost

# An H100's. Only proportions matter where these are used.
_TYPICAL = {"memory": 3e12, "bf16": 8e14, "fp8": 1.5e15, "int8": 1.5e15}
_LAUNCH_US = 2


def limit_us(cost: Cost, ceilings: Mapping[str, float]) -> float | None:
    """The time that memory or arithmetic allows, whichever is longer. None if nothing was measured."""
    if "memory" not in ceilings:
        return None
    return 1e6 * max(cost.bytes / ceilings["memory"], cost.flops / ceilings.get(cost.unit, float("inf")))


def rough_us(cost: Cost) -> float:
    """A guess for ordering work and sizing graphs. It is never reported."""
    return _LAUNCH_US + (limit_us(cost, _TYPICAL) or 0)
