import pytest
import reported


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    return reported.fill(tmp_path_factory.mktemp("sample") / "sample.sqlite")
