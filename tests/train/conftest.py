import pytest

import tidegate
from tests.conftest import all_is_given_back, leaving_nothing
from tests.support import eventually, needs_namespace
from tests.train.helpers import make_table, write_files
from tidegate import train


@pytest.fixture(scope="module")
def shared():
    """One cluster for a file's tests, since its workers take seconds to load the libraries."""
    needs_namespace()
    with pytest.MonkeyPatch.context() as patch, leaving_nothing(patch):
        tidegate.init(num_cpus=2)
        yield


@pytest.fixture(autouse=True)
def nothing_is_left(request, monkeypatch):
    needs_namespace()
    if "shared" in request.fixturenames:
        yield
        eventually(all_is_given_back)
    else:
        with leaving_nothing(monkeypatch):
            yield


@pytest.fixture
def data(tmp_path):
    return train.Dataset(write_files(tmp_path / "data", make_table(), 8), "y")
