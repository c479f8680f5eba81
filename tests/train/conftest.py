import pytest

import tidegate
from tests.support import needs_namespace


@pytest.fixture(autouse=True)
def offline(nothing_is_left):
    needs_namespace()


@pytest.fixture
def local(offline):
    tidegate.init(num_cpus=2)
