"""Items that share their classes in transit must arrive as if each had been pickled alone."""

import collections
import copy
import dataclasses
import datetime
import decimal
import enum
import fractions
import math
import os
import pathlib
import random
import signal
import sys
import types

import numpy as np
import pytest

import tidegate as tg
from tests.support import eventually, run_script
from tidegate.util import Executor
from tidegate.util.multiprocessing import Pool

pytestmark = pytest.mark.one_session


def mixed_values(count):
    @dataclasses.dataclass
    class Point:
        x: object

    class Colour(enum.Enum):
        RED = 1

    pair, rng = collections.namedtuple("Pair", "a b"), random.Random(1)
    many = [dataclasses.make_dataclass(f"Kind{n}", ["n"]) for n in range(40)]
    makers = [
        lambda n: Point(Point([n])),
        lambda n: pair(n, Colour.RED),
        lambda n: rng.choice(many)(n),
        lambda n: {"day": datetime.date.fromordinal(n + 1), "sum": decimal.Decimal(n)},
        lambda n: (pathlib.PurePath(str(n)), fractions.Fraction(n, 7), np.float32(n)),
        lambda n: [Point, math.sqrt, os.path.join, b"B" * (n % 9)],
        lambda n: Point("long" * rng.choice([20_000, 80_000])) if n % 40 == 0 else n,
        lambda n: b"\x80bytes",
    ]
    return [rng.choice(makers)(n) for n in range(count)]


@pytest.mark.parametrize("way", ["imap", "lists", "async", "Pool", "Executor"])
def test_objects_come_back_equal_and_of_the_callers_own_classes(way):
    async def same(value):
        return value

    values = mixed_values(1500)
    if way == "Pool":
        with Pool(2) as pool:
            results = pool.map(copy.copy, values)
    elif way == "Executor":
        with Executor() as executor:
            results = list(executor.map(copy.copy, values))
    elif way == "lists":
        results = list(tg.imap(copy.copy, values, batch_size=50))
    else:
        results = list(tg.imap(same if way == "async" else copy.copy, values))
    assert results == values
    assert list(map(type, results)) == list(map(type, values))


def test_each_item_is_a_copy_of_its_own_and_keeps_what_it_shares_inside():
    shared = []
    item = types.SimpleNamespace(one=shared, other=shared)

    def grown(item):
        item.one.append(1)
        return item

    results = list(tg.imap(grown, [item] * 500))
    assert all(each.one == [1] and each.one is each.other for each in results)
    assert len({id(each.one) for each in results}) == 500


def test_results_of_a_class_outlive_their_worker_and_a_failure_shows_its_input(tmp_path):
    @dataclasses.dataclass
    class Step:
        n: int

    def next_of(step):
        with open(tmp_path / "runs", "a") as file:
            print(step.n, file=file)
        return os._exit(1) if step.n == 700 else Step(step.n + 1)

    steps = map(Step, range(900))
    results = list(tg.imap(next_of, steps, max_retries=0, return_exceptions=True))
    assert "Step(n=700)" in str(results.pop(700))
    assert results == [Step(n + 1) for n in range(900) if n != 700]
    assert sorted(map(int, (tmp_path / "runs").read_text().split())) == list(range(900))


def test_a_later_map_of_a_pool_sees_its_inputs_class_as_it_is_then():
    class Priced:
        rate = 1

        def price(self):
            return self.rate

    with Pool(2) as pool:
        for Priced.rate in (1, 2):
            prices = pool.map(Priced.price, [Priced() for _ in range(300)])
            assert prices == [Priced.rate] * 300


def test_a_class_that_the_caller_lacks_fails_only_the_results_that_have_it(engine):
    def made(n):
        if n % 100 != 50:
            return datetime.timedelta(n)
        module = sys.modules.setdefault("only_in_workers", types.ModuleType("only_in_workers"))
        if not hasattr(module, "Rare"):
            module.__file__ = os.path.join(os.path.dirname(os.__file__), "only_in_workers.py")
            module.Rare = type("Rare", (), {"__module__": module.__name__})
        return module.Rare()

    results = list(tg.imap(made, range(2000), return_exceptions=True))
    failed = [n for n, each in enumerate(results) if isinstance(each, ModuleNotFoundError)]
    assert failed == list(range(50, 2000, 100))
    assert all(results[n] == datetime.timedelta(n) for n in range(2000) if n not in failed)


def test_an_object_that_needs_care_gets_it_after_one_of_its_class_that_did_not(tmp_path):
    def used(values):
        values[1][0] = 7
        return values[3].random()

    def values():
        mapped = np.memmap(tmp_path / "shared", "i1", "w+", shape=1)
        return [np.zeros(1), np.asarray(mapped), random.Random(0), random.random.__self__]

    for run in (lambda v: tg.get(tg.remote(used).remote(v)), lambda v: next(tg.imap(used, [v]))):
        given = values()
        assert run(given) != random.random()
        assert given[1][0] == 7


def test_an_executor_maps_long_texts_with_further_arguments():
    with Executor() as executor:
        assert list(executor.map(str.count, ["ab" * 50_000] * 3, "abc")) == [50_000, 50_000, 0]


def test_arrays_of_any_size_come_and_go_as_copies_that_can_be_written():
    def doubled(array):
        array *= 2
        return array

    arrays = [np.full(size, 1.0) for size in (10, 10_000, 30_000, 40_000, 200_000) * 12]
    results = list(tg.imap(doubled, arrays))
    assert [each.sum() for each in results] == [2 * each.sum() for each in arrays]
    assert all(each.flags.writeable for each in results)


def test_submitted_calls_see_their_function_and_its_partials_as_they_are_then(tmp_path, engine):
    run_script(
        tmp_path,
        f"""
        import functools
        import tidegate as tg
        from tidegate.util import Executor

        def scaled(seen, x):
            return rate * x + (seen if type(seen) is int else seen.append(x) or len(seen))

        tg.init(engine={engine!r})
        with Executor(1) as executor:
            futures = []
            for rate in (1, 1, 2, 2, 1):
                futures.append(executor.submit(scaled, 0, 10))
            assert [each.result() for each in futures] == [10, 10, 20, 20, 10]
            for seen in (1, []):
                assert set(executor.map(functools.partial(scaled, seen), [0] * 99)) == {{1}}
        """,
    )


def test_results_bring_their_class_to_a_process_that_lacks_it_and_follow_its_changes():
    class Priced:
        rate = 1

    make = tg.remote(lambda: Priced())

    @tg.remote
    class Reader:
        def rate(self, refs):
            return tg.get(refs[0]).rate

    for Priced.rate in (1, 2):
        made = [make.remote() for _ in range(60)]
        assert {type(each) for each in tg.get(made)} == {Priced}
        assert tg.get(Reader.remote().rate.remote(made[-1:])) == Priced.rate


def test_objects_with_slots_come_back_and_refuse_other_attributes_in_a_worker_too():
    class Base:
        __slots__ = ()

    class Slotted(Base):
        __slots__ = ("__private", "__weakref__", "n")

        def __init__(self, n):
            self.n = self.__private = n

    @dataclasses.dataclass(slots=True)
    class Row:
        n: int = 0

    def made(n):
        return Slotted(n), Row(n), hasattr(Slotted(n), "__dict__") or hasattr(Row(), "__dict__")

    for slotted, row, has_dict in [*tg.imap(made, [3] * 50), tg.get(tg.remote(made).remote(3))]:
        assert (type(slotted), slotted.n, row, has_dict) == (Slotted, 3, Row(3), False)


def test_a_signal_handlers_error_is_not_lost_while_an_input_is_pickled():
    def ring(*_):
        raise TimeoutError

    class Unlucky:
        def __reduce__(self):
            if not rung:
                rung.append(True)
                signal.raise_signal(signal.SIGUSR1)
            return int, ()

    rung, before = [], signal.signal(signal.SIGUSR1, ring)
    try:
        with pytest.raises(TimeoutError):
            list(tg.imap(abs, [Unlucky()]))
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_an_idle_worker_does_not_keep_its_last_result(tmp_path):
    class Scratch:
        def __reduce__(self):
            return int, ()

        def __del__(self):
            (tmp_path / "freed").touch()

    with Pool(1) as pool:
        assert pool.apply(lambda: [Scratch()]) == [0]
        eventually((tmp_path / "freed").exists)


def test_a_class_that_was_sent_often_goes_out_as_its_sender_has_changed_it():
    class Model:
        scales = [0]  # noqa: RUF012

    @tg.remote
    class Trainer:
        def fit(self, scale):
            Model.scales[0] = scale
            return Model()

    @tg.remote
    class Server:
        def ask(self, model):
            return model.scales

    trainer = Trainer.remote()
    for scale in (1, 2):
        *_, last = [trainer.fit.remote(scale) for _ in range(40)]
        assert tg.get(Server.remote().ask.remote(last)) == [scale]


def test_a_class_that_comes_late_in_a_map_does_not_bring_later_globals(tmp_path, engine):
    source = f"""
        import tidegate as tg

        class Common:
            def get(self):
                return RATE

        class Rare:
            def get(self):
                return RATE

        def items():
            global RATE
            yield from (Common() for _ in range(500))
            RATE = 1
            yield from (kind() for kind in [Rare, Common] * 500)

        RATE = 0
        tg.init(engine={engine!r})
        print(set(tg.imap(lambda item: item.get(), items())))
    """
    assert run_script(tmp_path, source).stdout == "{0}\n"


def test_a_function_may_name_a_class_whose_metaclass_makes_its_own_slots():
    class Slotting(type):
        def __new__(cls, name, bases, namespace):
            assert "__slots__" not in namespace
            return super().__new__(cls, name, bases, namespace | {"__slots__": ("n",)})

    class Row(metaclass=Slotting):
        pass

    assert list(tg.imap(lambda n: isinstance(n, Row), [1])) == [False]


@pytest.mark.parametrize("row", [[0, "a"], {0: 0, "b": None}, [0, []]], ids=repr)
def test_rows_are_copies_of_their_own_as_they_were_when_the_map_was_called(row):
    def raised(row):
        row[0] += 1
        return row

    row, expected = copy.deepcopy(row), raised(copy.deepcopy(row))
    with Executor() as executor:
        results = executor.map(raised, [row] * 3000)
        row[0] = 5
        assert list(results) == [expected] * 3000
