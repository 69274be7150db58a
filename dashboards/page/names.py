"""Stored names as their makers spell them."""

import re

from tilefit.db.records import DeviceId

_SPELLINGS = {"geforce": "GeForce", "pcie": "PCIe", "ada": "Ada", "max": "Max"}
_LONGEST_ACRONYM = 3
_MAKERS = {"vLLM": "vLLM's kernel", "sgl-kernel": "SGLang's kernel", "torch": "PyTorch"}


def card_name(device: DeviceId) -> str:
    """`h100-80gb-hbm3` becomes `NVIDIA H100 80GB HBM3`."""

    def spelled(word: str) -> str:
        is_plain_word = word.isalpha() and len(word) > _LONGEST_ACRONYM
        return _SPELLINGS.get(word) or (word.capitalize() if is_plain_word else word.upper())

    return " ".join(["NVIDIA", *map(spelled, device.name.split("-"))]) if device.arch else "Triton's CPU interpreter"


def peer_names(name: str) -> tuple[str, str]:
    """Whose it is, and its title: `vLLM CUTLASS` is `vLLM's kernel` and `vLLM's kernel (CUTLASS)`."""
    for prefix, maker in _MAKERS.items():
        if match := re.fullmatch(rf"{prefix}(?:[-.,\s]+(.*))?", name):
            return maker, f"{maker} ({match[1]})" if match[1] else maker
    return name, name
