"""Calls of 0.1 ms: `python short_calls.py WAY:COUNT`."""

import sys
import time


def work(number):
    until = time.thread_time() + 0.0001
    while time.thread_time() < until:
        pass
    return number * number


if __name__ == "__main__":
    way, count = sys.argv[1].split(":")
    numbers = range(int(count))
    if way == "tidegate":
        import tidegate

        tidegate.init(num_cpus=2)
        print(sum(tidegate.imap(work, numbers)))
    else:
        import multiprocessing

        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(sum(getattr(pool, way)(work, numbers)))
