import os
from pathlib import Path

import pytest
import triton
from triton.runtime.cache import FileCacheManager, get_cache_manager

from tilefit.kernels.core import warm_cache

KEY, OTHER_KEY = "ab" * 32, "cd" * 32


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setenv("TILEFIT_CACHE", str(tmp_path / "cache"))
    with triton.knobs.cache.scope():
        yield tmp_path / "cache"


def build():
    """Stores what Triton does for a binary and its launcher."""
    cache = get_cache_manager(KEY)
    cache.put_group("k.json", {name: cache.put(name, name) for name in ("k.ptx", "k.cubin", "k.json")})
    cache.put(b"code", "launcher.so")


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
    assert sorted(path.name for path in root.glob("*/*")) == ["k.cubin", "k.json", "launcher.so"]
    assert all(path.stat().st_mode & 0o004 for path in [root, *root.rglob("*")])

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "engine"))
    warm_cache.attach()
    cache = get_cache_manager(KEY)
    assert Path(cache.get_group("k.json")["k.cubin"]).read_text() == "k.cubin"
    assert Path(cache.get_file("launcher.so")).read_bytes() == b"code"
    assert not (tmp_path / "engine").exists()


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
