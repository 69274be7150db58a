"""Writing a file so that a failure, such as a full disk, leaves the old one whole."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `target` only if the block succeeds. Links and modes are kept."""
    try:
        if target.exists() and not target.is_file():
            yield target  # A pipe or a device has nothing to lose, and must stay what it is.
            return
        real = Path(os.path.realpath(target))
        real.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=real.parent, prefix=".tilefit-") as folder:
            partial = Path(folder, real.name)
            yield partial
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            if real.exists():
                shutil.copymode(real, partial)
            partial.replace(real)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target)) from None
