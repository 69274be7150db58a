"""What reading any quantization method gives, and the fields that several methods share."""

from tilefit.kernels.formats.fp8 import BLOCK

from ..formats import FP8_BLOCK, Format
from ..section import Section
from .modules import Match, Modules

Rule = tuple[Modules, Format]
EVERY = Modules([""], Match.SUBSTRING, "")
EXPERTS = Modules([".experts"], Match.SUBSTRING, "")


def require_block(section: Section, key: str) -> Format:
    if section.get(key) not in ([BLOCK, BLOCK], f"{BLOCK}x{BLOCK}"):
        raise section.unsupported(key, f"[{BLOCK}, {BLOCK}]")
    return FP8_BLOCK


def group_size(section: Section, key: str = "group_size", default: int | None = None) -> int:
    return max(0, section.size(key, default, least=-1))
