"""prefect-ray: a flow that maps a task. Prefect starts servers of its own on loopback."""

from prefect import flow, task
from prefect_ray import RayTaskRunner


@task
def length(word):
    return len(word)


@flow(task_runner=RayTaskRunner(init_kwargs={"num_cpus": 1}))
def lengths(words):
    return length.map(words).result()


print("=>", lengths(["tide", "gate", "ray"]))
