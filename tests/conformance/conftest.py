"""The API's tests. Each runs on every engine, on one node with the resources below."""

import pytest

import tidegate
from tests.conftest import all_is_given_back
from tests.support import eventually

NODE = {"num_cpus": 2, "num_gpus": 2, "resources": {"widget": 1}}


@pytest.fixture(params=["embedded"], autouse=True)
def engine(request, nothing_is_left):
    failed_before = request.session.testsfailed
    tidegate.init(engine=request.param, **NODE)
    yield request.param
    if request.session.testsfailed == failed_before:  # A failure's traceback holds its handles.
        eventually(all_is_given_back)
