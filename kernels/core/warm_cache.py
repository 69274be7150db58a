"""The folder of binaries that `warmup --out` writes, and that TILEFIT_CACHE names when serving.

Triton's own cache cannot be shipped: it records absolute paths, writes even on a hit, and lies wherever an engine
points TRITON_CACHE_DIR. This one has a folder for each of Triton's keys, holds no paths, and is only read.
"""

import contextlib
import functools
import json
import os
import uuid
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import triton
from triton.backends.nvidia.compiler import get_ptxas_version
from triton.runtime.cache import CacheManager, FileCacheManager

from tilefit.db.forking import fork_safe_lock

from .integrity import checksum_file, is_intact

VARIABLE = "TILEFIT_CACHE"

_MANIFEST = "tilefit-cache.json"
_FORMAT = 1
_attaching = fork_safe_lock()
_damaged: set[Path] = set()
_PTXAS = "TRITON_PTXAS_PATH"
_DIRECTORY_AT_IMPORT, _PTXAS_AT_IMPORT = triton.knobs.cache.dir, os.environ.get(_PTXAS)


def attach() -> None:
    """Makes Triton look in the folder that TILEFIT_CACHE names, if any, before its own cache."""
    if folder := os.environ.get(VARIABLE):
        with _attaching:
            _attach(folder)


@contextlib.contextmanager
def as_when_warmed() -> Iterator[None]:
    """Within the block, Triton finds what warm-up compiled, with or without `--out`.

    Once they compile a model, vLLM and Inductor point Triton at a cache folder of their own, and Inductor at PyTorch's
    ptxas, whose version is part of every key. The tuner saw neither.
    """
    attach()
    if os.environ.get(_PTXAS) == _PTXAS_AT_IMPORT and triton.knobs.cache.dir == _DIRECTORY_AT_IMPORT:
        yield
        return
    with _attaching, triton.knobs.cache.scope(), triton.knobs.nvidia.scope():
        triton.knobs.cache.manager_class = _over_current(_Reading, Path(_DIRECTORY_AT_IMPORT))
        triton.knobs.nvidia.ptxas = _PTXAS_AT_IMPORT
        get_ptxas_version.cache_clear()
        try:
            yield
        finally:
            get_ptxas_version.cache_clear()


@functools.cache
def _attach(folder: str) -> None:
    root = Path(folder).expanduser().absolute()
    try:
        releases = _releases(root)
    except (OSError, ValueError) as error:
        warnings.warn(f"tilefit: ignoring {VARIABLE}: {error}", stacklevel=2)
        return
    if triton.__version__ not in releases:
        warnings.warn(
            f"tilefit: {root} has no binaries for Triton {triton.__version__}; run `tilefit warmup` again", stacklevel=2
        )
    triton.knobs.cache.manager_class = _over_current(_Reading, root)


def create(root: Path) -> None:
    """Starts a cache in a new or empty folder, or readies an existing one for more binaries."""
    if root.exists() and not root.is_dir():
        raise NotADirectoryError(f"{root} is a file, but the cache is a folder")
    exists = (root / _MANIFEST).exists()
    if not exists and root.exists() and any(root.iterdir()):
        raise ValueError(f"{root} holds other files; give a new or empty folder, or one that `tilefit warmup` wrote")
    releases = sorted({*(_releases(root) if exists else ()), triton.__version__})
    _publish(root / _MANIFEST, json.dumps({"format": _FORMAT, "triton": releases}).encode() + b"\n")


@contextlib.contextmanager
def collecting(root: Path) -> Iterator[None]:
    """Within the block, whatever Triton builds, or finds already built, is copied into a created cache."""
    with triton.knobs.cache.scope():
        triton.knobs.cache.manager_class = _over_current(_Collecting, root)
        yield


def _releases(root: Path) -> list[str]:
    with contextlib.suppress(ValueError):
        match json.loads((root / _MANIFEST).read_bytes()):
            case {"format": int(version), "triton": list(releases)} if version == _FORMAT:
                return releases
    raise ValueError(f"{root / _MANIFEST} is damaged, or not of format {_FORMAT}, which this release of tilefit reads")


def _over_current(layer: type["_Layer"], root: Path) -> Any:
    """A manager class that adds `layer` to the one in use, which an engine may have chosen."""
    below = triton.knobs.cache.manager_class or FileCacheManager
    return type(layer.__name__, (layer,), {"root": root, "open_below": staticmethod(below)})


class _Layer(CacheManager):
    root: Path
    open_below: Callable[..., Any]

    def __init__(self, key: str, **purpose: bool) -> None:
        self.folder = self.root / key
        self._key = key
        self._purpose = purpose

    @functools.cached_property
    def below(self) -> Any:
        """Opened only on a miss, because opening it makes a folder."""
        return self.open_below(self._key, **self._purpose)

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        return self.below.put(data, filename, binary)

    def put_group(self, filename: str, group: dict[str, str]) -> Any:
        return self.below.put_group(filename, group)


class _Reading(_Layer):
    def get_file(self, filename: str) -> str | None:
        return str(self.folder / filename) if self._has(filename) else self.below.get_file(filename)

    def get_group(self, filename: str) -> dict[str, str] | None:
        paths = {name: str(self.folder / name) for name in _needed(filename)}
        return paths if all(map(self._has, paths)) else self.below.get_group(filename)

    def _has(self, filename: str) -> bool:
        path = self.folder / filename
        if not os.access(path, os.R_OK):
            return False
        intact = is_intact(path)
        if not intact and self.root not in _damaged:
            _damaged.add(self.root)
            warnings.warn(f"tilefit: {path} is damaged, so it is built anew; run `tilefit warmup` again", stacklevel=2)
        return intact


class _Collecting(_Layer):
    def get_file(self, filename: str) -> str | None:
        return self._keep_library(self.below.get_file(filename))

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        return self._keep_library(super().put(data, filename, binary))

    def get_group(self, filename: str) -> dict[str, str] | None:
        group = self.below.get_group(filename) or {}
        if not all(name in group for name in _needed(filename)):
            return None
        self._keep_group(filename, group)
        return group

    def put_group(self, filename: str, group: dict[str, str]) -> Any:
        self._keep_group(filename, group)
        return super().put_group(filename, group)

    def _keep_group(self, filename: str, group: dict[str, str]) -> None:
        for name in _needed(filename):
            self._keep(group[name], name)

    def _keep_library(self, path: Any) -> Any:
        """Keeps the launchers and driver utilities that Triton builds with a C compiler."""
        if path is not None and path.endswith(".so"):
            self._keep(path, Path(path).name)
        return path

    def _keep(self, path: str, name: str) -> None:
        content = Path(path).read_bytes()
        _publish(checksum_file(self.folder / name, content), b"")
        _publish(self.folder / name, content)


def _needed(metadata: str) -> tuple[str, str]:
    """The files that a launch needs. The rest of a group are intermediate code, many times their size."""
    return metadata.removesuffix(".json") + ".cubin", metadata


def _publish(path: Path, content: bytes) -> None:
    """Writes a file that appears whole, readable by whichever user will serve."""
    with contextlib.suppress(FileExistsError):
        path.parent.mkdir(parents=True)
        path.parent.chmod(0o755)
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(content)
        draft.chmod(0o644)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
