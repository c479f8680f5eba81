import asyncio
import os
import sys
import weakref

import numpy as np
import pytest

import tidegate as tg
from tests.support import eventually
from tidegate.exceptions import TaskCancelledError

pytestmark = pytest.mark.one_session


def numbers(count, made=None):
    for number in range(count):
        if made:
            made.set()
        yield number


@tg.remote
class Source:
    def numbers(self, count, made=None):
        yield from numbers(count, made)


@tg.remote
class AsyncSource:
    async def numbers(self, count, made=None):
        for number in numbers(count, made):
            yield number


@pytest.fixture(params=["task", "actor", "async actor"])
def source(request):
    """Makes a remote generator of numbers."""
    if request.param == "task":
        return lambda: tg.remote(numbers)
    return lambda: (Source if request.param == "actor" else AsyncSource).remote().numbers


def test_items_come_in_order(source):
    method = source()
    stream = method.remote(50)
    assert isinstance(stream, tg.ObjectRefGenerator)
    assert [tg.get(ref) for ref in stream] == list(range(50))
    assert stream.is_finished()
    assert list(method.remote(0)) == []


def test_items_can_be_read_asynchronously(source):
    async def main(method):
        return [await ref async for ref in method.remote(20)]

    assert asyncio.run(main(source())) == list(range(20))


def test_generator_runs_only_so_far_ahead(request, engine, source, flag):
    made, method = flag(), source()
    stream = method.options(_generator_backpressure_num_objects=3).remote(10, made)
    is_oldest_ray = engine == "ray" and sys.modules["ray"].__version__ == "2.52.0"
    if is_oldest_ray and "async" in request.node.name:
        with pytest.raises(ValueError, match="not supported for an async actor"):
            tg.get(next(stream))
        return
    made.wait(3)
    assert tg.wait([stream.completed()], timeout=0.3)[0] == []
    assert len(made.lines()) == 3
    assert [tg.get(ref) for ref in stream] == list(range(10))


def test_item_arrives_before_the_generator_ends(flag):
    release = flag()

    @tg.remote
    def slow():
        yield np.ones(100_000)
        release.wait()
        yield "last"

    stream = slow.remote()
    assert tg.wait([stream]) == ([stream], [])
    assert tg.get(next(stream)).sum() == 100_000
    assert not stream.next_ready()
    release.set()
    eventually(stream.next_ready)
    assert tg.get(list(stream)) == ["last"]


def test_error_is_the_last_item():
    @tg.remote
    def broken():
        yield 1
        raise KeyError("midway")

    first, last = broken.remote()
    assert tg.get(first) == 1
    with pytest.raises(KeyError):
        tg.get(last)


def test_retried_generator_repeats_no_item(flag):
    tries, read = flag(), flag()

    @tg.remote
    def fragile():
        tries.set()
        yield from range(3)
        read.wait()
        if len(tries.lines()) == 1:
            os._exit(1)
        yield 3

    stream = fragile.remote()
    early = [tg.get(next(stream)) for _ in range(3)]
    read.set()
    assert early + tg.get(list(stream)) == [0, 1, 2, 3]


def test_generator_can_be_cancelled(flag):
    never = flag()

    @tg.remote
    def stuck():
        yield 1
        never.wait()

    stream = stuck.remote()
    assert tg.get(next(stream)) == 1
    tg.cancel(stream)
    with pytest.raises(TaskCancelledError):
        tg.get(next(stream))


def test_generator_with_fixed_num_returns():
    assert tg.get(tg.remote(numbers).options(num_returns=3).remote(3)) == [0, 1, 2]


def broken_after(count):
    yield from range(count)
    raise KeyError("midway")


def outcomes(refs):
    def outcome(ref):
        try:
            return tg.get(ref)
        except (KeyError, ValueError) as error:
            return type(error.cause)

    return list(map(outcome, refs))


class Broken:
    def after(self, count):
        yield from broken_after(count)


class AsyncBroken(Broken):
    async def ping(self):
        pass


@pytest.mark.parametrize("cls", [None, Broken, AsyncBroken])
def test_items_before_an_error_are_kept_with_any_num_returns(cls):
    broken = tg.remote(cls).remote().after if cls else tg.remote(broken_after)
    assert outcomes(broken.options(num_returns=3).remote(1)) == [0, KeyError, KeyError]
    assert outcomes(broken.options(num_returns=2).remote(2)) == [0, 1]
    assert outcomes(broken.options(num_returns=2).remote(3)) == [0, 1]
    assert outcomes([broken.options(num_returns=1).remote(n) for n in (0, 1)]) == [KeyError, 0]
    whole = broken.options(num_returns="dynamic").remote(2)
    assert isinstance(tg.get(whole), tg.DynamicObjectRefGenerator)
    assert outcomes(tg.get(whole)) == tg.get(tg.remote(outcomes).remote(whole)) == [0, 1, KeyError]


def test_generator_that_a_function_returns_gives_its_results():
    indirect = tg.remote(lambda count: numbers(count))
    assert outcomes(indirect.options(num_returns=3).remote(1)) == [0, ValueError, ValueError]
    listed = tg.remote(lambda: [4, 5]).options(num_returns="dynamic").remote()
    assert outcomes(tg.get(listed)) == [4, 5]


@pytest.mark.not_on_ray
@pytest.mark.parametrize("num_returns", [4, "dynamic"])
def test_items_leave_the_heap_as_they_come_and_a_retry_starts_afresh(flag, num_returns):
    tries = flag()

    @tg.remote(num_returns=num_returns, retry_exceptions=True)
    def blocks():
        tries.set()
        for index in range(4):
            block = np.full(100_000, len(tries.lines()))
            made = weakref.ref(block)
            yield block
            del block
            assert made() is None
            if index == 2 and len(tries.lines()) == 1:
                raise KeyError

    refs = blocks.remote() if num_returns == 4 else list(tg.get(blocks.remote()))
    assert [block[0] for block in tg.get(refs)] == [2] * 4
    del refs
    eventually(lambda: not tg.state.snapshot("nodes", "usage").nodes[0].store.objects_in_memory)


def test_stream_knows_its_task_and_is_its_own_value():
    @tg.remote
    def own_id():
        yield tg.get_runtime_context().get_task_id()

    stream = own_id.remote()
    assert tg.get(stream) is stream
    (item,) = stream
    assert item.task_id().hex() == tg.get(item)
    with pytest.raises(NotImplementedError, match="cancel"):
        stream.close()
