"""Uses one package in a driver, and checks the same call in workers.

Usage: program.py WHEN IMPORTS EXPRESSION
WHEN says if the driver makes the call "before" or "after" `init`.
"""

import os
import sys
import tempfile
from concurrent import futures

import numpy as np

import tidegate

when, imports, expression = sys.argv[1:]


def use(call=True):
    rng = np.random.default_rng(0)
    x, image = rng.normal(size=(200, 4)), rng.integers(0, 256, (300, 300), "u1")
    names = {"np": np, "futures": futures, "x": x, "y": (x[:, 0] > 0.3) * 1, "image": image}
    names["new"] = lambda name: os.path.join(tempfile.mkdtemp(dir="."), name)
    exec(f"import {imports}", names)
    return eval(expression, names) if call else None


def in_new_workers(count, **options):
    """The first worker imports what it lacks, and the next is born with that."""
    tidegate.init(num_cpus=2, **options)
    task = tidegate.remote(max_calls=1, max_retries=0, num_cpus=2)(use)
    found = [tidegate.get(task.remote(), timeout=150) for _ in range(count)]
    print(tidegate.explain("workers"))
    tidegate.shutdown()
    return found


if when == "before":
    expected = use()
    found = in_new_workers(2)
else:
    use(call=False)
    found = in_new_workers(1)
    found += in_new_workers(1, preload=[each.split()[0] for each in imports.split(",")])
    found += in_new_workers(1, preload=False)
    expected = use()
for each in found:
    if np.asarray(expected).dtype.kind == "f":
        np.testing.assert_allclose(each, expected, rtol=1e-4)
    else:
        np.testing.assert_equal(each, expected)
