"""30,000 calls of 0.05 ms."""

import time

from on import runtime


def work(number):
    until = time.thread_time() + 0.00005
    while time.thread_time() < until:
        pass
    return number * number


if __name__ == "__main__":
    print(sum(runtime.each(work, range(30_000))))
