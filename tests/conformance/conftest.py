"""The API's tests. Each runs on every engine, on one node with the resources below."""

import pytest

import tidegate
from tests.conftest import all_is_given_back
from tests.on_ray.local import use_ray
from tests.support import eventually

NODE = {"num_cpus": 2, "num_gpus": 2, "resources": {"widget": 1}}


@pytest.fixture(scope="module", params=["embedded", "ray"])
def engine_name(request):
    if request.param == "ray":
        use_ray(request, **NODE)
    return request.param


@pytest.fixture(autouse=True)
def engine(request, engine_name, nothing_is_left):
    failed_before = request.session.testsfailed
    tidegate.init(engine=engine_name, **(NODE if engine_name == "embedded" else {}))
    yield engine_name
    if request.session.testsfailed == failed_before:  # A failure's traceback holds its handles.
        eventually(all_is_given_back)
