import ray as api


def start(**options):
    api.init(num_cpus=2, include_dashboard=False, ignore_reinit_error=True, **options)


def each(function, items, shared=(), workers=2):
    start()
    task, refs = api.remote(function), [api.put(value) for value in shared]
    return api.get([task.remote(*refs, item) for item in items])


def backend():
    from ray.util.joblib import register_ray

    start()
    register_ray()
    return "ray"
