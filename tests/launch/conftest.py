import contextlib
import os
import shutil
from pathlib import Path

import psutil
import pytest

from tests.launch import sites
from tests.support import needs_ray


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and not os.environ.get("TIDEGATE_TEST_LONG"):
        pytest.skip("a long case of several hosts: make test-launch")


@pytest.fixture(scope="module")
def _site():
    needs_ray()
    if reason := sites.why_not():
        pytest.skip(reason)
    site = sites.Site()
    yield site
    site.close()


@pytest.fixture
def site(_site):
    """Three idle nodes and an empty home. The test fails if it leaves anything on any host."""
    _site.await_idle_nodes()
    yield _site
    print(_site.unread_output())
    try:
        _site.await_clean()
    finally:
        _site.run("scancel --me")
        for process in _site.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        for path in _site.leftovers():
            if isinstance(path, Path):
                shutil.rmtree(path, ignore_errors=True)
        shutil.rmtree(_site.home)
        _site.home.mkdir()
