"""`priority`, `cancel_all` and `retry_backoff_s`."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tidegate as tg
from tests.support import embedded_only, eventually
from tidegate.exceptions import TaskCancelledError, TidegateWarning

pytestmark = pytest.mark.one_session


@tg.remote(num_cpus=2)
def hold(started, released):
    started.set()
    released.wait()


@tg.remote(num_cpus=2)
def note(log, text):
    log.set(text)


def all_cpus_taken(flag):
    started, released = flag(), flag()
    hold.remote(started, released)
    started.wait()
    return released


def test_higher_priorities_go_first_and_children_inherit_theirs(engine, flag):
    if engine == "ray":
        embedded_only(engine, "priorities only have queues of their own")

    @tg.remote(num_cpus=0)
    def parent(log):
        return [note.remote(log, "child"), note.options(priority=-2).remote(log, "own")]

    log, released = flag(), all_cpus_taken(flag)
    given = {"low": -1, "plain": None, "high": 5, "higher": 7, "high too": 5}
    refs = [note.options(priority=each).remote(log, text) for text, each in given.items()]
    refs += tg.get(parent.options(priority=6).remote(log))
    released.set()
    tg.get(refs)
    assert log.lines() == ["higher", "child", "high", "high too", "plain", "low", "own"]


def test_an_actor_with_a_priority_starts_before_older_work(engine, flag):
    class Noting:
        def __init__(self, log):
            log.set("actor")

    urgent = tg.remote(num_cpus=2, priority=1)(Noting)
    if engine == "ray":
        with pytest.raises(ValueError, match="Ray starts actors in its own order"):
            urgent.remote(flag())
        return
    log, released = flag(), all_cpus_taken(flag)
    task, actor = note.remote(log, "task"), urgent.remote(log)
    eventually(lambda: any(a.state != "DEAD" for a in tg.state.snapshot("actors").actors))
    released.set()
    assert log.wait() == ["actor"]
    tg.kill(actor)
    tg.get(task)


@pytest.mark.filterwarnings("ignore:Ray has no priorities")
def test_an_urgent_task_or_map_does_not_wait_for_a_backlog(engine):
    nap = tg.remote(lambda seconds: time.sleep(seconds))
    backlog = [nap.remote(0.05) for _ in range(2000)]
    tg.get(backlog[0])
    if engine == "ray":
        with pytest.warns(TidegateWarning, match="the queues take turns"):
            tg.get(nap.options(priority=1).remote(0))
    tg.get(nap.options(priority=1).remote(0))
    assert list(tg.imap(abs, [-1, -2], priority=1)) == [1, 2]
    assert len(tg.wait(backlog, num_returns=len(backlog), timeout=0)[0]) < 1000
    tg.cancel_all()


def test_cancel_all_stops_work_that_nobody_holds_and_leaves_actors_alive(engine, flag):
    @tg.remote
    class Slow:
        def work(self, started, released):
            started.set()
            released.wait()

    started, called, released, never, actor = flag(), flag(), flag(), flag(), Slow.remote()
    for _ in range(5):
        hold.remote(started, never)
    calls = [actor.work.remote(called, released) for _ in range(5)]
    with ThreadPoolExecutor() as threads:
        threads.submit(hold.remote, started, never).result()
    held = [note.remote(started, "late")]
    held += calls[1:] if engine != "ray" else []  # There, they wait for the one that is running.
    started.wait(), called.wait()
    tg.cancel_all()
    for ref in held:
        with pytest.raises(TaskCancelledError):
            tg.get(ref)
    released.set()
    tg.get([note.remote(started, "next"), actor.__ray_ready__.remote()])
    assert started.lines() == ["set", "next"]
    assert len(called.lines()) == 1 or engine == "ray"  # There, a cancel can come too late.
    with pytest.raises(RuntimeError, match="is for a driver"):
        tg.get(tg.remote(lambda: tg.cancel_all()).remote())


class Busy(Exception):
    pass


@tg.remote(num_cpus=2, retry_exceptions=[Busy])
def refused(log, headers):
    log.set(time.monotonic())
    error = Busy()
    error.headers = headers
    raise error


def pauses(log):
    return [later - earlier for earlier, later in itertools.pairwise(map(float, log.lines()))]


def test_the_pause_before_a_retry_doubles_and_is_at_least_what_the_error_asks(flag):
    plain, asking, task = flag(), flag(), refused.options(retry_backoff_s=0.05)
    for ref in task.remote(plain, {}), task.remote(asking, {"Retry-After": "0.3"}):
        with pytest.raises(Busy):
            tg.get(ref)
    assert all(a >= b for a, b in zip(pauses(plain), [0.05, 0.1, 0.2], strict=True))
    assert min(pauses(asking)) >= 0.29


def test_a_task_that_pauses_holds_no_cpu_and_can_be_cancelled(flag):
    log = flag()
    ref = refused.options(retry_backoff_s=600).remote(log, {})
    log.wait()
    for _ in range(3):
        tg.get(note.remote(log, "other"), timeout=60)
    tg.cancel(ref)
    with pytest.raises(TaskCancelledError):
        tg.get(ref, timeout=60)
    assert len(log.lines()) == 4


def test_bad_priorities_and_pauses_are_refused():
    with pytest.raises(TypeError, match="priority must be a whole number"):
        note.options(priority="high")
    with pytest.raises(ValueError, match="retry_backoff_s must be 0, or from"):
        note.options(retry_backoff_s=-1)
