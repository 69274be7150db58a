"""Whether a cached file is what was written. One that is cut short would crash the driver or the dynamic loader."""

import hashlib
import json
import struct
from pathlib import Path

# Where the tables of segments and of sections start, then each one's entry size and count.
_ELF_HEADER = struct.Struct("<4s28xQQ6xHHHH")


def checksum_file(path: Path, content: bytes) -> Path:
    """An empty file whose name vouches for this content of `path`.

    Workers may write different builds of one file at once, and whichever comes last has its own checksum.
    """
    return path.with_name(f"{path.name}.{hashlib.sha256(content).hexdigest()[:16]}.sha256")


def is_intact(path: Path) -> bool:
    """Triton's own cache and older warm-ups have no checksums, so only their files' structure is checked."""
    checksums = [each for each in path.parent.glob("*.sha256") if each.name.startswith(f"{path.name}.")]
    try:
        content = path.read_bytes()
        if path.suffix == ".json":
            json.loads(content)
    except (OSError, ValueError):
        return False
    is_whole = path.suffix not in (".cubin", ".so") or is_whole_elf(content)
    return is_whole and (not checksums or checksum_file(path, content) in checksums)


def is_whole_elf(content: bytes) -> bool:
    """Compilers put one of its two tables at the very end, so any cut shows."""
    if len(content) < _ELF_HEADER.size:
        return False
    magic, segments_at, sections_at, segment_size, segments, section_size, sections = _ELF_HEADER.unpack_from(content)
    end = max(segments_at + segment_size * segments, sections_at + section_size * sections)
    return magic == b"\x7fELF" and end <= len(content)
