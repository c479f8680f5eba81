def each(function, items, shared=(), workers=2):
    return [function(*shared, item) for item in items]


def backend():
    return "sequential"
