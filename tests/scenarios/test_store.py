import contextlib
import gc
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import tidegate as tg
from tests.support import MIB, eventually, only_process, write_script
from tidegate.exceptions import ObjectLostError


def block(value, mib=4):
    return np.full(mib * MIB, value, np.uint8)


def holds(array, value):
    return array.min() == array.max() == value


def store():
    (only,) = tg.memory_summary().stores.values()
    return only


def spill_files(folder):
    """The files have no names, so they are reached through the node's descriptors."""
    node = only_process("tidegate-node")
    found = []
    for fd in Path(f"/proc/{node.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found += [fd] if os.readlink(fd).startswith(str(folder)) else []
    return found


@pytest.fixture
def small_store(tmp_path):
    tg.init(num_cpus=2, object_store_memory="16MiB", object_spilling_directory=tmp_path / "spill")
    return tmp_path / "spill"


def test_objects_spill_come_back_and_take_their_files_along(small_store):
    refs = [tg.put(block(value)) for value in range(20)]
    assert store().objects_spilled >= 16
    assert 0 < len(spill_files(small_store)) < 5
    assert list(small_store.iterdir()) == []
    assert all(holds(tg.get(ref), value) for value, ref in enumerate(refs))
    assert tg.get([tg.remote(holds).remote(ref, v) for v, ref in enumerate(refs)]) == [True] * 20
    del refs
    eventually(lambda: not spill_files(small_store) and not store().used_bytes)


def test_least_recently_used_spills_first(small_store):
    first, second, third = (tg.put(block(value, 5)) for value in range(3))
    tg.get(first)
    fourth = tg.put(block(3, 5))
    places = {row.object_id: row.place for row in tg.memory_summary().references}
    assert [places[r.hex()] for r in (first, second, third, fourth)] == [
        "memory",
        "disk",
        "memory",
        "memory",
    ]


def test_objects_larger_than_the_store_pass_through():
    tg.init(num_cpus=2, object_store_memory="75MiB")
    refs = [tg.remote(block).remote(value, 80) for value in range(10)]
    assert all(holds(tg.get(ref), value) for value, ref in enumerate(refs))
    assert (store().objects_spilled, store().used_bytes) == (10, 0)


def test_slice_never_changes_however_full_the_store_gets(small_store):
    ref = tg.put(block(7))
    kept = tg.get(ref)[1000:1010]
    del ref
    others = [tg.put(block(value)) for value in range(100, 130)]
    assert holds(tg.get(others[0]), 100)
    assert holds(kept, 7)


def test_slice_never_changes_after_its_driver_disconnects(cluster):
    kept = tg.get(tg.put(block(7, 30)))[:10]
    tg.shutdown()
    cluster.connect()
    assert len([tg.put(block(value, 30)) for value in range(8)]) == 8
    assert holds(kept, 7)


def test_more_can_be_read_and_written_than_the_store_can_pin(small_store):
    arrays = tg.get([tg.put(block(value)) for value in range(12)])
    arrays += [tg.get(tg.put(block(value))) for value in range(12, 16)]
    assert all(holds(array, value) for value, array in enumerate(arrays))


def test_small_store_serves_many_writers_and_readers(small_store):
    make = tg.remote(lambda value: block(value % 200, 1 + value % 5))
    check = tg.remote(lambda array, value: holds(array, value % 200))
    made = [make.remote(value) for value in range(150)]
    assert all(tg.get([check.remote(ref, value) for value, ref in enumerate(made)] * 2))


def test_arguments_of_calls_are_freed_and_never_change_under_their_reader(embedded):
    @tg.remote
    class Collector:
        def __init__(self):
            self.kept = []

        def add(self, array):
            if array[0] % 2:
                self.kept.append(array)
            return [int(kept.max()) for kept in self.kept]

    collector = Collector.remote()
    for value in range(40):
        assert tg.get(collector.add.remote(block(value, 1))) == list(range(1, value + 1, 2))
    eventually(lambda: store().objects_in_memory == 20)
    del collector
    eventually(lambda: store().objects_in_memory == 0)


def cut_short(file):
    file.truncate(1000)


def change(file):
    for offset in range(MIB, os.fstat(file.fileno()).st_size, MIB):
        os.pwrite(file.fileno(), b"\xff", offset + 500)


@pytest.mark.parametrize("damage", [cut_short, change])
def test_damaged_spill_file_gives_a_recomputed_value_or_an_error(small_store, damage):
    computed = tg.remote(block).remote(1, 20)
    tg.wait([computed])
    stored = tg.put(block(2, 20))
    for path in spill_files(small_store):
        with open(path, "r+b") as file:
            damage(file)
    with pytest.raises(ObjectLostError, match="cut short or changed"):
        tg.get(stored)
    assert holds(tg.get(computed), 1)


def test_full_disk_fails_the_put_and_spares_earlier_objects(tmp_path):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no mount namespace")
    program = write_script(
        tmp_path,
        """
        import sys, numpy as np, tidegate as tg
        tg.init(object_store_memory="16MiB", object_spilling_directory=sys.argv[1])
        refs, put = [], lambda value: tg.put(np.full(3 << 20, value, np.uint8))
        for pin in (False, True):
            arrays = tg.get(refs) if pin else None
            try:
                while len(refs) < 50:
                    refs.append(put(len(refs)))
            except tg.exceptions.RayError as error:
                print(type(error).__name__, error)
            assert all((tg.get(ref) == value).all() for value, ref in enumerate(refs))
        del arrays, refs[:5]
        assert tg.get(put(99))[0] == 99
        """,
    )
    (disk := tmp_path / "disk").mkdir()
    shell = 'mount -t tmpfs -o size=20m none "$2" && exec "$0" "$1" "$2"'
    command = ["unshare", "-rm", "sh", "-c", shell, sys.executable, program, disk]
    full, pinned = subprocess.check_output(command, text=True).splitlines()
    assert full.startswith("OutOfDiskError")
    assert str(disk) in full
    assert pinned.startswith("ObjectStoreFullError")
    assert "being read by: driver (pid" in pinned


def test_unusable_spill_folder_is_refused_at_init(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="spill folder"):
        tg.init(object_spilling_directory=tmp_path / "file")


def test_summary_lists_each_reference_with_its_holder(embedded, flag):
    @tg.remote
    class Keeper:
        def keep(self, refs):
            self.refs = refs

    release, keeper = flag(), Keeper.remote()
    small, large = tg.put(1), tg.put(block(1))
    outer = tg.put([large, bytes(200_000)])
    tg.get(keeper.keep.remote([large]))
    pending = tg.remote(name="slow")(lambda _: release.wait()).remote(large)
    summary = tg.memory_summary()
    assert {(row.object_id, row.kind, row.holder, row.place) for row in summary.references} == {
        (small.hex(), "LOCAL_REFERENCE", "driver", "inline"),
        (large.hex(), "LOCAL_REFERENCE", "driver", "memory"),
        (large.hex(), "LOCAL_REFERENCE", "actor Keeper", "memory"),
        (large.hex(), "USED_BY_PENDING_TASK", "slow", "memory"),
        (large.hex(), "CAPTURED_IN_OBJECT", outer.hex(), "memory"),
        (outer.hex(), "LOCAL_REFERENCE", "driver", "memory"),
        (pending.hex(), "LOCAL_REFERENCE", "driver", "pending"),
        (keeper._actor_id.hex(), "ACTOR_HANDLE", "driver", "inline"),
    }
    assert 4 * MIB < summary.references[0].size_bytes < 4 * MIB + 1000
    assert f"LOCAL_REFERENCE       {large.hex()}  4 MiB" in str(summary)
    assert "in use, 2 objects; 0 B spilled" in str(summary)


def test_summary_has_the_callers_references_however_long_they_take_to_find(embedded, monkeypatch):
    small, walk = tg.put(1), gc.get_objects
    monkeypatch.setattr(gc, "get_objects", lambda: time.sleep(0.8) or walk())  # A large heap.
    assert [row.object_id for row in tg.memory_summary().references] == [small.hex()]


def test_idle_pages_go_back_to_the_system(embedded):
    node = only_process("tidegate-node")
    files = Path(f"/proc/{node.pid}/fd").iterdir()
    arena = next(path for path in files if "memfd:tidegate-store" in os.readlink(path))
    ref = tg.put(block(1, 50))
    assert arena.stat().st_blocks * 512 >= 50 * MIB
    del ref
    eventually(lambda: arena.stat().st_blocks == 0)
