"""Stacks, breakpoints, tracebacks and the lines that a driver prints when things go wrong."""

import asyncio
import ctypes
import json
import linecache
import os
import re
import signal
import socket
import stat
import subprocess
import sys
import time
import traceback

import pytest
from click.testing import CliRunner

import tidegate
from tests.support import MIB, eventually, printed
from tidegate.cli.main import main
from tidegate.debugging import sockets
from tidegate.engine import current
from tidegate.exceptions import (
    ActorDiedError,
    OutOfMemoryError,
    TaskCancelledError,
    TaskTimeoutError,
)


def run(*arguments, typed="", status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), input=typed)
    assert result.exit_code == status, result.output
    return result.output


def stops(count=1):
    def enough():
        found = list(sockets.waiting(current.engine.debug_folder).values())
        return len(found) >= count and found

    return eventually(enough)


def holding(text, read):
    return eventually(lambda: (found := read()) and text in found and found)


# Stacks


def test_stack_shows_users_frames_and_disturbs_no_system_call(flag, tmp_path):
    started, fifo = flag(), tmp_path / "fifo"
    os.mkfifo(fifo)

    def poll_with_the_gil():
        entry = (ctypes.c_int * 2)(os.open(fifo, os.O_RDWR), 1)
        started.set(os.getpid())
        return ctypes.PyDLL(None).poll(entry, 1, 60_000)  # A signal would make this -1.

    @tidegate.remote
    def stuck():
        return poll_with_the_gil()

    ref = stuck.remote()
    (pid,) = started.wait()
    text = holding("Task stuck", lambda: "GIL" in (text := run("stack")) and text)
    assert f"pid {pid}, in C code that holds the GIL" in text
    assert "return poll_with_the_gil()" in text
    (process,) = json.loads(run("stack", pid, "--json"))
    (stack,) = process["stacks"]
    assert [frame["function"] for frame in stack["frames"]] == ["stuck", "poll_with_the_gil"]
    fifo.write_text("x")
    assert tidegate.get(ref) == 1
    assert "No running task or actor is nobody" in run("stack", "nobody", status=1)


def test_stack_and_explain_name_an_actors_calls(flag):
    started = flag()

    @tidegate.remote(max_restarts=1)
    class Gate:
        def __init__(self):
            self.opened = asyncio.Event()

        async def wait_here(self):
            started.set()
            await self.opened.wait()

        async def open(self):
            self.opened.set()

        async def pid(self):
            return os.getpid()

    gate = Gate.remote()
    os.kill(first := tidegate.get(gate.pid.remote()), signal.SIGKILL)
    assert tidegate.get(gate.pid.options(max_task_retries=-1).remote()) != first
    assert "restarted once" in holding("Actor Gate is idle.", lambda: tidegate.explain(gate))
    refs = [gate.wait_here.remote() for _ in range(3)]
    started.wait(3)
    assert "await self.opened.wait()" in holding("3 threads", lambda: run("stack", "Gate"))
    said = tidegate.explain(gate)
    assert re.search(r"Gate is in wait_here\(\) at \S+test_debugging.py:\d+ \(3 calls\)", said)
    tidegate.get([gate.open.remote(), *refs])


@pytest.mark.not_on_ray
def test_explain_tells_of_a_cancel_that_has_not_worked(flag):
    started, release = flag(), flag()

    def deaf(self=None):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        started.set()
        while not release.lines():
            try:
                release.wait()
            except KeyboardInterrupt:
                pass
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])

    actor = tidegate.remote(type("Deaf", (), {"deaf": deaf})).remote()
    refs = [tidegate.remote(deaf).remote(), actor.deaf.remote()]
    started.wait(2)
    assert not any("cancelled" in tidegate.explain(ref) for ref in refs)
    for ref in refs:
        tidegate.cancel(ref)
        assert "was cancelled" in tidegate.explain(ref)
    assert "Deaf is in deaf()" in tidegate.explain(refs[1])
    release.set()
    tidegate.wait(refs, num_returns=2)


# Breakpoints


def doubled(number):
    breakpoint()
    number *= 2
    return number


def test_breakpoint_gives_a_prompt_and_the_driver_says_how(capfd):
    ref = tidegate.remote(doubled).remote(4)
    (stop,) = stops()
    said = printed(capfd, f"for: tidegate debug {stop.pid} --address")
    assert f"Task doubled (pid {stop.pid}) is at a breakpoint in doubled at {__file__}:" in said
    assert stat.S_IMODE(os.stat(current.engine.debug_folder).st_mode) == 0o700
    assert stop.description in run("debug", 1, status=1)
    output = run("debug", typed="where\np number + 100\n!number = 10\ncontinue\n")
    assert "104" in output
    assert "worker/tasks.py" not in output
    assert tidegate.get(ref) == 20
    assert "Nothing on this host waits" in run("debug", status=1)


def test_post_mortem_shows_the_locals_and_the_error_still_arrives(engine):
    variable = "RAY_DEBUG_POST_MORTEM" if engine == "ray" else "TIDEGATE_POST_MORTEM"

    @tidegate.remote(runtime_env={"env_vars": {variable: "1", "PYTHONBREAKPOINT": "0"}})
    class Divider:
        def divide(self, by):
            breakpoint()
            return 1 / by

    ref = (divider := Divider.remote()).divide.remote(0)
    assert "raised ZeroDivisionError: division by zero, in " in stops()[0].description
    assert "'by is 0'" in run("debug", typed="p f'by is {by}'\nquit\n")
    with pytest.raises(ZeroDivisionError):
        tidegate.get(ref)
    assert tidegate.get(divider.divide.remote(2)) == 0.5


@pytest.mark.not_on_ray
def test_each_way_out_of_a_debugger_leaves_the_worker_fit():
    task = tidegate.remote(doubled)
    refs = [task.remote(1), task.remote(2)]
    first, second = stops(2)
    assert run("debug", "--list").count("is at a breakpoint") == 2
    assert "Still waiting for a debugger: 1." in run("debug", second.pid, typed="next\n" * 9)
    line = doubled.__code__.co_firstlineno + 3
    run("debug", first.pid, typed=f"break {line}\n")  # The input ends, as with Ctrl-D.
    assert tidegate.get(refs) == [2, 4]

    ref = task.remote(3)
    stops()
    assert "'again'" in run("debug", typed=f"break {line}\ncontinue\np 'again'\ncontinue\n")
    assert tidegate.get(ref) == 6

    ref = task.remote(4)
    stops()
    run("debug", typed="quit\n")
    with pytest.raises(Exception, match="BdbQuit"):
        tidegate.get(ref)

    ref = task.remote(5)
    stops()
    tidegate.cancel(ref)
    with pytest.raises(TaskCancelledError):
        tidegate.get(ref)
    assert run("debug", "--list") == "Nothing waits.\n"
    assert tidegate.get([tidegate.remote(sys.gettrace).remote() for _ in range(4)]) == [None] * 4


@pytest.mark.not_on_ray
def test_ctrl_c_keeps_the_prompt_and_a_killed_debugger_lets_go():
    @tidegate.remote
    def in_a_loop():
        import pdb

        for _ in range(2):
            pdb.set_trace()
        return "done"

    ref = in_a_loop.remote()
    stops()
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-m", "tidegate", "debug"]
    with ours, theirs, subprocess.Popen(command, stdin=theirs, stdout=theirs) as debugger:

        def prompt():
            text = b""
            while not text.endswith(b"(Pdb) "):
                text += ours.recv(1)
            return text.decode()

        ours.settimeout(30)
        prompt()
        ours.sendall(b"continue\n")
        assert "is at a breakpoint" in prompt()
        with open(f"/proc/{debugger.pid}/stat") as file:  # Until it sleeps in its read.
            eventually(lambda: file.seek(0) or file.read().split()[2] == "S")
        debugger.send_signal(signal.SIGINT)
        prompt()
        ours.sendall(b"p _\n")
        assert re.match(r"[01]\n", prompt())
        debugger.kill()
    assert tidegate.get(ref) == "done"


@pytest.mark.not_on_ray
def test_time_at_a_breakpoint_is_not_the_tasks(flag):
    went_on = flag()

    @tidegate.remote(timeout_s=1)
    def slow():
        breakpoint()
        went_on.set()
        time.sleep(60)

    ref = slow.remote()
    stops()
    assert not tidegate.wait([ref], timeout=1.2)[0]
    run("debug", typed="continue\n")
    with pytest.raises(TaskTimeoutError):
        tidegate.get(ref)
    assert went_on.lines()


# Tracebacks


def test_traceback_has_only_users_frames_with_a_cells_source(monkeypatch):
    source = "def inner():\n    return {}['key']\ndef outer(f):\n    return get(f.remote())\n"
    name, cell = "<ipython-input-1-abc>", {"__name__": "cell", "get": tidegate.get}
    monkeypatch.setitem(linecache.cache, name, (len(source), None, source.splitlines(True), name))
    exec(compile(source, name, "exec"), cell)
    with pytest.raises(KeyError) as caught:
        tidegate.get(tidegate.remote(cell["outer"]).remote(tidegate.remote(cell["inner"])))
    text = "".join(traceback.format_exception(caught.value))
    assert re.findall(r'File "(.*)", line', text) == [__file__, name, name]
    assert "return {}['key']" in text
    assert "return get(f.remote())" in text


# Incidents


def test_retries_print_one_line_and_then_a_sum(capfd, engine):
    def flaky(self=None):
        raise ValueError("no luck")

    actor = tidegate.remote(type("Flaky", (), {"flaky": flaky})).remote()
    for ref in (
        tidegate.remote(max_retries=4, retry_exceptions=True)(flaky).remote(),
        actor.flaky.options(max_task_retries=2, retry_exceptions=True).remote(),
    ):
        with pytest.raises(ValueError, match="no luck"):
            tidegate.get(ref)
    del actor, ref
    tidegate.shutdown()
    tidegate.init(engine=engine)
    line = "runs again, after it raised ValueError: no luck"
    said = printed(capfd, f"(tidegate) Task flaky {line}", f"(tidegate) Call Flaky.flaky {line}")
    assert re.search(rf"3 more times in \d+ s, the last: Task flaky {line}", said)
    assert re.search(rf"Once more in \d+ s: Call Flaky.flaky {line}", said)
    assert said.count(line) == 4


def test_memory_kill_and_restart_are_printed(capfd):
    @tidegate.remote(max_memory="200MiB", max_restarts=1)
    class Grower:
        def grow(self):
            self.held = b"x" * (300 * MIB)
            time.sleep(60)

    grower = Grower.remote()
    with pytest.raises(OutOfMemoryError):
        tidegate.get(grower.grow.remote())
    said = printed(capfd, "starts again (restart 1).")
    assert re.search(r"\(tidegate\) Actor Grower .* over its max_memory of 200 MiB, in grow", said)


@pytest.mark.not_on_ray
def test_calls_to_a_dead_actor_print_two_messages(capfd, engine):
    actor = tidegate.remote(type("Doomed", (), {"die": lambda self: os._exit(1)})).remote()
    with pytest.raises(ActorDiedError):
        tidegate.get(actor.die.remote())
    for _ in range(500):
        actor.die.remote()
    tidegate.shutdown()
    tidegate.init(engine=engine)
    said = printed(capfd, "499 more times")
    assert len(said.strip().splitlines()) == 3
