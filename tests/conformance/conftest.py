"""The API's tests. Each runs on every engine, on one node with the resources below."""

import logging
import tempfile

import pytest

import tidegate
from tests.conftest import all_is_given_back
from tests.support import eventually, needs_ray

NODE = {"num_cpus": 2, "num_gpus": 2, "resources": {"widget": 1}}


@pytest.fixture(scope="package", params=["embedded", "ray"])
def engine_name(request):
    """Ray takes seconds to start, so its tests share one, which each joins for itself."""
    if request.param == "embedded":
        yield request.param
        return
    needs_ray()
    import ray

    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as scratch:
        ray.init("local", include_dashboard=False, _temp_dir=scratch, **NODE)
        logging.getLogger("ray").handlers[:] = [logging.lastResort]  # It follows `sys.stderr`.
        try:
            yield request.param
        finally:
            ray.shutdown()


@pytest.fixture(autouse=True)
def engine(request, engine_name, nothing_is_left):
    failed_before = request.session.testsfailed
    tidegate.init(engine=engine_name, **(NODE if engine_name == "embedded" else {}))
    yield engine_name
    if request.session.testsfailed == failed_before:  # A failure's traceback holds its handles.
        eventually(all_is_given_back)
