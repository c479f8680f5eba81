"""Annotations that name what is not defined, as Python allows from 3.14."""

# ruff: noqa: F821

import dataclasses
import sys
import threading

import pytest

import tidegate as tg
from tests.support import embedded_only

pytestmark = pytest.mark.one_session

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="needs Python 3.14")
UNSENDABLE = threading.Lock()  # So that a pickle which drags in this module's globals fails.


def test_task_runs_and_sees_as_text_only_the_annotations_that_cannot_run():
    def plain(amount: int) -> str: ...

    def lazy(amount: Missing = 2, *, scale: int = 3) -> sys.missing:
        return amount * scale

    assert tg.get(tg.remote(lazy).remote()) == 6
    assert tg.get(tg.remote(lambda: (plain.__annotations__, lazy.__annotations__)).remote()) == (
        {"amount": int, "return": str},
        {"amount": "Missing", "scale": "int", "return": "sys.missing"},
    )
    with pytest.raises(TypeError, match="scale"):
        tg.remote(lazy).remote(scael=1)


def test_actor_may_name_its_own_class():
    @tg.remote
    class Counter:
        def __init__(self, start: Missing):
            self.count = start

        def add(self, other: Counter | None = None) -> Missing:
            return self.count + 1

    assert tg.get(Counter.remote(1).add.remote()) == 2


def test_value_of_such_a_dataclass_goes_and_comes_back(engine):
    embedded_only(engine, "values are pickled by Ray, which runs every annotation")

    @dataclasses.dataclass
    class Link:
        amount: Missing
        rest: list[Link] | None = None

    assert tg.get(tg.remote(lambda link: Link(2, [link])).remote(Link(1))) == Link(2, [Link(1)])
