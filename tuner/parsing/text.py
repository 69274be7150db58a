"""Reads the text of a user's file."""

import json
from pathlib import Path

MIB = 1 << 20


def read_text(path: Path, limit: int) -> str:
    with open(path, "rb") as file:
        data = file.read(limit + 1)
    require_small(len(data), limit)
    # Only titles and notes go beyond ASCII, so a legacy code page costs nothing that is read. Libraries that guess
    # the code page take some short tables for UTF-16 or Big5, which swallows their delimiters.
    return data.decode(json.detect_encoding(data), errors="replace")


def require_small(size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"it is larger than the limit of {limit // MIB} MiB")
