"""Generators that nothing reads any more. Ray itself lets each of them spin for good."""

import asyncio
import time

import pytest

import tidegate as tg
from tests.support import eventually, printed

pytestmark = pytest.mark.usefixtures("ray")

WARNING = "goes on yielding, though its generator was dropped"


def numbers(made, closed, stop):
    try:
        while not stop.lines():
            made.set()
            yield len(made.lines())
            time.sleep(0.005)
    finally:
        closed.set()


@tg.remote(num_cpus=1)
class Source:
    def numbers(self, *flags):
        yield from numbers(*flags)


@tg.remote(num_cpus=1)
class AsyncSource:
    async def numbers(self, *flags):
        for number in numbers(*flags):
            yield number
            await asyncio.sleep(0)


@pytest.fixture
def flags(flag):
    made, closed, stop = flag(), flag(), flag()
    yield made, closed, stop
    stop.set()


def make(kind):
    if kind == "task":
        return tg.remote(numbers)
    return (Source if kind == "actor" else AsyncSource).remote().numbers


def notes():
    from tidegate.on_ray.kv import KeyValueStore

    return KeyValueStore().keys("dropped")


@pytest.mark.parametrize("kind", ["task", "actor", "async actor"])
def test_generator_with_backpressure_is_closed_and_its_items_stay(ray, kind, flags):
    if kind == "async actor" and ray.__version__ == "2.52.0":
        pytest.skip("this Ray has no backpressure for async actors")
    made, closed, _ = flags
    method = make(kind)
    first = next(method.options(_generator_backpressure_num_objects=2).remote(*flags))
    closed.wait()
    del method
    assert tg.get(tg.remote(lambda item: item).remote(first), timeout=60) == 1
    assert len(made.lines()) <= 5
    eventually(lambda: not notes())


def test_generator_that_is_dropped_before_it_starts_is_closed(flags):
    tg.remote(_generator_backpressure_num_objects=1)(numbers).remote(*flags)
    tg.shutdown()  # Ray itself stays, and so does the task.
    flags[1].wait()
    eventually(lambda: not notes())


def test_generator_whose_end_is_awaited_runs_to_its_end(flags):
    made, _, stop = flags
    end = tg.remote(_generator_backpressure_num_objects=2)(numbers).remote(*flags).completed()
    made.wait(100)
    stop.set()
    assert tg.get(end, timeout=60) is None


@pytest.mark.parametrize("kind", ["task", "actor"])
def test_generator_without_backpressure_runs_on_with_a_warning(kind, flags, capfd):
    _, closed, stop = flags
    method = make(kind)
    next(method.remote(*flags))
    printed(capfd, f"{'Source.' * (kind == 'actor')}numbers() {WARNING}")
    assert not closed.lines()
    stop.set()
    closed.wait()


@pytest.mark.parametrize("kind", ["task", "actor", "async actor"])
def test_cancel_stops_a_generator_as_the_warning_says(kind, flags):
    method = make(kind)
    next(stream := method.remote(*flags))
    tg.cancel(stream)
    del stream
    flags[1].wait(timeout_s=20)


def test_word_that_could_not_be_left_is_left_later(flags, monkeypatch):
    from tidegate.on_ray.kv import KeyValueStore

    put, refusals = KeyValueStore.put, [ConnectionError("Ray's head is out of reach")]

    def put_at_the_second_try(store, kind, *arguments):
        if kind == "dropped" and refusals:
            raise refusals.pop()
        return put(store, kind, *arguments)

    monkeypatch.setattr(KeyValueStore, "put", put_at_the_second_try)
    stream = make("task").options(_generator_backpressure_num_objects=2).remote(*flags)
    assert tg.get(next(stream)) == 1
    del stream
    flags[1].wait()
    assert not refusals
