"""Hamilton: each node of a dataflow is a task."""

import sys

import ray
from hamilton import base, driver
from hamilton.plugins.h_ray import RayGraphAdapter


def doubled(start: int) -> int:
    return 2 * start


def total(start: int, doubled: int) -> int:
    return start + doubled


ray.init(num_cpus=2)
flow = driver.Driver({}, sys.modules[__name__], adapter=RayGraphAdapter(base.DictResult()))
print("=>", flow.execute(["total"], inputs={"start": 7}))
