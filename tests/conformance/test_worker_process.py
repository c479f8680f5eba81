"""What a worker does to objects that it reads, files that it leaves open, and its commands."""

import atexit
import gzip
import os
import subprocess
import zipfile

import numpy as np
import psutil
import pytest

import tidegate as tg
from tests.support import eventually

pytestmark = pytest.mark.one_session


@tg.remote
def apply(function, *args):
    return function(*args)


def scribble(array):
    """Write as PyTorch or C code would, which no flag stops. Return the sum before and after."""
    import ctypes

    before = array.sum()
    ctypes.memset(array.ctypes.data, 0, array.nbytes)
    return before, array.sum()


@pytest.mark.parametrize("size", [10, 5_000, 500_000])
def test_no_write_changes_an_object(size):
    for ref in (tg.put(np.ones(size)), apply.remote(np.ones, size)):
        written = tg.get(ref)
        scribble(written)
        for _ in range(2):
            assert scribble(tg.get(ref)) == (size, 0)
            assert tg.get(apply.remote(scribble, ref)) == (size, 0)
        assert (written.sum(), tg.get(ref).sum()) == (0, size)


def test_arrays_of_any_size_are_aligned():
    def misalignment(arrays):
        return {array.ctypes.data % 64 for array in arrays}

    for size in (1, 1_001, 3_001, 100_001):
        arrays = [np.ones(size, "u1"), np.ones(size), np.ones(size, "c16")]
        assert misalignment(tg.get(tg.put(arrays))) == {0}
        assert tg.get(apply.remote(misalignment, arrays)) == {0}


def test_refused_write_says_why_and_what_to_do():
    for write in (lambda array: array.fill(0), lambda array: np.add(array, 1, out=array)):
        with pytest.raises(ValueError, match=r"(?s)is read-only.*others may read.*array\.copy\(\)"):
            tg.get(apply.remote(write, np.ones(3)))


def test_background_commands_are_reaped_and_own_children_are_not():
    @tg.remote(max_memory="1GB")  # Ray's workers adopt orphans only under a limit.
    class Shell:
        def start(self):
            self.own = subprocess.Popen(["sh", "-c", "exit 3"])
            os.system("sleep 0.05 &")
            subprocess.run("true & true &", shell=True)
            subprocess.Popen(["true"])
            return os.getpid(), self.own.pid

        def wait(self):
            return self.own.wait()

    shell = Shell.remote()
    worker, own = tg.get(shell.start.remote())

    def others():
        children = psutil.Process(worker).children()
        return [child for child in children if child.pid != own and not is_the_guard(child)]

    def is_the_guard(child):
        try:
            return "guard" in " ".join(child.cmdline())
        except psutil.Error:
            return False

    eventually(lambda: not others())
    assert tg.get(shell.wait.remote()) == 3


def leave_open(folder):
    text, packed = open(folder / "text", "w"), gzip.open(folder / "gz", "wt")  # noqa: SIM115
    archive = zipfile.ZipFile(folder / "zip", "w")
    os.kept = text, packed, archive
    for file in (text, packed):
        file.write("kept")
    archive.writestr("name", "kept")
    atexit.register(text.write, ", and a last word")


def is_all_written(folder):
    try:
        with gzip.open(folder / "gz", "rt") as packed, zipfile.ZipFile(folder / "zip") as archive:
            found = (folder / "text").read_text(), packed.read(), archive.read("name")
    except (EOFError, zipfile.BadZipFile):
        return False
    return found == ("kept, and a last word", "kept", b"kept")


@tg.remote
class Writer:
    def __init__(self, folder):
        leave_open(folder)

    def leave(self):
        tg.actor.exit_actor()


@pytest.mark.parametrize("ending", ["last handle", "exit_actor", "max_calls"])
def test_files_left_open_are_flushed(ending, tmp_path):
    if ending == "max_calls":
        tg.get(tg.remote(max_calls=1)(leave_open).remote(tmp_path))
    else:
        writer = Writer.remote(tmp_path)
        tg.get(writer.__ray_ready__.remote())
        if ending == "exit_actor":
            tg.wait([writer.leave.remote()])
        else:
            del writer
    eventually(lambda: is_all_written(tmp_path))
