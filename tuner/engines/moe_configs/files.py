"""Writing into the user's folder, where nothing is ever lost."""

import itertools
import json
import os
from collections.abc import Mapping
from pathlib import Path

from tilefit.db.files import replacing
from tilefit.kernels.core.spec import Config


def copy_missing(places: Mapping[Path, Path]) -> None:
    for source, target in places.items():
        if not os.path.lexists(target):
            _write(target, source.read_bytes())


def write_table(path: Path, entries: Mapping[int, Config]) -> Path | None:
    """Returns where the file that it replaced is kept, if that one differed."""
    # Between two sizes that are equally near, the engines take the first.
    content = (json.dumps(dict(sorted(entries.items())), indent=4) + "\n").encode()
    backup = None
    if path.exists():
        if (old := path.read_bytes()) == content:
            return None
        names = (path.with_name(f"{path.name}.{number}.bak") for number in itertools.count(1))
        backup = next(name for name in names if not os.path.lexists(name))
        _write(backup, old)
    if path.is_symlink():
        path.unlink()  # It may lead into the engine's own folder.
    _write(path, content)
    return backup


def _write(path: Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)
