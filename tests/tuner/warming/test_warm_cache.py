import os
import struct
from pathlib import Path

import pytest
import triton
from triton.runtime.cache import FileCacheManager, get_cache_manager

from tilefit.kernels.core import warm_cache

KEY, OTHER_KEY = "ab" * 32, "cd" * 32
ELF = struct.pack("<4s28xQQ6xHHHH", b"\x7fELF", 0, 100, 0, 0, 64, 1).ljust(164, b"c")
FILES = {"k.ptx": b"text", "k.cubin": ELF, "k.json": b'{"shared": 1024}'}


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setenv("TILEFIT_CACHE", str(tmp_path / "cache"))
    with triton.knobs.cache.scope():
        yield tmp_path / "cache"


def build():
    """Stores what Triton does for a binary and its launcher."""
    cache = get_cache_manager(KEY)
    cache.put_group("k.json", {name: cache.put(content, name) for name, content in FILES.items()})
    cache.put(ELF, "launcher.so")


@pytest.mark.parametrize("built_before", [False, True])
def test_it_keeps_what_launches_need_and_is_read_without_writing(root, tmp_path, monkeypatch, built_before):
    umask = os.umask(0o077)
    try:
        warm_cache.create(root)
        if built_before:
            build()
        with warm_cache.collecting(root):
            if not (get_cache_manager(KEY).get_group("k.json") and get_cache_manager(KEY).get_file("launcher.so")):
                build()
    finally:
        os.umask(umask)
    kept = sorted(path.name for path in root.glob("*/*") if path.suffix != ".sha256")
    assert kept == ["k.cubin", "k.json", "launcher.so"]
    assert all(path.stat().st_mode & 0o004 for path in [root, *root.rglob("*")])

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "engine"))
    warm_cache.attach()
    cache = get_cache_manager(KEY)
    assert Path(cache.get_group("k.json")["k.cubin"]).read_bytes() == ELF
    assert Path(cache.get_file("launcher.so")).read_bytes() == ELF
    assert not (tmp_path / "engine").exists()


def warm(root, checksums=True):
    """Without checksums, the cache is as the first release wrote it."""
    warm_cache.create(root)
    with warm_cache.collecting(root):
        build()
    for path in () if checksums else list(root.glob("*/*.sha256")):
        path.unlink()


def served_from(root):
    cache = get_cache_manager(KEY)
    paths = {**cache.get_group("k.json"), "launcher.so": cache.get_file("launcher.so")}
    return {name for name, path in paths.items() if Path(path).is_relative_to(root)}


@pytest.mark.filterwarnings("error")
def test_a_cache_without_checksums_is_read(root):
    warm(root, checksums=False)
    warm_cache.attach()
    assert served_from(root) == {"k.cubin", "k.json", "launcher.so"}


DAMAGE = {
    "empty": lambda content: b"",
    "cut": lambda content: content[:-1],
    "zeroed": lambda content: bytes(len(content)),
    "altered": lambda content: content[:-2] + b"5" + content[-1:],
}


@pytest.mark.parametrize("name", ["k.cubin", "k.json", "launcher.so"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_passed_over_until_warm_up_replaces_it(root, name, damage):
    warm(root, checksums=damage == "altered")
    (path,) = root.glob(f"*/{name}")
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    warm_cache.attach()
    with pytest.warns(UserWarning, match=f"{name} is damaged") as warned:
        assert name not in served_from(root) | served_from(root)
    assert len(warned) == 1
    warm(root)
    assert name in served_from(root)


def test_a_miss_goes_to_the_engines_own_manager(root, tmp_path):
    opened = []

    class Engines(FileCacheManager):
        def __init__(self, key, **purpose):
            super().__init__(key, **purpose)
            opened.append(key)

    triton.knobs.cache.manager_class = Engines
    warm_cache.create(root)
    warm_cache.attach()
    cache = get_cache_manager(OTHER_KEY)
    assert cache.get_group("k.json") is None
    assert Path(cache.put("new", "k.json")).is_relative_to(tmp_path / "triton")
    assert len(opened) == 1 and [path.name for path in root.iterdir()] == ["tilefit-cache.json"]


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (None, "ignoring TILEFIT_CACHE.*No such file"),
        ("{", "ignoring TILEFIT_CACHE.*damaged"),
        ('{"format": 2}', "format 1"),
        ('{"format": 1, "triton": ["3.0.0"]}', f"no binaries for Triton {triton.__version__}"),
    ],
)
def test_an_unusable_cache_costs_one_warning(root, manifest, message):
    if manifest:
        root.mkdir()
        (root / "tilefit-cache.json").write_text(manifest)
    with pytest.warns(UserWarning, match=message) as warned:
        warm_cache.attach()
        warm_cache.attach()
    assert len(warned) == 1
    build()
    assert get_cache_manager(KEY).get_group("k.json")


def test_it_grows_a_cache_but_leaves_other_folders_alone(root, tmp_path):
    root.mkdir()
    (root / "tilefit-cache.json").write_text('{"format": 1, "triton": ["3.0.0"]}')
    warm_cache.create(root)
    assert f'["3.0.0", "{triton.__version__}"]' in (root / "tilefit-cache.json").read_text()
    with pytest.raises(ValueError, match="holds other files"):
        warm_cache.create(tmp_path)
    with pytest.raises(NotADirectoryError):
        warm_cache.create(root / "tilefit-cache.json")
