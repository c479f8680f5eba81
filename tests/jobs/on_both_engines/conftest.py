"""A file's tests share one session of each engine, as starting its workers takes most of a test."""

import pytest

import tidegate
from tests.conformance.conftest import NODE
from tests.conftest import all_is_given_back, leaving_nothing
from tests.on_ray.local import use_ray
from tests.support import eventually


@pytest.fixture(scope="module", params=["embedded", "ray"])
def engine_name(request):
    if request.param == "ray":
        use_ray(request, **NODE)
    with pytest.MonkeyPatch.context() as monkeypatch, leaving_nothing(monkeypatch):
        yield request.param


@pytest.fixture(autouse=True)
def nothing_is_left(engine_name):
    """That is checked when the session ends."""


@pytest.fixture(autouse=True)
def engine(request, engine_name):
    failed_before = request.session.testsfailed
    if not tidegate.is_initialized():
        tidegate.init(engine=engine_name, **(NODE if engine_name == "embedded" else {}))
    yield engine_name
    if request.session.testsfailed > failed_before:  # A failure's traceback holds its handles.
        tidegate.shutdown()
    elif tidegate.is_initialized():
        eventually(all_is_given_back)
