import pytest


@pytest.fixture(autouse=True)
def private_data(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEFIT_SHIPPED", "0")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
