"""How a driver comes by a Ray engine: it starts Ray, joins it, or uses the one that it has."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tidegate._names import import_extra
from tidegate._os import affinity
from tidegate.engine.specs import InitSpec, NodeSpec
from tidegate.exceptions import TidegateWarning
from tidegate.on_ray.driver.addresses import reach
from tidegate.on_ray.introspection import WATCHERS_NAMESPACE

if TYPE_CHECKING:
    from tidegate.on_ray.driver.engine import RayEngine

OLDEST, NEWEST = (2, 52), (2, 61)


def connect(spec: InitSpec) -> RayEngine:
    engine = _connect(spec)
    if engine.is_driver:
        from tidegate.on_ray.introspection.endings import ProgramNote

        engine.program = ProgramNote(engine.context().job_id)
    return engine


def _connect(spec: InitSpec) -> RayEngine:
    ray = _import_ray()
    from tidegate.on_ray.driver import usage_stats
    from tidegate.on_ray.driver.engine import RayEngine

    if RayEngine.is_in_a_fork:
        raise RuntimeError(
            "Ray cannot be used in a process that was forked from one that uses it. Start this "
            "process with multiprocessing's 'spawn' method."
        )
    if isinstance(spec.preload, tuple):
        text = "preload= has no effect on Ray, where each worker imports its own libraries."
        warnings.warn(text, TidegateWarning, stacklevel=4)
    if ray.is_initialized():
        _check_adoption(ray.get_runtime_context(), spec)
        return RayEngine(owns_ray=False, base_env=spec.runtime_env)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    options = {
        "namespace": spec.namespace,
        "runtime_env": spec.runtime_env.as_dict() or None,
        "log_to_driver": spec.log_to_driver,
        "logging_level": logging.WARNING,
    }
    if spec.address is None:
        # Workers on this machine can use all of our path, as they do on the embedded engine.
        path = [os.path.abspath(entry) for entry in reversed(sys.path)]  # Ray puts each first.
        job = ray.job_config.JobConfig(_py_driver_sys_path=path)
        options |= _node(spec.node)
        with usage_stats.left_out(), _on_loopback(ray), affinity.unbound():
            ray.init("local", include_dashboard=False, job_config=job, **options)
    else:
        _join(ray, spec.address, options)
    return RayEngine(owns_ray=True, shows_bars=spec.log_to_driver)


@contextlib.contextmanager
def _on_loopback(ray: Any) -> Iterator[None]:
    """Ray takes its outward address in place of 127.0.0.1, unless it is told that it may form no
    cluster. Its processes read that from the environment, and this one has read it already."""
    constants = ray._private.ray_constants
    name = constants.ENABLE_RAY_CLUSTERS_ENV_VAR
    was_enabled, before = constants.ENABLE_RAY_CLUSTER, os.environ.get(name)
    constants.ENABLE_RAY_CLUSTER, os.environ[name] = False, "0"
    try:
        yield
    finally:
        constants.ENABLE_RAY_CLUSTER = was_enabled
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


def watch(address: str) -> RayEngine:
    """Ray has no way in but as a job."""
    is_joined = _import_ray().is_initialized()
    namespace = None if is_joined else WATCHERS_NAMESPACE
    engine = _connect(InitSpec(address, namespace=namespace, log_to_driver=is_joined))
    engine.only_looks = not is_joined
    return engine


def addresses() -> list[str]:
    """A process can be in one Ray cluster at a time, so there is no choice to offer."""
    return []


def _import_ray() -> Any:
    ray = import_extra("ray", "ray")
    if ray.init.__module__.startswith("tidegate."):
        raise RuntimeError(
            "In this process `ray` is answered by tidegate's embedded engine, so the Ray engine "
            "cannot start. Choose it first: `tidegate run --engine ray`, or TIDEGATE_ENGINE=ray."
        )
    version = tuple(int(part) for part in ray.__version__.split(".")[:2])
    span = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
    advice = f"tidegate works with Ray {span}, and this is Ray {ray.__version__}."
    if version < OLDEST:
        raise ImportError(f"{advice} Install a newer Ray, here and on every node.")
    if version > NEWEST:
        warnings.warn(f"{advice} It may not work.", TidegateWarning, stacklevel=5)
    return ray


def _node(node: NodeSpec) -> dict[str, Any]:
    if node.memory_bytes is not None:
        warnings.warn(
            "On the Ray engine, init(memory=) bounds what is scheduled, but is no enforced budget. "
            "Give tasks and actors a max_memory.",
            TidegateWarning,
            stacklevel=5,
        )
    cpus = node.num_cpus
    if cpus is not None and cpus % 1:
        raise ValueError(f"On the Ray engine, num_cpus must be a whole number, not {cpus:g}.")
    return {
        "num_cpus": None if cpus is None else int(cpus),
        "num_gpus": node.num_gpus,
        "resources": node.resources,
        "labels": node.labels,
        "object_store_memory": node.object_store_bytes,
        "object_spilling_directory": node.spill_folder,
        "_memory": node.memory_bytes,
    }


def _join(ray: Any, address: str, options: dict[str, Any]) -> None:
    if "://" in address:
        raise ValueError(
            f"{address!r} is for Ray Client, which the Ray engine does not support. Run the "
            "program on a node, for instance with `ray job submit`, and give address='auto'."
        )
    resolve = ray._private.services.canonicalize_bootstrap_address
    if found := resolve(address) if address == "auto" else address:
        reach(found)
    try:
        ray.init(address, **options)
    except Exception as error:
        ray.shutdown()
        if "Version mismatch" in str(error):
            raise RuntimeError(
                f"{error}Install the cluster's versions of Ray and Python here, or start the "
                "cluster again with these."
            ) from None
        raise


def _check_adoption(context: Any, spec: InitSpec) -> None:
    port = context.gcs_address.rpartition(":")[2]
    conflicts = {
        "resources": spec.node != NodeSpec(),
        "namespace": spec.namespace not in (None, context.namespace),
        "address": (spec.address or "auto").rpartition(":")[2] not in ("auto", port),
        "log_to_driver": not spec.log_to_driver,
    }
    if given := [name for name, conflict in conflicts.items() if conflict]:
        raise ValueError(
            f"This process is connected to the Ray at {context.gcs_address} already, so init() "
            f"cannot set its {' or '.join(given)}. Give that to ray.init(), or leave that call out."
        )
