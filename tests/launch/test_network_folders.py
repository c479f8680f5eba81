"""Caches and checkpoints on sshfs, whose locks reach no other host."""

import sqlite3
import subprocess
import sys

import psutil
import pytest

from tests.launch.sites import PRIVATE
from tests.support import write_script

MOUNT = f"{PRIVATE}/mount"
WRITER = """
import itertools, sys
from tidegate import _turns
from tidegate.cache.store import store_at

_turns.SILENCE_S = 3
store = store_at(sys.argv[1])

def value(number):
    return b"%d;" % number * (100_000 if number % 10 == 9 else 10)

first = next(n for n in itertools.count() if store.get(b"%d" % n) != value(n))
print("found", first)
for number in range(first, first + int(sys.argv[2])):
    store.put("work", [(b"%d" % number, [value(number)])])
    print(number)
if sys.argv[3:]:
    input()
    print("later", next(n for n in itertools.count() if store.get(b"%d" % n) != value(n)))
"""


@pytest.fixture
def mounted(site):
    (site.home / "export").mkdir()
    write_script(site.home, WRITER)
    for node in ("n1", "n2"):
        mount = f"mkdir -p {MOUNT}; sshfs login:{site.home}/export {MOUNT} 2>errors >/dev/null"
        site.run(f"{mount} || cat errors", on=node)
        if "fuse" in (errors := (site.home / "errors").read_text()):
            pytest.skip(f"this machine has no FUSE: {errors}")
        assert errors == ""
    yield site
    for node in ("n1", "n2"):
        site.run(["umount", "--lazy", MOUNT], on=node)


def writer(*words):
    return [sys.executable, "-W", "error", "script.py", f"{MOUNT}/cache", *words]


def check_index(site):
    with sqlite3.connect(site.home / "export/cache/tidegate-cache.sqlite") as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert database.execute("PRAGMA journal_mode").fetchall() == [("delete",)]
    database.close()


def hand_over(mounted, before):
    first = mounted.start(writer(10**6), on="n1")
    assert first.stdout.readline() == f"found {before}\n"
    assert "is in use on n1" in mounted.run(writer(1), 1, on="n2")
    psutil.Process(first.pid).children()[0].kill()
    last = int(first.communicate()[0].split()[-1])
    assert int(mounted.run(writer(3), on="n2").split()[1]) - last in (1, 2)


def test_a_second_host_is_refused_and_has_all_results_once_the_first_is_killed(mounted):
    mounted.run([sys.executable, "script.py", "export/cache", 5])  # Made on a local disk.
    hand_over(mounted, 5)
    check_index(mounted)


@pytest.mark.long
def test_a_host_that_was_idle_gives_way_and_then_sees_what_the_other_wrote(mounted):
    first = mounted.start(writer(20, "then wait"), on="n1", stdin=subprocess.PIPE)
    assert [first.stdout.readline() for _ in range(21)][-1] == "19\n"
    assert mounted.run(writer(200), on="n2").startswith("found 20\n")
    assert first.communicate("\n", timeout=60)[0] == "later 220\n"
    check_index(mounted)


@pytest.mark.long
def test_a_checkpoint_is_refused_to_a_second_host_until_the_first_is_killed(mounted):
    program = """
        import sys
        from tidegate import _turns
        from tidegate.train._checkpoints.log import Checkpoint

        _turns.SILENCE_S = 3
        checkpoint = Checkpoint(sys.argv[1])
        checkpoint.claim({})
        first = len(checkpoint.rounds)
        assert checkpoint.rounds == [{"round": n} for n in range(first)]
        print("found", first)
        for number in range(first, first + int(sys.argv[2])):
            checkpoint.append({"round": number})
            print(number)
        checkpoint.close()
    """
    write_script(mounted.home, program)
    hand_over(mounted, 0)


KEEPER = """
import sys
from tidegate import _turns
from tidegate.checkpointing.log import Log, Owner

_turns.SILENCE_S = 3
log = Log(sys.argv[1], patience_s=0)
first = int(log.read() or -1) + 1
log.start_file(Owner(b"", b"", "", b""))
for number in range(first, first + int(sys.argv[2])):
    log.save([], [b"%d" % number])
    print(number, flush=True)
log.close()
"""


@pytest.mark.long
def test_an_actors_folder_is_refused_while_in_use_and_taken_over_after_a_kill(mounted):
    write_script(mounted.home, KEEPER, "keeper.py")
    command = [sys.executable, "keeper.py", MOUNT]
    first = mounted.start([*command, 10**6], on="n1")
    assert first.stdout.readline() == "0\n"
    assert "Another actor is using" in mounted.run([*command, 1], 1, on="n2")
    psutil.Process(first.pid).children()[0].kill()
    last = int(first.communicate()[0].split()[-1])
    assert (taken := int(mounted.run([*command, 1], on="n2"))) - last in (1, 2)
    assert int(mounted.run([*command, 1], on="n1")) == taken + 1
