import joblib


def each(function, items, shared=(), workers=2):
    return joblib.Parallel(workers)(joblib.delayed(function)(*shared, item) for item in items)


def backend():
    return "loky"
