"""Stacks, breakpoints, tracebacks and the lines that a driver prints when things go wrong."""

import asyncio
import ctypes
import importlib
import json
import linecache
import logging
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
from prometheus_client.parser import text_string_to_metric_families

import tidegate
import tidegate.state
from tests.support import MIB, eventually, needs_module, printed
from tidegate.cli.main import main
from tidegate.debugging import screen, sockets
from tidegate.engine import current
from tidegate.exceptions import (
    ActorDiedError,
    OutOfMemoryError,
    TaskCancelledError,
    TaskTimeoutError,
)
from tidegate.observe.metrics import exposition


def run(*arguments, typed="", status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), input=typed)
    assert result.exit_code == status, result.output
    return result.output


def stops(count=1):
    def enough():
        found = list(sockets.waiting(current.engine.debug_folder).values())
        return len(found) >= count and found

    return eventually(enough)


def listed_stops():
    """The command runs in the driver, whose own notices may come among its lines."""
    lines = run("debug", "--list").splitlines()
    return [line for line in lines if not line.startswith("(tidegate)")]


def holding(text, read):
    return eventually(lambda: (found := read()) and text in found and found)


def explained(ref):
    """Ray lists a task a moment late."""
    try:
        return tidegate.explain(ref)
    except ValueError:
        return ""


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
    eventually(lambda: all(" pid " in explained(ref) for ref in refs))
    assert not any("cancelled" in tidegate.explain(ref) for ref in refs)
    for ref in refs:
        tidegate.cancel(ref)
        holding("was cancelled", lambda ref=ref: tidegate.explain(ref))
    assert "Deaf is in deaf()" in tidegate.explain(refs[1])
    release.set()
    tidegate.wait(refs, num_returns=2)


# Breakpoints


def doubled(number):
    breakpoint()
    number *= 2
    return number


def test_breakpoint_gives_a_prompt_and_the_driver_says_how(capfd):
    left_by_ray = {"env_vars": {"PYTHONBREAKPOINT": "ray.util.rpdb._driver_set_trace"}}
    ref = tidegate.remote(runtime_env=left_by_ray)(doubled).remote(4)
    (stop,) = stops()
    said = printed(capfd, f"for: tidegate debug {stop.pid} --address")
    assert f"Task doubled (pid {stop.pid}) is at a breakpoint in doubled at {__file__}:" in said
    assert stat.S_IMODE(os.stat(current.engine.debug_folder).st_mode) == 0o700
    assert stop.description in run("debug", 1, status=1)
    assert f"waits for `tidegate debug {stop.pid}`" in run("explain")
    holding(stop.description, lambda: explained(ref))
    assert "breakpoint" not in tidegate.explain("workers")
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
    assert listed_stops() == [first.description, second.description]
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
    assert listed_stops() == ["Nothing waits."]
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
    said = printed(capfd, "starts again (restart 1). Its state is gone")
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


# Logging


@pytest.fixture
def root_logger():
    """As a new program has it, and afterwards as it was."""
    root, loggers = logging.getLogger(), set(logging.root.manager.loggerDict)
    level, handlers = root.level, root.handlers[:]
    yield root
    root.handlers[:] = handlers
    root.setLevel(level)
    for name in set(logging.root.manager.loggerDict) - loggers:
        if name.startswith("mine"):
            del logging.root.manager.loggerDict[name]


def test_workers_log_as_the_driver_does_also_after_a_change(root_logger, capfd, monkeypatch):
    monkeypatch.setattr(sys, "stdout", sys.__stdout__)

    @tidegate.remote
    def speak(word):
        logging.getLogger("mine").debug("%s at debug", word)
        logging.getLogger("mine.quiet").warning("%s from the quiet one", word)
        logging.getLogger("mine.own").info("%s by itself", word)
        logging.info("%s at info", word)

    @tidegate.remote
    class Particular:
        def speak(self):
            logging.basicConfig(format="its own way: %(message)s")
            logging.info("actor")

    class Shouting(logging.Formatter):
        def format(self, record):
            return record.getMessage().upper()

    root_logger.handlers.clear()
    logging.basicConfig(level=logging.INFO, format="[%(levelname)s] %(message)s")
    logging.getLogger("mine.quiet").setLevel(logging.ERROR)
    own, handler = logging.getLogger("mine.own"), logging.StreamHandler(sys.stdout)
    handler.setFormatter(Shouting())
    own.addHandler(handler)
    own.propagate = False
    tidegate.get(speak.remote("first"))
    logging.getLogger("mine").setLevel(logging.DEBUG)
    tidegate.get([speak.remote("second"), Particular.remote().speak.remote()])
    texts = "[INFO] first at info", "[DEBUG] second at debug", "FIRST BY ITSELF", "own way: actor"
    said = printed(capfd, *texts, "[INFO] second at info")
    for text in ("first at debug", "the quiet one", "by itself", "[INFO] actor"):
        assert text not in said
    assert said.count("first at info") == 1


# Progress bars


def test_tqdm_bars_go_to_the_screen_and_only_their_end_is_printed(capfd, flag, monkeypatch):
    needs_module("tqdm")
    shown, release = [], flag()
    monkeypatch.setattr(screen, "show", lambda source, lines: shown.append(lines))

    @tidegate.remote
    def work():
        from tqdm import tqdm, trange

        for outer in trange(2, desc="outer", mininterval=0):
            for inner in trange(3, desc="inner", mininterval=0, leave=False):
                if (outer, inner) == (1, 2):
                    tqdm.write("between")
                    release.wait()

    ref = work.remote()
    pattern = r"\(work pid=\d+\) outer: .* 1/2 .*\n\(work pid=\d+\) inner: .* 2/3 "
    eventually(lambda: shown and re.match(pattern, "\n".join(shown[-1])))
    release.set()
    tidegate.get(ref)
    eventually(lambda: shown[-1] == [])
    said = printed(capfd, "between", "2/2")
    assert (said.count("outer"), said.count("inner"), said.count("\r")) == (1, 0, 0)


# Metrics


def test_metrics_of_all_processes_add_up(engine):
    module = "ray.util.metrics" if engine == "ray" else "tidegate.compat._ray.metrics"

    def record(value):
        metrics = importlib.import_module(module)
        seen = metrics.Counter("seen", "How many.", ("kind",)).set_default_tags({"kind": 'a"\n'})
        seen.inc(2)
        metrics.Histogram("took", boundaries=[1, 10]).observe(value)
        return metrics

    task = tidegate.remote(lambda value: bool(record(value)))
    tidegate.get([task.remote(value) for value in (1, 5, 50)])
    gauge = record(0.5).Gauge("depth")
    gauge.set(3)
    gauge.set(-7)

    def scraped():
        text = exposition(tidegate.state.snapshot("nodes"), current.engine.read_metrics()).decode()
        families = text_string_to_metric_families(text)
        samples = (each for family in families for each in family.samples)
        return {(s.name, *s.labels.values()): s.value for s in samples if s.name[:4] == "ray_"}

    expected = {
        ("ray_seen_total", 'a"\n'): 8,
        ("ray_depth",): -7,
        ("ray_took_bucket", "1.0"): 2,
        ("ray_took_bucket", "10.0"): 3,
        ("ray_took_bucket", "+Inf"): 4,
        ("ray_took_count",): 4,
        ("ray_took_sum",): 56.5,
    }
    eventually(lambda: scraped() == expected)


def test_each_record_reaches_the_drivers_file_once(tmp_path):
    log, handler = logging.getLogger("to_a_file"), logging.FileHandler(tmp_path / "job.log")
    handler.setFormatter(logging.Formatter("%(levelname)s %(message)s %(item)s"))
    handler.setLevel(logging.INFO)

    def work(number):
        log.debug("hidden", extra={"item": number})
        try:
            log.info("%d%% of it", 50, extra={"item": 1 // number})
        except ZeroDivisionError:
            log.exception("failed", extra={"item": number})

    task = tidegate.remote(work)
    tidegate.get(task.remote(1)), list(tidegate.imap(work, [1]))
    log.setLevel(logging.DEBUG)
    log.addHandler(handler)
    try:
        list(tidegate.imap(work, [0])), tidegate.get(task.remote(1))
        read = (tmp_path / "job.log").read_text
        eventually(lambda: "ZeroDivisionError" in read() and "INFO" in read())
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)
        handler.close()
    records = sorted(line for line in read().splitlines() if line.split()[0].isupper())
    assert records == ["ERROR failed 0", "INFO 50% of it 1"]
