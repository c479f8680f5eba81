"""Whatever dies, waiting calls learn of it, and the shared fixture finds nothing left."""

import ctypes
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import tidegate as tg
from tests.support import (
    eventually,
    is_running,
    marked_processes,
    only_process,
    run_script,
    start_script,
)
from tidegate.exceptions import ActorDiedError, OwnerDiedError, RaySystemError, WorkerCrashedError

BUSY_PROGRAM = """
    import subprocess, sys, time
    import tidegate as tg

    @tg.remote
    class Parent:
        def spawn(self):
            subprocess.Popen(["sleep", "300"])
            subprocess.run(["setsid", "--fork", "sleep", "300"])

    tg.init(num_cpus=2, object_store_memory="4MiB")
    parent, spilled = Parent.remote(), [tg.put(bytes(3_000_000)) for _ in range(3)]
    tg.get(parent.spawn.remote())
    running = tg.remote(lambda: time.sleep(300)).remote()
    print("ready", flush=True)
    {ending}
"""


def start_busy(tmp_path, ending):
    program = start_script(tmp_path, BUSY_PROGRAM.format(ending=ending))
    assert program.stdout.readline() == "ready\n"
    return program


@pytest.mark.parametrize(
    ("ending", "status"), [("tg.shutdown()", 0), ("pass", 0), ("1 / 0", 1), ("sys.exit(4)", 4)]
)
def test_driver_that_ends_takes_everything_with_it(tmp_path, ending, status):
    program = start_busy(tmp_path, ending)
    program.communicate(timeout=60)
    assert program.returncode == status
    assert marked_processes() == []
    assert os.listdir(os.environ["TMPDIR"]) == []


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signalled_driver_leaves_nothing(tmp_path, signal_number):
    program = start_busy(tmp_path, "tg.get(running)")
    eventually(lambda: len(marked_processes("sleep")) == 2)
    program.send_signal(signal_number)
    _, err = program.communicate(timeout=60)
    assert program.returncode == -signal_number
    assert err.count("Traceback") == (signal_number == signal.SIGINT)


@pytest.mark.parametrize("start", ["posix_spawn", "fork"])
def test_ctrl_c_that_the_driver_handles_spares_a_head_that_is_starting(tmp_path, start):
    program = f"""
        import os, signal
        import tidegate as tg

        def start_and_interrupt(*args, real=os.{start}, driver=os.getpid(), **kwargs):
            if (pid := real(*args, **kwargs)) and os.getpid() == driver:
                os.killpg(0, signal.SIGINT)
            return pid

        os.{start} = start_and_interrupt
        signal.signal(signal.SIGINT, lambda *_: print("handled"))
        tg.init(preload={start == "fork"})
        look = tg.remote(lambda: (os.getsid(0), signal.pthread_sigmask(signal.SIG_BLOCK, ())))
        session, blocked = tg.get(look.remote())
        print(session == os.getsid(0), blocked)
    """
    done = run_script(tmp_path, program, start_new_session=True)
    assert (done.stdout, done.stderr) == ("handled\nFalse set()\n", "")


@pytest.mark.parametrize("name", ["head", "launch", "node", "fork"])
def test_killed_engine_process_makes_waiting_calls_raise(tmp_path, name):
    program = start_busy(tmp_path, "tg.get(running)")
    victim = only_process(f"tidegate-{name}")
    victim.kill()
    _, err = program.communicate(timeout=60)
    assert "RaySystemError" in err


def test_driver_and_head_killed_together_leave_nothing(tmp_path):
    program = start_busy(tmp_path, "tg.get(running)")
    head = only_process("tidegate-head")
    head.suspend()
    program.kill()
    head.kill()
    program.communicate(timeout=60)
    eventually(lambda: not marked_processes())


def test_every_kind_of_wait_raises_when_the_head_dies(embedded, flag):
    never = flag()

    @tg.remote
    class Stuck:
        def call(self):
            never.wait()

    def stream():
        yield never.wait()

    call, task = Stuck.remote().call.remote(), tg.remote(never.wait).remote()
    future, items = task.future(), tg.remote(stream).remote()
    only_process("tidegate-head").kill()
    for waiting in (lambda: tg.get(call), lambda: tg.wait([task]), future.result, items.__next__):
        with pytest.raises(RaySystemError):
            waiting()
    tg.shutdown()
    assert tg.get(tg.remote(lambda: "again").remote()) == "again"


def test_object_outlives_the_worker_that_put_it(embedded):
    make = tg.remote(lambda: (os.getpid(), tg.put("small"), tg.put(np.ones(500_000))))
    pid, small, large = tg.get(make.remote())
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not is_running(pid))
    assert (tg.get(small), tg.get(large).sum()) == ("small", 500_000)


def test_segfault_is_named_and_takes_the_actors_child(embedded):
    @tg.remote
    class Fragile:
        def spawn(self):
            return subprocess.Popen(["sleep", "300"], start_new_session=True).pid

        def crash(self):
            import resource

            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)

    fragile = Fragile.remote()
    child = tg.get(fragile.spawn.remote())
    with pytest.raises(ActorDiedError, match="SIGSEGV"):
        tg.get(fragile.crash.remote())
    assert not is_running(child)


def test_actor_that_holds_the_gil_is_not_declared_dead(monkeypatch):
    monkeypatch.setenv("TIDEGATE_NODE_TIMEOUT_S", "1")

    @tg.remote
    class Hog:
        def hog(self):
            return ctypes.PyDLL(None).sleep(3)  # PyDLL keeps the GIL.

    assert tg.get(Hog.remote().hog.remote()) == 0


def test_tasks_queued_on_a_dying_worker_lose_no_retry():
    tg.init(num_cpus=1)
    step = tg.remote(max_retries=0)(lambda number: os._exit(1) if number == 700 else number)
    refs = [step.remote(number) for number in range(1000)]
    with pytest.raises(WorkerCrashedError, match="status 1"):
        tg.get(refs.pop(700))
    assert tg.get(refs) == [number for number in range(1000) if number != 700]


def test_tasks_queued_behind_one_that_holds_the_gil_are_taken_back(embedded, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")

    @tg.remote
    def step(number):
        if number == 700:
            ctypes.PyDLL(None).open(bytes(gate), os.O_RDONLY)
        return number

    refs = [step.remote(number) for number in range(1000)]
    stuck = refs.pop(700)
    assert len(tg.get(refs, timeout=60)) == 999
    gate.write_text("")
    assert tg.get(stuck) == 700


def test_one_cpu_serves_tasks_nested_twenty_deep():
    tg.init(num_cpus=1)

    @tg.remote
    def descend(depth):
        return depth and 1 + tg.get(descend.remote(depth - 1))

    assert tg.get(descend.remote(20)) == 20


def test_thread_left_waiting_by_one_task_does_not_stall_the_next():
    tg.init(num_cpus=1)
    never = tg.remote(resources={"absent": 1})(lambda: 0).remote()

    @tg.remote
    def leave_a_thread(refs):
        threading.Thread(target=lambda: tg.get(refs), daemon=True).start()
        eventually(lambda: tg.available_resources().get("CPU"))

    tg.get(leave_a_thread.remote([never]))
    assert (
        tg.get(tg.remote(lambda: tg.get(tg.remote(lambda: 0).remote())).remote(), timeout=30) == 0
    )


def test_actors_beyond_the_limit_on_open_files_wait_with_a_warning(tmp_path):
    done = run_script(
        tmp_path,
        """
        import resource, tidegate as tg
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        Plain = tg.remote(type("Plain", (), {}))
        calls = {(actor := Plain.remote()).__ray_ready__.remote(): actor for _ in range(60)}
        tg.wait(list(calls), num_returns=17)
        while calls:
            tg.kill(calls.pop(tg.wait(list(calls))[0][0]))
        """,
    )
    assert done.stderr.count("limit on open files") == 1
    assert "Traceback" not in done.stderr


def test_unanswered_call_of_a_dead_caller_is_an_error(embedded, flag):
    never = flag()

    @tg.remote
    class Relay:
        def block(self):
            never.wait()

        def call(self, other):
            return [other.block.remote()]

    caller, callee = Relay.remote(), Relay.remote()
    (result,) = tg.get(caller.call.remote(callee))
    tg.kill(caller)
    with pytest.raises(OwnerDiedError):
        tg.get(result)


def test_interrupts_at_any_moment_leave_the_session_working(tmp_path):
    """As under IPython, which goes on after a KeyboardInterrupt."""
    done = run_script(
        tmp_path,
        """
        import random, signal
        import tidegate as tg

        @tg.remote
        class Echo:
            def echo(self, value):
                return value

            def box(self, value):
                return [tg.put(value)]

        armed = False
        def interrupt(*_):
            global armed
            if armed:
                armed = False
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        signal.signal(signal.SIGINT, interrupt)
        same, echo, rng, interrupts = tg.remote(lambda x: x), Echo.remote(), random.Random(0), 0
        count = tg.remote(lambda: (yield from range(20)))
        for _ in range(400):
            items, boxes = count.remote(), [echo.box.remote(i) for i in range(5)]
            refs = [f.remote(i) for i in range(40) for f in (same, echo.echo)]
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 3e-4))
                tg.get(refs)
                armed = False
            except KeyboardInterrupt:
                interrupts += 1
            assert tg.get(refs, timeout=30) == [i for i in range(40) for _ in "ab"]
            assert tg.get(list(items)) == list(range(20))
            assert tg.get([box[0] for box in tg.get(boxes, timeout=30)]) == list(range(5))
        print(interrupts)
        """,
    )
    assert int(done.stdout) > 20


def test_ctrl_c_is_not_lost_in_the_finalizers_of_references(tmp_path):
    program = """
        import os, signal, sys, time
        import tidegate as tg

        def interrupt_a_finalizer(frame, event, _):
            if event == "call" and frame.f_code.co_name == "__del__":
                sys.setprofile(None)
                os.kill(os.getpid(), signal.SIGINT)

        ref = tg.put(1)
        try:
            sys.setprofile(interrupt_a_finalizer)
            del ref
            time.sleep(60)
        except KeyboardInterrupt:
            print("interrupted")
    """
    done = run_script(tmp_path, program)
    assert (done.stdout, done.stderr) == ("interrupted\n", "")


def test_ipython_goes_on_after_ctrl_c(flag, tmp_path):
    started = flag()
    shell = subprocess.Popen(
        [sys.executable, "-m", "IPython", "--simple-prompt", f"--ipython-dir={tmp_path}"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    slow = f"lambda: (open({started.path!r}, 'w').write('x'), time.sleep(300))"
    shell.stdin.write(
        f"import time, tidegate as tg; tg.init(num_cpus=2)\ntg.get(tg.remote({slow}).remote())\n"
    )
    shell.stdin.flush()
    started.wait()
    shell.send_signal(signal.SIGINT)
    out, _ = shell.communicate("print('answer', tg.get(tg.remote(lambda: 6 * 7).remote()))\n", 60)
    assert "KeyboardInterrupt" in out
    assert "answer 42" in out
