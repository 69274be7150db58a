import sys
from pathlib import Path

import pytest

from tilefit.kernels.core.registry import KERNELS
from tilefit.kernels.custom import load_user_kernels, loading

SOURCE = (Path(__file__).parents[3] / "examples" / "own_kernel.py").read_text()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def test_a_module_in_the_current_folder_loads_once_by_name_or_path(folder):
    (folder / "my_norm.py").write_text(SOURCE)
    load_user_kernels(["my_norm"])
    first = KERNELS["rms_norm"]
    load_user_kernels(["my_norm.py", folder / "my_norm.py"])
    assert KERNELS["rms_norm"] is first


def test_a_file_does_not_replace_a_module_of_its_name(folder):
    (folder / "json.py").write_text(SOURCE)
    load_user_kernels(["json.py"])
    assert "rms_norm" in KERNELS and hasattr(sys.modules["json"], "loads")


def test_two_files_cannot_share_a_kernels_name(folder):
    for name in ("first_norm.py", "second_norm.py"):
        (folder / name).write_text(SOURCE)
    with pytest.raises(ValueError, match=r"second_norm.py: .*'rms_norm' is taken"):
        load_user_kernels(["first_norm.py", "second_norm.py"])


def test_entry_points_load_and_a_broken_one_costs_a_warning(folder, monkeypatch):
    (folder / "installed_norm.py").write_text(SOURCE)
    (folder / "norms-1.dist-info").mkdir()
    (folder / "norms-1.dist-info/METADATA").write_text("Name: norms\nVersion: 1\n")
    (folder / "norms-1.dist-info/entry_points.txt").write_text("[tilefit.kernels]\na = gone\nb = installed_norm\n")
    monkeypatch.syspath_prepend(folder)
    loading._load_entry_points.cache_clear()
    with pytest.warns(UserWarning, match="entry point gone: ModuleNotFoundError"):
        load_user_kernels()
    assert "rms_norm" in KERNELS


@pytest.mark.parametrize(
    ("module", "error", "message"),
    [
        ("absent.py", FileNotFoundError, "absent.py: there is no such file"),
        ("absent", ValueError, "No module named 'absent'"),
        ("faulty.py", ValueError, r"ZeroDivisionError: division by zero \(faulty.py, line 2\)"),
    ],
)
def test_what_cannot_be_imported_is_named(folder, module, error, message):
    (folder / "faulty.py").write_text("\n1 / 0\n")
    with pytest.raises(error, match=message):
        load_user_kernels([module])
