import dataclasses
import os
import threading

import numpy as np
import pytest

import tidegate as tg
from tests.support import printed

pytestmark = pytest.mark.one_session


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def test_same_call_is_not_run_again_by_a_task_or_a_map(flag, folder, capfd):
    ran = flag()

    def scale(number, factor=2):
        ran.set(number)
        return number * factor

    task = tg.remote(cache=folder)(scale)
    assert tg.get(task.remote(1)) == 2
    assert tg.get([task.remote(1), task.remote(number=1), task.remote(tg.put(1))]) == [2] * 3
    assert list(tg.imap(scale, range(1000), cache=folder)) == list(range(0, 2000, 2))
    again = tg.imap(scale, [*range(1001), tg.put(5)], cache=folder, progress=True)
    assert list(again) == [*range(0, 2002, 2), 10]
    assert tg.get(task.remote(999)) == 1998
    assert sorted(map(int, ran.lines())) == list(range(1001))
    assert tg.get([task.remote(1, 3), task.remote(1, factor=4)]) == [3, 4]
    printed(capfd, "scale: 1,002 done, 1,001 reused")


def test_references_count_by_their_values_and_do_not_make_the_call_wait(flag, folder):
    ran, release = flag(), flag()

    @tg.remote(cache=folder)
    def total(first, boxed):
        ran.set()
        return int(first.sum() + tg.get(boxed[0]))

    late = tg.remote(lambda: release.wait() and np.ones(100_000)).remote()
    pending = total.remote(late, [tg.put(1)])
    release.set()
    assert tg.get(pending) == 100_001
    assert tg.get(total.remote(np.ones(100_000), [tg.put(1)])) == 100_001
    assert tg.get(total.remote(late, [tg.put(2)])) == 100_002
    assert len(ran.lines()) == 2


def test_errors_are_not_kept(flag, folder):
    mended = flag()

    def load(number):
        return number if mended.lines() else 1 / 0

    with pytest.raises(ZeroDivisionError):
        tg.get(tg.remote(cache=folder)(load).remote(1))
    with pytest.raises(ZeroDivisionError):
        list(tg.imap(load, [1, 2], cache=folder))
    mended.set()
    assert list(tg.imap(load, [1, 2], cache=folder)) == [1, 2]


def test_large_results_and_the_callers_classes_come_back(flag, folder):
    ran = flag()

    @dataclasses.dataclass
    class Table:
        rows: object

    def build(seed):
        ran.set()
        return Table(np.full(seed.rows, 7))

    task = tg.remote(cache=folder)(build)
    for _ in range(2):
        made = [tg.get(task.remote(Table(3))), tg.get(task.remote(tg.put(Table(200_000))))]
        made += tg.imap(build, [Table(4), Table(200_001)], cache=folder)
        assert [(type(t), t.rows.sum() // 7) for t in made] == [
            (Table, size) for size in (3, 200_000, 4, 200_001)
        ]
    assert len(ran.lines()) == 4


def test_several_returns_and_recursion(flag, folder):
    ran = flag()

    @tg.remote(cache=folder, num_returns=2)
    def pair(depth):
        ran.set(depth)
        first, second = tg.get(pair.remote(depth - 1)) if depth else (1, 0)
        return second, first + second

    assert tg.get(pair.remote(1)) == [1, 1]
    assert tg.get(pair.remote(0)) == [0, 1]
    assert tg.get(pair.remote(2)) == [1, 2]
    assert ran.lines() == ["1", "0", "2"]


def test_change_between_calls_reaches_both_the_key_and_the_task(folder):
    settings, offset = {"factor": 2}, 0

    class Unit:
        size = 1

    task = tg.remote(cache=folder)(lambda unit: unit.size * settings["factor"] + offset)
    assert tg.get(task.remote(Unit())) == 2
    settings["factor"] = 3
    assert tg.get(task.remote(Unit())) == 3
    offset = 10
    assert tg.get(task.remote(Unit())) == 13
    Unit.size = 2
    assert tg.get(task.remote(Unit())) == 16


@pytest.mark.not_on_ray
def test_variables_of_the_runtime_env_are_part_of_the_key(folder):
    read = tg.remote(cache=folder)(lambda: os.environ.get("MODE"))
    assert tg.get(read.remote()) is None
    assert tg.get(read.options(runtime_env={"env_vars": {"MODE": "fast"}}).remote()) == "fast"


def test_result_that_holds_a_reference_is_returned_but_not_kept(flag, folder):
    ran = flag()

    def boxed(number):
        ran.set()
        return [tg.put(number)]

    for _ in range(2):
        with pytest.warns(tg.exceptions.TidegateWarning, match="holds an ObjectRef"):
            (box,) = tg.imap(boxed, [5], cache=folder)
        assert tg.get(box) == tg.get(tg.get(tg.remote(cache=folder)(boxed).remote(5))) == [5]
    assert len(ran.lines()) == 4


def test_what_cannot_be_keyed_is_refused_by_name(folder):
    actor = tg.remote(type("Counter", (), {})).remote()
    task = tg.remote(cache=folder)(lambda options: 1)
    with pytest.raises(TypeError, match=r"args\[0\]\['counter'\] is a .*ActorHandle"):
        task.remote({"counter": actor})
    with pytest.raises(
        TypeError, match=r"options\[0\] is a generator|args\[0\]\[0\] is a generator"
    ):
        task.remote(options=[(n for n in range(3))])
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"_thread\.lock"):
        task.remote(lock)
    with pytest.raises(ValueError, match="yields"):
        tg.remote(cache=folder)(lambda: (yield))
    with pytest.raises(ValueError, match="depend on its state"):
        tg.remote(cache=folder)(type("Counter", (), {}))


def test_result_that_has_a_files_time_is_made_again_when_that_changes(tmp_path):
    (folder := tmp_path / "inputs").mkdir()
    (path := folder / "log").write_text("the same")

    def times(name):
        listed = (
            [entry.stat().st_mtime for entry in os.scandir(name)] if os.path.isdir(name) else []
        )
        return listed or [os.path.getmtime(name)]

    for when in (1000, 2000):
        os.utime(path, (when, when))
        found = tg.imap(times, [str(path), str(folder)], cache=tmp_path / "cache")
        assert list(found) == [[when], [when]]
