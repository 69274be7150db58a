import shlex

import postgres
import pytest
from results import H100, RUN, TRIALS, filled, race, with_trials

from tilefit.cli import main
from tilefit.db.errors import SetupError
from tilefit.db.fallback import FallbackStore
from tilefit.db.store import Store


@pytest.fixture(autouse=True)
def data_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    return tmp_path / "data/tilefit"


def test_the_advice_is_a_command_that_works(database):
    database.write_text("no database" * 100)
    won, store = race(), FallbackStore(database)
    assert store.catalog().devices() == []
    store.add([RUN])
    assert store.advice is None
    store.add(with_trials(won))
    assert "not a database" in store.advice

    database.unlink()
    with pytest.raises(SystemExit, match="0"):
        main(shlex.split(store.advice.splitlines()[-1])[1:])
    assert Store(database).races() == [won]
    assert Store(database).searches()[0].trials == TRIALS


def test_a_folder_is_refused_before_any_tuning(tmp_path):
    with pytest.raises(SetupError, match="it is a folder"):
        FallbackStore(tmp_path)


@pytest.mark.server
def test_results_wait_out_an_outage(data_folder):
    server, races = postgres.server(), [race(1), race(2, day=1)]
    store = FallbackStore(filled(server.new_database()).location)
    store.add([RUN, races[0]])
    with server.stopped():
        store.add(with_trials(races[1]))
    assert str(data_folder) in store.advice and postgres.PASSWORD not in store.advice

    assert store.catch_up().races() == races
    assert store.catalog().devices() == [H100]
    assert store.advice is None and list(data_folder.iterdir()) == []
