"""Release 0.3.0 ran this on Python 3.11, and wrote `cache-0.3.0`. Each call that runs says so."""

import dataclasses
import math
import os
import pathlib
import random

import tidegate

RATE = {"per item": 3}


@dataclasses.dataclass
class Price:
    cents: int

    def doubled(self):
        return Price(2 * self.cents)


def price(count, offset=0):
    print("ran price")
    return Price(math.floor(count * RATE["per item"]) + offset).doubled()


def worth(given):
    print("ran worth")
    return given.cents


def length(name):
    print("ran length")
    return len(pathlib.Path(name).read_text())


def scaled(number):
    print("ran scaled")
    return number * int(os.environ["SCALE"])


def draw(_):
    print("ran draw")
    return random.random()


task = tidegate.remote(cache="cache")(price)
found = [*tidegate.imap(price, [1, 2], cache="cache"), tidegate.get(task.remote(5, offset=0))]
found += tidegate.imap(worth, [Price(7)], cache="cache")
found += tidegate.imap(length, ["notes.txt"], cache="cache")
found += tidegate.imap(scaled, [2], cache="cache")
found.append(len(set(tidegate.imap(draw, [0] * 3, cache="cache"))))
tidegate.shutdown()
print(found)
