"""A checker must report each line that ends in `# wrong`, and no other."""

import functools
from collections.abc import Iterator
from typing import Any, assert_type

import tidegate
from tidegate import ObjectRef
from tidegate.actor import methods_of


@tidegate.remote
def scale(x: int, by: float = 1.0) -> float:
    return x * by


@tidegate.remote(num_cpus=2, max_memory="1GiB")
def count(up_to: int) -> Iterator[int]:
    yield from range(up_to)


@tidegate.remote(num_returns=2)
def split(text: str) -> tuple[str, str]:
    return text[:1], text[1:]


@tidegate.remote
def total(*values: int) -> int:
    return sum(values)


@tidegate.remote
def parse(text: str) -> Any: ...


class Tally:
    def __init__(self, start: int) -> None:
        self.total = start

    @tidegate.method
    def add(self, amount: int) -> int:
        return self.total + amount

    @tidegate.method(concurrency_group="io")
    async def name(self) -> str:
        return str(self.add(1))

    def untyped(self) -> None: ...


class Length:
    def __init__(self, extra: int = 0) -> None: ...

    def __call__(self, text: str) -> int:
        return len(text)


def shout(text: str) -> str:
    return text.upper()


one = tidegate.put(1)
assert_type(tidegate.get(scale.remote(1)), float)
assert_type(tidegate.get([scale.remote(one), scale.remote(x=1, by=2)]), list[float])
assert_type(scale.options(num_cpus=1).remote(one, scale.remote(1)), ObjectRef[float])
assert_type(tidegate.wait([scale.remote(1, scale.remote(one, by=2))])[0], list[ObjectRef[float]])
assert_type(tidegate.get(next(count.remote(one))), int)
assert_type(total.remote(*[one, one], 3), ObjectRef[int])
scale.remote(parse.remote("1"))
head, tail = split.remote("ab")
tally = tidegate.remote(Tally).options(name="tally").remote(one)
tally.untyped.remote()
assert_type(tidegate.get(methods_of(tally).add.remote(one)), int)
assert_type(tidegate.get(methods_of(tally).name.options(name="x").remote()), str)
assert_type(Tally(1).add(1), int)
tidegate.kill(tally)
assert_type(next(tidegate.imap(shout, ["a"])), str)
assert_type(next(tidegate.imap(shout, [tidegate.put("a")])), str)
assert_type(next(tidegate.imap(Length, ["a"])), int)
next(tidegate.imap(functools.partial(Length, 1), ["a"])).bit_length()
assert_type(next(tidegate.imap(scale, [1])), float)

scale(1)  # wrong
tidegate.remote(Tally)(1)  # wrong
scale.remote("wrong")  # wrong
scale.remote()  # wrong
scale.remote(1, 2, 3)  # wrong
scale.remote(1, times=2)  # wrong
scale.remote(tidegate.put("a"))  # wrong
scale.remote(one, tidegate.put("a"))  # wrong
split.remote(1)  # wrong
tidegate.get(scale.remote(1)).upper()  # wrong
scale.options(num_cpu=1)  # wrong
scale.options(max_restarts=1)  # wrong
scale.options(num_cpus="two")  # wrong
tidegate.remote(max_retry=1)  # wrong
tidegate.remote(Tally).remote("a")  # wrong
tidegate.remote(Tally).options(max_retries=1)  # wrong
methods_of(tally).add.remote("a")  # wrong
methods_of(tally).ad.remote(1)  # wrong
tidegate.imap(shout, [1])  # wrong
next(tidegate.imap(Length, ["a"])).upper()  # wrong
tidegate.init(num_cpu=1)  # wrong
