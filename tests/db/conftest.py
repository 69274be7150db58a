import postgres
import pytest


@pytest.fixture(autouse=True)
def without_shipped_rows(monkeypatch):
    monkeypatch.setenv("TILEFIT_SHIPPED", "0")


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.server)])
def where(request, database):
    """An empty database of each kind."""
    return str(database) if request.param == "sqlite" else postgres.server().new_database()
