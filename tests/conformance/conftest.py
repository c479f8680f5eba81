"""The API's tests. Each runs on every engine, on one node with the resources below.

Starting a cluster and its workers takes most of a test's time. So all share one Ray, and the tests
of a file that is marked `one_session` share one session of each engine.

The inline engine has no processes, so it gets only the tests that `in_process.txt` lists.
"""

import contextlib

import pytest

import tidegate
from tests.conftest import all_is_given_back, leaving_nothing
from tests.on_ray.local import use_ray
from tests.support import eventually

NODE = {"num_cpus": 2, "num_gpus": 2, "resources": {"widget": 1}}


def has_one_session(request):
    return request.node.get_closest_marker("one_session") is not None


@pytest.fixture(scope="module", params=["embedded", "inline", "ray"])
def engine_name(request):
    if request.param == "ray":
        use_ray(request, **NODE)
    with contextlib.ExitStack() as stack:
        if has_one_session(request):
            stack.enter_context(leaving_nothing(stack.enter_context(pytest.MonkeyPatch.context())))
        yield request.param


@pytest.fixture(autouse=True)
def nothing_is_left(request, engine_name, monkeypatch):
    with contextlib.nullcontext() if has_one_session(request) else leaving_nothing(monkeypatch):
        yield


@pytest.fixture(autouse=True)
def engine(request, engine_name, nothing_is_left):
    failed_before = request.session.testsfailed
    if not tidegate.is_initialized():
        tidegate.init(engine=engine_name, **({} if engine_name == "ray" else NODE))
    yield engine_name
    if request.session.testsfailed > failed_before:  # A failure's traceback holds its handles.
        tidegate.shutdown()
    elif tidegate.is_initialized():
        eventually(all_is_given_back)
