"""prefect-ray: a flow that maps a task. Prefect starts servers of its own on loopback."""

import os
import tempfile

home = tempfile.TemporaryDirectory()  # Or only the first run would pay for making its database.
os.environ["PREFECT_HOME"] = home.name

from prefect import flow, task  # noqa: E402
from prefect_ray import RayTaskRunner  # noqa: E402


@task
def length(word):
    return len(word)


@flow(task_runner=RayTaskRunner(init_kwargs={"num_cpus": 1}))
def lengths(words):
    return length.map(words).result()


print("=>", lengths(["tide", "gate", "ray"]))
