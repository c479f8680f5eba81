"""A cache's folder: kills, damage, sharing, a full disk, its format, and `tidegate cache`."""

import contextlib
import grp
import json
import math
import os
import pwd
import shutil
import signal
import sqlite3
import stat
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest

import tidegate as tg
from tests.support import (
    command,
    eventually,
    marked_processes,
    needs_namespace,
    run_script,
    start_script,
    write_script,
)
from tidegate.cache import index, privacy, results
from tidegate.cache.keys import Key
from tidegate.cache.store import store_at
from tidegate.exceptions import TidegateWarning
from tidegate.util.scheduling_strategies import NodeAffinitySchedulingStrategy

FORMATS = Path(__file__).with_name("formats")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def sql(folder, statement):
    with contextlib.closing(sqlite3.connect(folder / index.INDEX)) as database, database:
        return database.execute(statement).fetchall()


def listed(folder):
    rows = map(json.loads, command("cache", "list", folder, "--json").splitlines())
    return {row["function"]: row["results"] for row in rows}


@pytest.fixture
def sized(flag, embedded):
    """A function that returns so many bytes, and the flag that counts its runs."""
    ran = flag()

    def sized(size):
        ran.set(size)
        return bytes(size)

    return sized, ran


def test_program_goes_on_where_sigkill_of_everything_left_it(tmp_path):
    source = """
        import dataclasses, os, sys, time, tidegate

        @dataclasses.dataclass
        class Square:
            area: int

        def square(number):
            with open("ran", "a") as file:
                print(number, file=file)
            while number in (1500, 1501) and not os.path.exists("mended"):
                time.sleep(0.01)
            return Square(number * number)

        tidegate.init(num_cpus=2)
        assert tidegate.get(tidegate.remote(cache="cache")(square).remote(-3)) == Square(9)
        for number, found in enumerate(tidegate.imap(square, range(3000), cache="cache")):
            assert found == Square(number * number)
            if number == 1499:
                print("halfway", flush=True)
    """
    process = start_script(tmp_path, source, cwd=tmp_path)
    assert process.stdout.readline() == "halfway\n"
    for each in marked_processes():
        with contextlib.suppress(Exception):
            each.kill()
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    eventually(lambda: not marked_processes())
    (tmp_path / "ran").unlink()
    (tmp_path / "mended").touch()
    run_script(
        tmp_path, f"# A comment.\n{source.replace('    ', ' ')}".replace("\n  ", "\n"), cwd=tmp_path
    )
    assert min(map(int, (tmp_path / "ran").read_text().split())) == 1500
    for name in os.listdir(os.environ["TMPDIR"]):  # Nothing lived to remove the engine's folder.
        shutil.rmtree(Path(os.environ["TMPDIR"], name))


def test_key_and_call_both_have_what_the_caller_has_set_in_a_module(tmp_path):
    write_script(tmp_path, "FACTOR = 2\ndef scale(x): return x * FACTOR", "helpers.py")
    source = """
        import helpers, tidegate
        helpers.FACTOR = 3
        task = tidegate.remote(cache="cache")(helpers.scale)
        print(tidegate.get(task.remote(1)), *tidegate.imap(helpers.scale, [2], cache="cache"))
    """
    first = run_script(tmp_path, source, cwd=tmp_path)
    assert (first.stdout, first.stderr) == ("3 6\n", "")
    assert run_script(tmp_path, source.replace("= 3", "= 4"), cwd=tmp_path).stdout == "4 8\n"


def test_two_programs_share_a_folder_while_it_is_trimmed(tmp_path, folder):
    source = """
        import tidegate
        sizes = [*range(4000), *range(300_000, 300_020)]
        assert list(map(len, tidegate.imap(bytes, sizes, cache="cache"))) == sizes
        refs = [tidegate.remote(cache="cache")(abs).remote(-n) for n in range(200)]
        assert tidegate.get(refs) == list(range(200))
    """
    programs = [start_script(tmp_path, source, cwd=tmp_path) for _ in range(2)]
    eventually((folder / index.INDEX).exists)
    command("cache", "trim", folder, "--unused-days", 1)
    assert [each.communicate() for each in programs] == [("", "")] * 2
    assert listed(folder) == {"bytes": 4020, "abs": 200}


def test_damaged_entries_are_computed_again(sized, folder):
    function, ran = sized
    sizes = [1, 2, 3, 4, 300_000, 300_001, 300_002, 300_003]
    list(tg.imap(function, sizes, cache=folder))
    keys = [row[0] for row in sql(folder, "SELECT key FROM results ORDER BY size_bytes")]
    of = {size: f"key = x'{key.hex()}'" for size, key in zip(sizes, keys, strict=True)}
    sql(folder, f"UPDATE results SET value = 'text' WHERE {of[1]}")
    another = f"(SELECT value, checksum FROM results WHERE {of[4]})"
    sql(folder, f"UPDATE results SET (value, checksum) = {another} WHERE {of[2]}")
    missing, short, flipped, _ = (folder / index.VALUES / key.hex() for key in keys[4:])
    missing.unlink()
    os.truncate(short, 1000)
    with open(flipped, "r+b") as file:
        os.pwrite(file.fileno(), b"\1", 200_000)
    for _ in range(2):
        assert list(tg.imap(function, sizes, cache=folder)) == list(map(bytes, sizes))
    assert sorted(map(int, ran.lines()[8:])) == [1, 2, 300_000, 300_001, 300_002]


@pytest.mark.parametrize("start", [0, 4096])
def test_damaged_index_is_set_aside(sized, folder, start):
    function, ran = sized
    list(tg.imap(function, [1], cache=folder))
    store_at(str(folder)).close()
    with open(folder / index.INDEX, "r+b") as file:
        os.pwrite(file.fileno(), b"\xff" * 20_000, start)
    with pytest.warns(TidegateWarning, match="is damaged"):
        assert list(tg.imap(function, [1], cache=folder)) == [b"\0"]
    assert list(tg.imap(function, [1], cache=folder)) == [b"\0"]
    assert ran.lines() == ["1", "1"]


def test_full_disk_loses_nothing(tmp_path, folder):
    needs_namespace()
    write_script(
        tmp_path,
        """
        import contextlib, os, sys, tidegate
        def sized(size):
            print(size, file=open("ran", "a"))
            return bytes(size)
        sizes = list(map(int, sys.argv[1:]))
        assert list(map(len, tidegate.imap(sized, sizes, cache="cache/run"))) == sizes
        task = tidegate.remote(cache="cache/run")(sized)
        assert len(tidegate.get(task.remote(sizes[-1]))) == sizes[-1]
        """,
    )
    folder.mkdir()
    shell = """
        mount -t tmpfs -o size=2m,mode=700 none cache
        "$0" script.py 1 300000
        cat /dev/zero > cache/filler || true
        "$0" script.py 1 300000 2 300001
        "$0" -m tidegate cache list cache/run
        ls cache/run/tidegate-values | wc -l
        "$0" -m tidegate cache clear cache/run
    """
    full = ["unshare", "-rm", "sh", "-ec", shell, sys.executable]
    done = subprocess.run(full, cwd=tmp_path, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    assert "Results cannot be added to the cache" in done.stderr
    assert done.stdout.splitlines()[-2:] == ["1", "Removed 2 results, of 293 KiB."]
    assert sorted((tmp_path / "ran").read_text().split()) == [
        "1",
        "2",
        "300000",
        "300001",
        "300001",
    ]


def test_trim_makes_room_on_a_disk_that_the_index_has_filled(tmp_path, folder):
    needs_namespace()
    source = """
        import sys, tidegate
        list(tidegate.imap(lambda _: bytes(900), range(int(sys.argv[1])), cache="cache/run"))
    """
    write_script(tmp_path, source)
    folder.mkdir()
    shell = """
        mount -t tmpfs -o size=4m,mode=700 none cache
        "$0" script.py 1000
        cat /dev/zero > cache/filler || true
        "$0" -m tidegate cache trim cache/run --max-size 100KB
        head -c 500000 /dev/zero > cache/room
        "$0" -m tidegate cache list cache/run
    """
    full = ["unshare", "-rm", "sh", "-ec", shell, sys.executable]
    done = subprocess.run(full, cwd=tmp_path, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    removed, _, left = (line.split() for line in done.stdout.splitlines())
    assert int(removed[1]) + int(left[1]) == 1000 and 90 < int(left[1]) < 120


def test_two_programs_share_a_folder_on_a_file_system_without_locks(tmp_path, folder):
    source = f"""
        import errno, fcntl, os, tidegate
        def flock(fd, how, plain=fcntl.flock):
            if type(fd) is int and os.readlink(f"/proc/self/fd/{{fd}}").startswith({str(folder)!r}):
                raise OSError(errno.ENOSYS, "Function not implemented")
            plain(fd, how)
        fcntl.flock = flock
        def sized(size):
            print(size, file=open("ran", "a"))
            return bytes(size)
        sizes = [*range(200), 300_000]
        assert list(map(len, tidegate.imap(sized, sizes, cache={str(folder)!r}))) == sizes
    """
    write_script(tmp_path, source)
    start = [sys.executable, "-W", "error::UserWarning", "script.py"]
    programs = [subprocess.Popen(start, cwd=tmp_path) for _ in range(2)]
    assert [each.wait(60) for each in programs] == [0, 0]
    (tmp_path / "ran").unlink()
    subprocess.run(start, cwd=tmp_path, check=True)
    assert not (tmp_path / "ran").exists()
    command("cache", "clear", folder)
    assert os.listdir(folder) == [index.INDEX]


@pytest.mark.parametrize(
    ("group", "members", "is_in_pod", "is_usable"),
    [
        ("me", [], False, True),
        (None, [], True, True),
        ("users", ["me"], True, True),
        ("team", ["me", "you"], True, False),
        ("me", ["you"], False, False),
        ("team", [], False, False),
    ],
)
def test_group_may_write_if_it_has_no_other_member(
    folder, monkeypatch, group, members, is_in_pod, is_usable
):
    groups = {os.getegid(): types.SimpleNamespace(gr_name=group, gr_mem=members)} if group else {}
    monkeypatch.setattr(grp, "getgrgid", groups.__getitem__)
    monkeypatch.setattr(pwd, "getpwuid", lambda _: types.SimpleNamespace(pw_name="me"))
    monkeypatch.setattr(pwd, "getpwall", list)
    monkeypatch.setattr(privacy, "_is_ours_alone", privacy._is_ours_alone.__wrapped__)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "")
    if not is_in_pod:
        monkeypatch.delenv("KUBERNETES_SERVICE_HOST")
    store_at(str(folder)).close()
    folder.chmod(0o2770), (folder / index.INDEX).chmod(0o660)
    with contextlib.nullcontext() if is_usable else pytest.raises(PermissionError, match="others"):
        index.prepare_folder(str(folder))


def test_folder_is_the_users_alone(sized, folder, tmp_path):
    function, _ = sized
    folder.mkdir()
    folder.chmod(0o777)
    list(tg.imap(function, [1, 300_000], cache=folder))
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*"))} == {
        0o700,
        0o600,
    }
    shared = tmp_path / "shared"
    shared.mkdir()
    (shared / "notes").touch()
    shared.chmod(0o777)
    with pytest.raises(PermissionError, match="written to by others"):
        tg.imap(function, [1], cache=shared)
    with pytest.raises(NotADirectoryError, match="is a file"):
        tg.remote(cache=shared / "notes")(function).remote(1)
    with pytest.raises(TypeError, match="path of a folder, not True"):
        tg.imap(function, [1], cache=True)


def test_format_1_opens_whole(embedded, folder):
    """Three of its functions are built in, so that their keys are the same on every Python."""
    shutil.copytree(FORMATS / "cache-v1", folder)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o700)
    nowhere = NodeAffinitySchedulingStrategy("0" * len(tg.nodes()[0]["NodeID"]), soft=False)
    unused = {"cache": folder, "scheduling_strategy": nowhere}  # So nothing can be computed.
    if math.factorial.__module__ == "math":  # Python 3.15 has moved it.
        assert list(tg.imap(math.factorial, [5, 20], **unused)) == [120, math.factorial(20)]
    assert list(tg.imap(bytes, [270_000], **unused)) == [bytes(270_000)]
    mixed = [{"b", "a"}, {"k": (1.5, None)}, types.SimpleNamespace(n=[b"1"])]
    assert tg.get(tg.remote(**unused)(len).remote(mixed)) == 3
    assert listed(folder) == {"bytes": 1, "factorial": 2, "len": 1, "table": 1}
    pytest.importorskip("numpy", "2")  # It wrote the array, in a form that NumPy 1 cannot load.
    ((digest,),) = sql(folder, "SELECT key FROM results WHERE function = 'table'")
    Table = type("Table", (), {})
    key, get = Key(digest, {"__main__:Table": Table}, None), store_at(str(folder)).get
    table = results.look_up(get, None, key, 0, (), {}).value
    assert (type(table), table.rows.tolist()) == (Table, [7] * 10_000)


def test_later_format_is_refused_and_left_alone(embedded, folder):
    shutil.copytree(FORMATS / "cache-v1", folder)
    sql(folder, f"PRAGMA user_version = {index.FORMAT_VERSION + 1}")
    with pytest.raises(ValueError, match="has format 2"):
        tg.imap(abs, [1], cache=folder)
    assert "Upgrade tidegate" in command("cache", "clear", folder, status=1)
    assert sql(folder, "SELECT count(*) FROM results") == [(5,)]


def test_commands_list_trim_and_clear(sized, folder):
    function, ran = sized
    sizes = [300_000, 300_001, 300_002]
    list(tg.imap(function, sizes, cache=folder))
    list(tg.imap(abs, range(10), cache=folder))
    (folder / "notes.txt").write_text("mine")
    assert command("cache", "list", folder).splitlines()[1].split()[:4] == [
        "sized",
        "3",
        "879",
        "KiB",
    ]
    sql(folder, f"UPDATE results SET used_at = {int(time.time()) - 3 * 86_400}")
    list(tg.imap(function, sizes[1:2], cache=folder))
    list(tg.imap(abs, range(4), cache=folder))
    store_at(str(folder)).close()
    assert "Removed 2 results" in command(
        "cache", "trim", folder, "--max-size", "400KB", "--function", "sized"
    )
    assert "Removed 6 results" in command("cache", "trim", folder, "--unused-days", 2)
    assert len(os.listdir(folder / index.VALUES)) == 1
    list(tg.imap(function, sizes[1:2], cache=folder))
    assert len(ran.lines()) == 3
    assert "Did you mean 'abs'" in command("cache", "clear", folder, "--function", "ab", status=1)
    assert "Removed 4 results" in command("cache", "clear", folder, "--function", "abs")
    assert "Removed 1 result," in command("cache", "clear", folder)
    assert (listed(folder), (folder / "notes.txt").read_text()) == ({}, "mine")
    list(tg.imap(function, sizes[1:2], cache=folder))  # This process had the old index open.
    assert (len(ran.lines()), listed(folder)) == (4, {"sized": 1})
    assert "There is no cache in" in command("cache", "list", folder.parent, status=1)
    assert "Give --max-size" in command("cache", "trim", folder, status=2)
