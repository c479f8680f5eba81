"""Fixtures: the inline engine's, and Ray's. Load them with `pytest -p tidegate.pytest_plugin`.

Each takes arguments for `init`, or for the cluster's nodes, through indirect parametrization.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import pytest

import tidegate
from tidegate.compat._ray import clusters, lifecycle

__all__ = ["ray_start_cluster", "ray_start_regular", "shutdown_only", "tidegate_inline"]


@pytest.fixture
def shutdown_only() -> Iterator[None]:
    """The test calls `init` itself."""
    yield
    tidegate.shutdown()


@pytest.fixture
def tidegate_inline(request: pytest.FixtureRequest, shutdown_only: None) -> None:
    """A session whose tasks, actors and maps run in the test's own process."""
    tidegate.shutdown()  # An earlier test's first use may have started another engine.
    tidegate.init("local", engine="inline", **getattr(request, "param", {}))


@pytest.fixture
def ray_start_regular(request: pytest.FixtureRequest, shutdown_only: None) -> Any:
    """A session with one CPU."""
    defaults: dict[str, Any] = {
        "num_cpus": 1,
        "object_store_memory": 150 << 20,
        "namespace": "default_test_namespace",
    }
    return lifecycle.init("local", **defaults | getattr(request, "param", {}))


@pytest.fixture
def ray_start_cluster(request: pytest.FixtureRequest) -> Iterator[clusters.Cluster]:
    """A cluster with `num_nodes` nodes, by default none. With `do_init`, we are connected to it."""
    node_args = dict(getattr(request, "param", {}))
    count = node_args.pop("num_nodes", 0)
    joins = node_args.pop("do_init", count > 0)
    with clusters.Cluster() as cluster:
        for _ in range(count):
            cluster.add_node(**node_args)
        if joins:
            cluster.connect(namespace="default_test_namespace")
        yield cluster
        tidegate.shutdown()
