"""What one run of a program leaves for the next."""

import os
import subprocess
import sys

import pytest

from tests.support import needs_ray, run_script, start_script, write_script

PROGRAM = """
import dataclasses, os, sys
import tidegate as tg

STEP = 1

@dataclasses.dataclass
class Total:
    value: int

@tg.remote(checkpoint_dir="kept")
class Counter:
    def __init__(self, start, peer=None):
        self.total, self.peer, self.friend = Total(start), peer, None

    def add(self, times=1):
        assert isinstance(self.total, Total)
        self.total.value += STEP * times
        return self.total.value

    def meet(self, friend):
        self.friend = friend

    def ask(self, whom):
        return tg.get(getattr(self, whom).add.remote(0))

def say(*calls):
    try:
        print(tg.get(list(calls)), flush=True)
    except tg.exceptions.RayError as error:
        print(error, flush=True)
"""
ONE = f"{PROGRAM}\ncounter = Counter.remote(0)\nsay(counter.add.remote())\n"


@pytest.fixture
def run(tmp_path):
    return lambda source, **env: run_script(tmp_path, source, cwd=tmp_path, env=os.environ | env)


@pytest.mark.parametrize("engine", ["inline", pytest.param("ray", marks=pytest.mark.slow)])
def test_a_new_run_on_any_engine_gives_each_actor_its_own_state(run, engine):
    if engine == "ray":
        needs_ray()
    program = f"""{PROGRAM}
tg.init(num_cpus=1)
first, second, other = Counter.remote(0), Counter.remote(0), Counter.remote(100)
timed = Counter.options(checkpoint_every_s=3600).remote(1000, peer=other)
say(first.add.remote(1), second.add.remote(5), other.add.remote(), timed.add.remote())
say(timed.ask.remote("peer"))
"""
    assert run(program).stdout == "[1, 5, 101, 1001]\n[101]\n"
    assert run(program, TIDEGATE_ENGINE=engine).stdout == "[2, 10, 102, 1002]\n[102]\n"
    last = run(program)
    assert (last.stdout, last.stderr) == ("[3, 15, 103, 1003]\n[103]\n", "")


def test_an_edited_class_is_refused_unless_it_has_a_version(run, tmp_path):
    assert run(ONE).stdout == "[1]\n"
    assert "has the state of other code" in run(ONE.replace("STEP = 1", "STEP = 2")).stdout
    assert run(f"# A comment.\n{ONE}").stdout == "[2]\n"
    versioned = ONE.replace("class Counter:", "class Counter:\n    checkpoint_version = 1")
    versioned = versioned.replace('"kept"', '"other"')
    assert run(versioned).stdout == "[1]\n"
    assert run(versioned.replace("STEP = 1", "STEP = 10")).stdout == "[11]\n"
    assert "other code" in run(versioned.replace("version = 1", "version = 2")).stdout


def test_a_second_program_is_refused_while_the_first_has_the_state(run, tmp_path):
    first = start_script(tmp_path, f"{ONE}input()\nsay(counter.add.remote())", cwd=tmp_path)
    assert first.stdout.readline() == "[1]\n"
    assert "Another actor is using" in run(ONE).stdout
    assert first.communicate("\n")[0] == "[2]\n"


def test_alike_actors_that_tasks_start_need_names(run):
    program = f"""{PROGRAM}
task = tg.remote(lambda name: tg.get(Counter.options(name=name).remote(0).add.remote()))
for name in ("a", "b", None, None):
    say(task.remote(name))
"""
    out = run(program).stdout
    assert out.startswith("[1]\n[1]\n[1]\n") and "another actor of this run" in out


def test_a_handle_from_an_earlier_run_says_so(run):
    program = f"{PROGRAM}\na, b = Counter.remote(0), Counter.remote(7)\n"
    assert "7]" in run(f"{program}say(a.meet.remote(b), a.ask.remote('friend'))").stdout
    assert "saved in an earlier run" in run(f"{program}say(a.ask.remote('friend'))").stdout


def test_a_torn_save_falls_back_to_the_one_before_and_says_so(run, tmp_path):
    assert run(f"{ONE}say(counter.add.remote())").stdout == "[1]\n[2]\n"
    (log,) = tmp_path.glob("kept/*/*.log")
    os.truncate(log, log.stat().st_size - 5)
    again = run(ONE)
    assert again.stdout == "[2]\n" and "goes on from an earlier save" in again.stderr
    for log in tmp_path.glob("kept/*/*.log"):
        os.truncate(log, 0)
    again = run(ONE)
    assert again.stdout == "[1]\n" and "starts anew" in again.stderr


def test_a_killed_program_says_what_it_lost_and_a_full_disk_undoes_the_call(run, tmp_path):
    timed = ONE.replace('"kept"', '"kept", checkpoint_every_s=3600')
    script = write_script(tmp_path, f"{timed}say(counter.add.remote())\nos.kill(os.getpid(), 9)")
    subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True)
    again = run(timed)
    assert again.stdout == "[1]\n" and "has lost the 2 calls since" in again.stderr
    program = f"""{ONE}
import resource
def limit(_, size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, -1))
def grow(counter):
    counter.add()
    counter.friend = bytes(100_000)
say(counter.__ray_call__.remote(limit, 50_000), counter.__ray_call__.remote(grow))
say(counter.add.remote())
"""
    out = run(program).stdout
    assert "this call is undone" in out and "File too large" in out and out.endswith("[3]\n")


def test_a_run_counts_as_progress_for_a_submitted_job(run, tmp_path):
    for number, marks in enumerate([["kept"], ["kept", "resumed"]]):
        run(ONE, TIDEGATE_PROGRESS_FILE=str(tmp_path / f"run{number}"))
        assert sorted(path.suffix[1:] for path in tmp_path.glob(f"run{number}.*")) == marks


def test_the_order_of_keywords_does_not_swap_handles(run):
    program = f"""{PROGRAM}
@tg.remote(checkpoint_dir="kept")
class Pipe:
    def __init__(self, source, sink):
        self.ends, self.count = (source, sink), 0

    def ask(self):
        self.count += 1
        return self.count, tg.get([end.add.remote(0) for end in self.ends])

a, b = Counter.remote(1), Counter.remote(2)
"""
    assert (
        run(f"{program}say(Pipe.remote(source=a, sink=b).ask.remote())").stdout == "[(1, [1, 2])]\n"
    )
    assert (
        run(f"{program}say(Pipe.remote(sink=b, source=a).ask.remote())").stdout == "[(2, [1, 2])]\n"
    )


def test_a_name_in_another_namespace_does_not_get_the_state(run):
    def counted(namespace, /, **options):
        return run(f"""{PROGRAM}
tg.init(num_cpus=1, namespace={namespace!r})
say(Counter.options(name="total", **{options}).remote(0).add.remote())
""").stdout

    assert [counted("test"), counted("test")] == ["[1]\n", "[2]\n"]
    assert "in the namespace 'test'" in counted("live")
    assert [counted("live", namespace="live"), counted("test")] == ["[1]\n", "[3]\n"]


@pytest.mark.parametrize(
    "engine", ["embedded", "inline", pytest.param("ray", marks=pytest.mark.slow)]
)
def test_a_name_without_a_namespace_has_one_state_in_all_runs(run, engine):
    if engine == "ray":
        needs_ray()
    program = (
        f"{PROGRAM}\ntg.init(num_cpus=1)\nsay(Counter.options(name='a').remote(0).add.remote())"
    )
    assert [run(program, TIDEGATE_ENGINE=engine).stdout for _ in range(2)] == ["[1]\n", "[2]\n"]


def test_an_edit_to_code_that_an_argument_uses_is_refused(run):
    program = f"""{PROGRAM}
RATE = 1
counter = Counter.remote(0, lambda: RATE)
say(counter.add.remote(), counter.__ray_call__.remote(lambda self: self.peer()))
"""
    assert [run(program).stdout for _ in range(2)] == ["[1, 1]\n", "[2, 1]\n"]
    assert "has the state of other code" in run(program.replace("RATE = 1", "RATE = 5")).stdout


REPLIES = """
import asyncio, time
import tidegate as tg

class Plain:
    def __init__(self):
        self.seen = []

    def steps(self):
        for number in range(2):
            self.seen.append(number)
            yield self.seen
        raise KeyError("at the end")

class Async(Plain):
    async def steps(self):
        for item in super().steps():
            yield item

    async def follow(self):
        while not self.seen:
            await asyncio.sleep(0.01)
        self.seen.append("later")

    async def lead(self):
        self.seen.append("first")
        return self.seen

    async def add(self, number):
        self.seen.append(number)
        return SlowToSend(), self.seen

class SlowToSend:
    def __reduce__(self):
        time.sleep(0.05)
        return int, ()

def start(cls):
    return tg.remote(cls).options(checkpoint_dir="kept").remote()

tg.init(num_cpus=1)
for cls in Plain, Async:
    actor = start(cls)
    for item in actor.steps.remote():
        try:
            print(tg.get(item))
        except KeyError as error:
            print(error.cause)
actor = start(Async)
actor.follow.remote()
print(tg.get(actor.lead.remote()))
actor = start(Async)
print(sorted(len(seen) for _, seen in tg.get([actor.add.remote(n) for n in range(4)])))
"""


@pytest.mark.parametrize(
    "engine", ["embedded", "inline", pytest.param("ray", marks=pytest.mark.slow)]
)
def test_items_and_replies_show_nothing_of_later_calls(run, engine):
    if engine == "ray":
        needs_ray()
    expected = "[0]\n[0, 1]\n'at the end'\n" * 2 + "['first']\n[1, 2, 3, 4]\n"
    assert run(REPLIES, TIDEGATE_ENGINE=engine).stdout == expected


def test_all_calls_fail_if_one_can_be_neither_saved_nor_undone(run):
    program = """
import asyncio, threading
import tidegate as tg

@tg.remote(checkpoint_dir="kept")
class Brittle:
    def __init__(self):
        self.kept = None

    def __setstate__(self, state):
        raise RuntimeError("no way back")

    async def follow(self):
        while self.kept is None:
            await asyncio.sleep(0.01)
        self.kept = threading.Lock()

    async def keep(self, value):
        self.kept = value

def say(call):
    try:
        tg.get(call, timeout=10)
    except tg.exceptions.RayError as error:
        print("no way back" in str(error))

actor = Brittle.remote()
for call in actor.follow.remote(), actor.keep.remote(1):
    say(call)
say(actor.keep.remote(2))
"""
    assert run(program).stdout == "True\n" * 3
