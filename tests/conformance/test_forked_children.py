import multiprocessing
import os

import numpy as np
import pytest

import tidegate as tg

pytestmark = [
    pytest.mark.one_session,
    pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning"),
]


def test_child_keeps_the_array_that_it_inherited(engine, flag):
    step, reused = tg.remote(lambda n: np.full(1_000_000, n)), flag()

    def check(array, n):
        if n % 2:
            os.closerange(3, 4096)  # As a daemon does.
        reused.wait()
        os._exit(int((array != n).any()))

    children = []
    for n in range(1, 5):
        arguments = tg.get(step.remote(n)), n
        children.append(multiprocessing.get_context("fork").Process(target=check, args=arguments))
        del arguments
        children[-1].start()
    for _ in range(12):
        tg.get(step.remote(0))
    reused.set()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * 4
