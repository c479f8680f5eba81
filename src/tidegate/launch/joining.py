"""Lets a program that was written to start its own Ray join the job's cluster, unchanged."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import os
import sys
import warnings
from typing import Any

from tidegate.exceptions import TidegateWarning

PATH = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_path")

_OF_A_NODE = (
    *("num_cpus", "num_gpus", "resources", "labels", "object_store_memory", "_memory"),
    *("_system_config", "_enable_object_reconstruction", "_node_name", "_temp_dir"),
)


def load_ray() -> None:
    others = [entry for entry in sys.path if entry != PATH]
    spec = importlib.machinery.PathFinder.find_spec("ray", others)
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError("No module named 'ray'", name="ray")
    ray: Any = importlib.util.module_from_spec(spec)
    sys.modules["ray"] = ray
    spec.loader.exec_module(ray)
    real_init = ray.init

    @functools.wraps(real_init)
    def init(address: str | None = None, **options: Any) -> Any:
        if address in (None, "auto", "local"):
            address = os.environ.get("RAY_ADDRESS")
            if given := [name for name in _OF_A_NODE if options.pop(name, None) is not None]:
                text = f"ray.init() joins the job's hosts, and ignores {', '.join(given)}."
                warnings.warn(text, TidegateWarning, stacklevel=2)
        return real_init(address, **options)

    ray.init = init
