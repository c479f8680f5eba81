"""Dask-on-Ray: an array and a bag."""

import dask.array
import dask.bag
import ray
from ray.util.dask import enable_dask_on_ray

ray.init(num_cpus=2)
enable_dask_on_ray()
print("=>", (dask.array.arange(10_000, chunks=1000) ** 2).sum().compute())
print("=>", dask.bag.from_sequence(range(100), npartitions=5).map(str).map(len).sum().compute())
