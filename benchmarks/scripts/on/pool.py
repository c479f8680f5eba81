import multiprocessing

_work = None


def _call(item):
    function, shared = _work
    return function(*shared, item)


def each(function, items, shared=(), workers=2):
    global _work
    _work = function, shared  # The children have it from the fork.
    with multiprocessing.get_context("fork").Pool(workers) as pool:
        return pool.map(_call, items)


def backend():
    return "multiprocessing"
