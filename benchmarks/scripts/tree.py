"""A tree of 1,023 nested tasks, or a flat map of its 512 leaves, each of 3.5 ms."""

import time

from on import runtime


def leaf(number):
    until = time.thread_time() + 0.0035
    while time.thread_time() < until:
        pass
    return number


if __name__ == "__main__" and hasattr(runtime, "api"):
    api = runtime.api
    runtime.start()

    @api.remote
    def total(start, stop):
        if stop - start == 1:
            return leaf(start)
        middle = (start + stop) // 2
        return sum(api.get([total.remote(start, middle), total.remote(middle, stop)]))

    print(api.get(total.remote(0, 512)))
elif __name__ == "__main__":
    print(sum(runtime.each(leaf, range(512))))
