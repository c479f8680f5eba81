import asyncio
import gc

import cloudpickle
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import tidegate as tg
from tests.support import embedded_only

pytestmark = pytest.mark.one_session


@tg.remote
def same(value):
    return value


@tg.remote
class Keeper:
    def keep(self, refs):
        self.refs = refs

    def total(self):
        return sum(float(np.sum(value)) for value in tg.get(self.refs))

    def make(self, size):
        return [tg.put(np.ones(size))]


@pytest.mark.parametrize(
    "value", [None, 1.5, "é" * 200_000, b"", bytes(300_000), {"a": [1, (2, {3})]}], ids=type
)
def test_value_comes_back_equal(value):
    assert tg.get(tg.put(value)) == value
    assert tg.get(same.remote(value)) == value


def test_forgotten_get_raises_an_error_that_names_object_ref():
    with pytest.raises(TypeError, match="'ObjectRef' and 'int'"):
        same.remote(1) + 1


def test_put_takes_a_copy():
    items = [1]
    ref = tg.put(items)
    items.append(2)
    tg.get(ref).append(3)
    assert tg.get(ref) == [1]


def test_large_arrays_are_read_in_place_and_read_only():
    ref = tg.put(np.arange(1_000_000))
    first, second = tg.get(ref), tg.get(ref)
    assert np.shares_memory(first, second)
    assert first.flags.aligned
    with pytest.raises(ValueError, match="read-only"):
        first[0] = 1


@pytest.mark.parametrize("size", [(4 << 20) + 1, (9 << 20) + 7])
def test_every_byte_of_a_very_large_value_arrives(size):
    data = np.random.default_rng(0).bytes(size)
    copy, array = tg.get(tg.put([data, np.frombuffer(data, np.uint8)[3:]]))
    assert copy == data
    assert array.tobytes() == data[3:]


def test_arrow_and_pandas_are_read_in_place():
    column = np.arange(500_000, dtype=float)
    table, frame = tg.put(pa.table({"x": column})), tg.put(pd.DataFrame({"x": column}))
    for ref in (table, frame):
        first, second = (tg.get(ref)["x"].to_numpy() for _ in range(2))
        assert np.shares_memory(first, second)
        assert np.array_equal(first, column)


@pytest.mark.parametrize("size", [0, 7, 400_000])
def test_arrays_of_any_layout_survive(size):
    grid = np.arange(size * 2).reshape(size, 2)
    arrays = [grid, np.asfortranarray(grid), grid[::2], grid.astype("datetime64[s]")]
    for copy, array in zip(tg.get(same.remote(arrays)), arrays, strict=True):
        assert np.array_equal(copy, array)


@pytest.mark.parametrize("size", [3, 100_000])
def test_nested_reference_keeps_its_object(size):
    outer = tg.put({"inner": [tg.put(np.ones(size))]})
    passed = same.remote(outer)
    del outer
    inner = tg.get(passed)["inner"][0]
    del passed
    assert isinstance(inner, tg.ObjectRef)
    assert tg.get(inner).sum() == size


@pytest.mark.parametrize("size", [3, 100_000])
def test_actor_keeps_what_it_was_given_or_made(size):
    keeper, maker = Keeper.remote(), Keeper.remote()
    for _ in range(20):
        made = tg.get(maker.make.remote(size))
        tg.get(keeper.keep.remote([tg.put(np.ones(size)), same.remote(1), *made]))
        del made
        assert tg.get(keeper.total.remote()) == 2 * size + 1


def test_reference_in_a_closure_keeps_its_object():
    def make(ref):
        return tg.remote(lambda: tg.get(ref).sum())

    total = make(tg.put(np.ones(100_000)))
    gc.collect()
    assert tg.get(total.remote()) == 100_000


def test_reference_pickled_by_hand_keeps_its_object():
    data = cloudpickle.dumps(tg.put("kept"))
    gc.collect()
    assert tg.get(same.remote(cloudpickle.loads(data))) == "kept"


def test_reference_is_the_same_everywhere():
    ref = same.remote(1)
    (back,) = tg.get(same.remote([ref]))
    assert (back, hash(back), back.hex()) == (ref, hash(ref), ref.hex())
    assert ref != same.remote(1)
    assert ref.binary() == bytes.fromhex(ref.hex())


def test_reference_can_be_awaited():
    async def main():
        with pytest.raises(ZeroDivisionError):
            await tg.remote(lambda: 1 / 0).remote()
        return await asyncio.gather(same.remote(1), tg.put(2), same.remote(bytes(200_000)))

    assert asyncio.run(main()) == [1, 2, bytes(200_000)]


def test_awaited_stop_iteration_is_an_error_and_not_a_result():
    async def main():
        return await tg.remote(lambda: next(iter([]))).remote()

    with pytest.raises(tg.exceptions.RayTaskError, match="StopIteration"):
        asyncio.run(main())


def test_task_that_awaits_or_waits_on_a_future_lends_its_cpu(engine):
    embedded_only(engine, "only get and wait lend out a task's CPU")

    @tg.remote(num_cpus=2)
    def parent():
        async def both():
            return await asyncio.gather(same.remote(1), same.remote(2))

        return [*asyncio.run(both()), same.remote(3).future().result()]

    assert tg.get(parent.remote(), timeout=30) == [1, 2, 3]


def test_future_resolves_while_nobody_waits(flag):
    done = flag()
    same.remote("value").future().add_done_callback(lambda future: done.set(future.result()))
    assert done.wait() == ["value"]
