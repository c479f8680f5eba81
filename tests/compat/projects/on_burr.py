"""Burr: parallel work through its `concurrent.futures` executor for Ray."""

import ray
from burr.integrations.ray import RayExecutor

ray.init(num_cpus=2)
with RayExecutor() as executor:
    print("=>", [each.result() for each in [executor.submit(lambda n=n: 2**n) for n in range(6)]])
