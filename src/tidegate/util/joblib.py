"""A back end for joblib, and so for scikit-learn."""

from __future__ import annotations

from typing import Any

from joblib import register_parallel_backend
from joblib._parallel_backends import MultiprocessingBackend

from tidegate.api.context import cluster_resources
from tidegate.util.multiprocessing import Pool

__all__ = ["register_ray"]


class _Backend(MultiprocessingBackend):  # type: ignore[misc]
    def __init__(self, ray_remote_args: dict[str, Any] | None = None, **joblibs: Any) -> None:
        super().__init__(**joblibs)
        self._options = ray_remote_args

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs=0 has no meaning. Give -1 for all of the cluster's CPUs.")
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        return max(1, int(cluster_resources().get("CPU", 1)) + 1 + (n_jobs or -1))

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **for_processes: Any) -> int:
        count = self.effective_n_jobs(n_jobs)
        self.parallel, self._pool = parallel, Pool(count, ray_remote_args=self._options)
        return count


def register_ray() -> None:
    """Make `joblib.parallel_config("ray")` run on tidegate. "tidegate" names the same back end."""
    for name in ("ray", "tidegate"):
        register_parallel_backend(name, _Backend)
