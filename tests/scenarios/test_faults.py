"""A fault of ours, or of the machine's set-up, gets a recovery or a message that names it."""

import os
import resource
import shutil

import psutil
import pytest

import tidegate as tg
from tests.support import (
    MIB,
    command,
    eventually,
    is_running,
    marked_processes,
    only_process,
    run_script,
    write_script,
)
from tidegate.cluster_utils import Cluster
from tidegate.embedded.transport import folder, log


def start_cluster():
    out = command("start", "--head", "--port", "7001", "--num-cpus", "1")
    path = folder.log_path(folder.find("localhost:7001"))
    assert f"Its log is {path}." in out
    return path


def read(path):
    with open(path) as file:
        return file.read()


def plant(monkeypatch, tmp_path, source):
    """Have the engine's processes run `source` as they start."""
    write_script(tmp_path, source, "sitecustomize.py")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


def test_log_has_deaths_is_bounded_and_goes_with_a_clean_stop():
    path = start_cluster()
    with tg.init("localhost:7001"), pytest.raises(tg.exceptions.WorkerCrashedError):
        tg.get(tg.remote(max_retries=0, name="doomed")(lambda: os._exit(3)).remote())
    eventually(lambda: "death: Task doomed" in read(path))
    eventually(lambda: " exit: " in read(path))  # The driver's end, which is the head's last line.
    head = only_process("tidegate-head")
    head.suspend()  # Or it may trim the log in the middle of this one huge write.
    eventually(lambda: head.status() == psutil.STATUS_STOPPED)
    with open(path, "a") as file:
        file.write("noise\n" * MIB + "last\n")
    head.resume()
    eventually(lambda: os.path.getsize(path) <= log.MAX_BYTES and read(path).endswith("last\n"))
    command("stop")
    assert not os.path.exists(path)


def test_fault_in_the_ledger_stops_the_cluster_loudly(monkeypatch, tmp_path, capfd):
    source = """
        from tidegate.embedded import wire
        from tidegate.embedded.ledger.core import Ledger

        def handle(self, sender, events, now, handle=Ledger.handle):
            handle(self, sender, events, now)
            if wire.Submit in map(type, events):
                raise KeyError("planted")

        Ledger.handle = handle
        """
    plant(monkeypatch, tmp_path, source)
    path = start_cluster()
    tg.init("localhost:7001")
    with pytest.raises(tg.exceptions.RaySystemError, match="The cluster is gone"):
        tg.get(tg.remote(lambda: 1).remote())
    assert f"KeyError('planted'). The details are in {path}." in capfd.readouterr().err
    eventually(lambda: not marked_processes())
    text = read(path)
    assert text.index("Submit") < text.index("KeyError: 'planted'")
    assert path in command("status", "--address", "localhost:7001", status=1)
    shutil.rmtree(os.path.dirname(path))


def test_fault_in_spilling_is_named_and_loses_nothing(monkeypatch, tmp_path, capfd):
    source = """
        from tidegate.embedded.node.spill import Extent
        Extent.write = lambda *_: 1 / 0
        """
    plant(monkeypatch, tmp_path, source)
    tg.init(num_cpus=1, object_store_memory="10MB")
    refs = [tg.put(bytes([number]) * 3 * MIB) for number in range(6)]
    assert [tg.get(ref)[-1] for ref in refs] == list(range(6))
    err = capfd.readouterr().err
    assert "Spilling failed" in err
    assert "ZeroDivisionError" in err


def test_call_that_outlives_its_node_for_a_moment_runs_again(flag):
    started, node_is_dead = flag(), flag()

    @tg.remote(max_restarts=1, max_task_retries=1, resources={"spot": 1})
    class Writer:
        def write(self):
            started.set(os.getpid())
            node_is_dead.wait()
            try:
                return len(tg.get(tg.put(bytes(MIB))))
            except Exception as error:  # As a batch of `imap` does.
                return repr(error)

    with Cluster(initialize_head=True, connect=True) as cluster:
        for _ in range(2):
            cluster.add_node(num_cpus=1, resources={"spot": 1})
        writer = Writer.remote()
        call = writer.write.remote()
        worker = psutil.Process(int(started.wait()[0]))
        (node,) = (each for each in worker.parents() if each.name() == "tidegate-node")
        slow_to_notice = [each for each in worker.parents() if each in marked_processes()]
        for process in slow_to_notice:
            process.suspend()
        try:
            eventually(lambda: {p.status() for p in slow_to_notice} == {psutil.STATUS_STOPPED})
            node.kill()
            eventually(lambda: not is_running(node.pid))
            assert is_running(worker.pid)
            node_is_dead.set()
            eventually(lambda: not is_running(worker.pid) or call.future().done())
        finally:
            for process in slow_to_notice:
                process.resume()
        assert tg.get(call) == MIB


def test_deleted_sockets_come_back(embedded):
    Actor = tg.remote(type("Actor", (), {"ping": lambda _: 1}))
    earlier = Actor.options(name="earlier").remote()
    assert tg.get(tg.remote(lambda: tg.get(earlier.ping.remote())).remote()) == 1
    shutil.rmtree(os.path.dirname(folder.find("auto")), ignore_errors=True)
    pings = [earlier.ping.remote(), Actor.remote().ping.remote()]
    assert len(tg.get(tg.put(bytes(MIB)))) == MIB
    assert tg.get(pings, timeout=30) == [1, 1]


def test_cluster_whose_folder_was_deleted_can_be_stopped():
    shutil.rmtree(os.path.dirname(start_cluster()), ignore_errors=True)
    assert "Stopped" in command("stop", "--address", "localhost:7001")


def limited(kind, size_bytes):
    return {"preexec_fn": lambda: resource.setrlimit(kind, (size_bytes, size_bytes))}


@pytest.mark.parametrize(
    ("kind", "size_bytes", "flag_name"),
    [(resource.RLIMIT_AS, 2000 * MIB, "-v"), (resource.RLIMIT_FSIZE, 20 * MIB, "-f")],
)
def test_store_fits_the_limits_of_the_shell(tmp_path, kind, size_bytes, flag_name):
    source = """
        import tidegate as tg
        try:
            tg.init(object_store_memory="1500MB")
        except ValueError as error:
            print(error)
        make = tg.remote(lambda number: bytes([number]) * 3_000_000)
        refs = [make.remote(number) for number in range(30)]
        assert [tg.get(ref)[-1] for ref in refs] == list(range(30))
        """
    assert (
        f"`ulimit {flag_name}`" in run_script(tmp_path, source, **limited(kind, size_bytes)).stdout
    )


def test_object_larger_than_a_file_may_be_names_that_limit(tmp_path):
    source = "import tidegate as tg; tg.put(bytes(30 << 20))"
    done = run_script(tmp_path, source, status=1, **limited(resource.RLIMIT_FSIZE, 20 * MIB))
    assert "`ulimit -f`" in done.stderr


def test_driver_whose_address_space_cannot_take_the_store_is_told(tmp_path):
    command("start", "--head", "--port", "7001", "--object-store-memory", "1500MB")
    source = "import tidegate as tg; tg.init('auto'); tg.put(bytes(1 << 20))"
    try:
        done = run_script(tmp_path, source, status=1, **limited(resource.RLIMIT_AS, 1000 * MIB))
    finally:
        command("stop")
    assert "Raise `ulimit -v`" in done.stderr
