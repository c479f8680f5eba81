"""Xoscar's processes import an actor's class by name, so it has a module of its own."""

import xoscar

from benchmarks.others import Counter


class XoscarCounter(Counter, xoscar.Actor):
    pass
