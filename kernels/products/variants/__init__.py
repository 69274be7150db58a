"""The dense products' variants. Their rules take a `Shape`."""

from .folded import FOLDED
from .hopper import HOPPER
from .portable import PORTABLE
from .rowwise import ROWWISE

__all__ = ["FOLDED", "HOPPER", "PORTABLE", "ROWWISE"]
