"""A rough model of a product's time, which picks untuned tiles and tells the search which are hopeless.

Its constants are fitted to trials on an H100, whose proportions are close enough to other cards'.
"""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

Choice = TypeVar("Choice")


class Fit(NamedTuple):
    """The constants of one kind of product."""

    launch_us: float
    weight_bytes_per_us: float
    outputs_per_us: float
    """That one SM stores."""
    unhidden: float
    """The share of the shorter of computing and streaming that does not overlap the longer."""

    def us(self, waves: float, loop_us: float, outputs: int, weight_bytes: float, join_us: float) -> float:
        """For `waves` of tiles on each SM, of which each has a main loop of `loop_us` and so many `outputs`."""
        times = waves * (loop_us + outputs / self.outputs_per_us), weight_bytes / self.weight_bytes_per_us
        return self.launch_us + max(times) + self.unhidden * min(times) + join_us


def near_best(estimates: Iterable[tuple[float, Choice]], within: float) -> list[Choice]:
    """The choices whose estimates are within a factor of the best, best first."""
    ranked = sorted(estimates, key=lambda estimate: estimate[0])
    return [choice for us, choice in ranked if us <= within * ranked[0][0]]
