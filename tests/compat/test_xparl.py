from pathlib import Path

import pytest

from tests.support import command


@pytest.fixture
def master():
    command("xparl", "start", "--port", 8010, "--cpu_num", 1, "--log_server_port_range", "1-2")
    yield "localhost:8010"
    command("xparl", "stop")


def test_client_over_its_limit_frees_the_cpu_and_harms_nobody(run):
    assert run(Path(__file__).parent / "programs/xparl_memory.py").stdout.splitlines() == [
        "1 1",
        "1 ([1], 0)",
        "([0], 1)",
        "([0, 1], 0)",
        "True ([0, 0], 1)",
        "0 1",
    ]


def test_commands_add_workers_and_count_them(master):
    command("xparl", "connect", "--address", "127.0.0.1:8010", "--cpu_num", 2, "--gpu", "3,5")
    assert "0 used cpus, 3 vacant cpus, 0 used gpus, 2 vacant gpus" in command("xparl", "status")


def test_instances_look_local(run, master, tmp_path):
    (tmp_path / "settings.txt").write_text("gamma")
    done = run("""
        import os, threading, numpy as np, parl, pytest
        from parl.remote import exceptions
        from parl.utils import logger

        class Base:
            def __init__(self):
                self.steps = 0

        @parl.remote_class
        class Inner:
            def pid(self):
                return os.getpid()

        @parl.remote_class
        class Env(Base):
            SCALE = 2

            def __init__(self, name):
                super(Env, self).__init__()
                self.name = name + open("settings.txt").read()

            def step(self, array):
                array *= Env.SCALE
                self.steps += 1
                return array

            def run(self, function):
                return function()

        with pytest.raises(AssertionError, match="parl.connect"):
            Env("early")
        with pytest.raises(ValueError, match="no file here matches"):
            parl.connect("localhost:8010", distributed_files=["*.none"])
        parl.connect("localhost:8010", distributed_files=["*.txt"])
        env = Env(name="alpha-")
        result = env.step(np.ones(100_000))
        result += 1
        env.steps += 10
        assert (result[0], env.steps, env.name, env.SCALE) == (3, 11, "alpha-gamma", 2)
        assert isinstance(env, Env) and parl.remote.client.get_global_client().actor_num == 1
        assert env.run(lambda: Inner().pid() == os.getpid())
        for call, error in [
            (lambda: env.run(lambda: 1 / 0), exceptions.RemoteError),
            (lambda: env.nothing(), exceptions.RemoteAttributeError),
            (lambda: env.run(threading.Lock()), exceptions.RemoteSerializeError),
            (lambda: env.run(lambda: threading.Lock()), exceptions.RemoteSerializeError),
        ]:
            with pytest.raises(error):
                call()

        told = threading.Event()
        import logging
        logging.getLogger("tidegate.xparl").addFilter(lambda record: told.set() or True)
        second = threading.Thread(target=lambda: print(Env("second-").name))
        second.start()
        assert told.wait(60)
        del env, call
        second.join()
        with pytest.raises(exceptions.RemoteError, match="__init__"):
            Env()
        logger.info("the end")
    """)
    assert done.stdout == "second-gamma\n"
    assert "No vacant CPU or GPU for Env" in done.stderr


def test_calls_without_waiting_give_futures(run, master):
    run("""
        import os, time, parl, pytest
        from parl.remote import exceptions

        @parl.remote_class(wait=False)
        class Slow:
            def __init__(self):
                self.calls = 0

            def until(self, path):
                self.calls += 1
                while not os.path.exists(path):
                    time.sleep(0.01)
                return path

        parl.connect("localhost:8010")
        slow = Slow()
        future = slow.until("go")
        assert future.empty()
        for early in (future.get_nowait, lambda: future.get(timeout=0.01)):
            with pytest.raises(exceptions.FutureObjectEmpty):
                early()
        open("go", "w").close()
        assert (slow.calls, future.empty(), future.get()) == (1, False, "go")
        with pytest.raises(exceptions.FutureGetRepeatedlyError):
            future.get()
        with pytest.raises(exceptions.FutureFunctionError, match="missing 1 required"):
            slow.until().get()
        last = slow.until("go")
        slow.destroy()
        assert (last.get(), Slow().until("go").get()) == ("go", "go")
    """)


def test_only_the_remote_parts_of_an_installed_parl_are_replaced(run, tmp_path, monkeypatch):
    package = tmp_path / "site/parl"
    (package / "remote").mkdir(parents=True)
    (package / "__init__.py").write_text("from parl.remote import remote_class, connect")
    (package / "remote/__init__.py").write_text("raise SystemExit('the real one')")
    (package / "utils.py").write_text("WHOSE = 'theirs'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    program = "import parl.utils; print(parl.utils.WHOSE, parl.remote_class.__module__)"
    assert run(program).stdout.startswith("theirs tidegate.")


def test_attribute_hides_a_method_and_a_dead_instance_takes_no_calls(run):
    run("""
        import sys, parl, pytest
        from parl.remote.exceptions import FutureFunctionError
        from parl.remote.master import Master
        from parl.remote.worker import Worker

        class Box:
            def __init__(self):
                self.size, self.leave = 3, self.leave

            def size(self):
                return 0

            def leave(self):
                sys.exit()

        master = Master(port=8011)
        Worker("localhost:8011", 3)
        parl.connect("localhost:8011")
        waiting, eager = (parl.remote_class(wait=wait)(Box)() for wait in (True, False))
        assert (waiting.size, eager.size, master.cpu_num, master.worker_num) == (3, 3, 1, 1)
        with pytest.raises(FutureFunctionError):
            eager.leave().get()
        with pytest.raises(FutureFunctionError, match="exited"):
            eager.leave()
    """)
