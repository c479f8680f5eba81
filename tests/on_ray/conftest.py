import pytest

import tidegate
from tests.on_ray.local import use_ray


@pytest.fixture(scope="module")
def shared_ray(request):
    """One CPU, so that a task finds the worker of the last."""
    return use_ray(request, num_cpus=1, **getattr(request.module, "RAY_OPTIONS", {}))


@pytest.fixture
def ray(shared_ray, nothing_is_left):
    tidegate.init(engine="ray")
    return shared_ray
