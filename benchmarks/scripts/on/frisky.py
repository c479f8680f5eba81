import atexit
import functools

import frisky


@functools.cache
def _client(workers):
    cluster = frisky.LocalCluster(workers, 1, True, memory_limit=8 << 30, silence_summary=True)
    atexit.register(cluster.close)
    return cluster.get_client()


def each(function, items, shared=(), workers=2):
    client = _client(workers)
    columns = [client.scatter([value]) * len(items) for value in shared]
    return client.gather(client.map(function, *columns, list(items)))
