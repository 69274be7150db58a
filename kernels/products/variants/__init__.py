"""The dense products' variants. Their rules take a `Shape`."""

from ..rowwise import ROWWISE
from .folded import FOLDED
from .hopper import HOPPER
from .portable import PORTABLE

__all__ = ["FOLDED", "HOPPER", "PORTABLE", "ROWWISE"]
