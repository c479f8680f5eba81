import atexit
import functools

import distributed


@functools.cache
def _client(workers):
    options = {"threads_per_worker": 1, "dashboard_address": None, "silence_logs": 50}
    client = distributed.Client(n_workers=workers, memory_limit=0, **options)
    atexit.register(client.close)
    return client


def each(function, items, shared=(), workers=2):
    client = _client(workers)
    columns = [client.scatter([value], broadcast=True, hash=False) * len(items) for value in shared]
    return client.gather(client.map(function, *columns, items, pure=False))


def backend():
    _client(2)
    return "dask"
