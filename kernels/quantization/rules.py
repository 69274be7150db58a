"""Argument rules that several quantization operators share."""

import torch

from ..core import checks


def count_groups(name: str, width: int, group_size: int) -> int:
    """The groups in a row of the tensor `name`."""
    checks.integer("group_size", group_size)
    if group_size < 1 or width % group_size:
        raise ValueError(f"group_size must be a positive divisor of {name}'s H = {width}, got {group_size}")
    return width // group_size


def count_words(name: str, width: int, group_size: int) -> int:
    """The words of packed scales for a row of the tensor `name`, which must all be full."""
    groups = count_groups(name, width, group_size)
    if groups % 4:
        raise ValueError(
            f"{name} must have a multiple of 4 groups in a row, got {groups} (H = {width}, group_size = {group_size})"
        )
    return groups // 4


def likely_rows(expected_rows: int | None, capacity: int) -> int:
    """The batch size under which a call whose live rows only the device knows looks its config up."""
    if expected_rows is None:
        return capacity
    checks.integer("expected_rows", expected_rows)
    if expected_rows < 0:
        raise ValueError(f"expected_rows must be at least 0, got {expected_rows}")
    return torch.sym_min(expected_rows, capacity)
