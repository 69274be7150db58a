import shlex

import pytest

from tilefit.cli import main


@pytest.fixture
def tilefit(capsys, monkeypatch, tmp_path):
    """Runs a command line in this process, in an empty folder and without shipped rows, and returns what it printed."""
    monkeypatch.setenv("TILEFIT_SHIPPED", "0")
    monkeypatch.chdir(tmp_path)

    def run(line, code=0):
        with pytest.raises(SystemExit) as stopped:
            main(shlex.split(line))
        printed = capsys.readouterr()
        assert stopped.value.code == code, printed.err
        return printed

    return run
