import pytest

from tilefit.db.settings import switch


@pytest.mark.parametrize("default", [False, True])
def test_a_switch_keeps_its_default_unless_it_is_clearly_set(monkeypatch, default):
    for text, expected in {"1": True, " On ": True, "FALSE": False, "0": False, "": default}.items():
        monkeypatch.setenv("TILEFIT_SWITCH", text)
        assert switch("TILEFIT_SWITCH", default) is expected
    monkeypatch.setenv("TILEFIT_SWITCH", "flase")
    with pytest.warns(UserWarning, match=f"TILEFIT_SWITCH must be 1 or 0, got 'flase'; it counts as {default:d}"):
        assert switch("TILEFIT_SWITCH", default) is default
