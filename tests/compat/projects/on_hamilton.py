"""Hamilton: each node of a dataflow is a task."""

import ray
from hamilton import ad_hoc_utils, base, driver
from hamilton.plugins.h_ray import RayGraphAdapter


def doubled(start: int) -> int:
    return 2 * start


def total(start: int, doubled: int) -> int:
    return start + doubled


ray.init(num_cpus=2)
nodes = ad_hoc_utils.create_temporary_module(doubled, total)
flow = driver.Driver({}, nodes, adapter=RayGraphAdapter(base.DictResult()))
print("=>", flow.execute(["total"], inputs={"start": 7}))
