"""Many threads at once on the Ray engine."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tidegate as tg

pytestmark = pytest.mark.usefixtures("ray")


def at_once(action, count=16):
    barrier, interval_s = threading.Barrier(count), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(lambda index: (barrier.wait(), action(index))[1], range(count)))
    finally:
        sys.setswitchinterval(interval_s)


def test_first_calls_define_a_function_once(ray):
    class SlowToSend:
        def __reduce__(self):
            everyone.wait(30)
            return int, (7,)

    def defined():
        return len(ray.experimental.internal_kv._internal_kv_list(b"Remote", namespace=b"fun"))

    everyone, seven, before = threading.Barrier(16), SlowToSend(), defined()
    add = tg.remote(lambda number: number + seven)
    sums = at_once(lambda index: tg.get(add.options(name=f"add {index}").remote(index)))
    assert (sums, defined() - before) == (list(range(7, 23)), 1)


def test_lookups_of_one_actor_all_reach_it():
    cls = tg.remote(type("Shared", (), {"echo": lambda self, value: value}))
    handles = at_once(lambda _: cls.options(name="shared", get_if_exists=True).remote(), 8)
    echoes = at_once(
        lambda n: [tg.get(tg.get_actor("shared").echo.remote(n)) for _ in range(5)], 32
    )
    assert (len(set(handles)), echoes) == (1, [[number] * 5 for number in range(32)])


def test_futures_complete_while_other_calls_are_cancelled():
    echo = tg.remote(lambda value: value)

    def mix(index):
        futures = []
        for _ in range(10):
            futures.append(echo.remote(echo.remote(index)).future())
            tg.cancel(echo.remote(never))
        return [future.result(120) for future in futures]

    never = echo.options(resources={"none has": 1}).remote(0)
    assert at_once(mix, 8) == [[index] * 10 for index in range(8)]
    tg.cancel(never)


def test_threads_share_out_the_items_of_one_generator():
    stream = tg.remote(lambda: (yield from range(300))).remote()
    shares = at_once(lambda _: list(stream), 6)
    assert sorted(tg.get([ref for share in shares for ref in share])) == list(range(300))


def test_each_line_of_output_is_read_once():
    def lines():
        return [line.text for line in tg.state.snapshot("logs").logs if "line" in line.text]

    tg.get(
        tg.remote(lambda: print(*(f"line {n}" for n in range(3000)), sep="\n", flush=True)).remote()
    )
    assert [len(found) for found in at_once(lambda _: lines(), 8)] == [3000] * 8


def test_tasks_can_be_cancelled_just_as_their_replies_come():
    """Bare Ray aborts the process within some hundred of these."""
    same = tg.remote(lambda value: value)
    for _ in range(100):
        first, *others = [same.remote(1) for _ in range(5)]
        others.append(same.remote(others[0]))
        assert tg.get(first) == 1
        for ref in others:
            tg.cancel(ref)
    assert tg.get(same.remote(2)) == 2


def test_callback_of_a_future_can_cancel(flag):
    release = flag()
    never = tg.remote(resources={"none has": 1})(lambda: None).remote()
    tg.remote(release.wait).remote().future().add_done_callback(lambda _: tg.cancel(never))
    release.set()
    with pytest.raises(tg.exceptions.TaskCancelledError):
        tg.get(never, timeout=60)
    assert tg.remote(abs).remote(-1).future().result(60) == 1
