"""Clusters' folders, where hosts share TMPDIR and where files cannot be locked."""

import os

import pytest

from tests.support import run_script
from tidegate.embedded.transport import folder


def test_folder_of_another_host_is_neither_swept_nor_joined(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(folder, "_this_host", lambda: ("0b00", "other-host"))
        theirs, lock = folder.create(7001, "command")
    os.close(lock)  # Its socket refuses us, as one of another kernel does.
    ours, lock = folder.create(None, "command")
    with pytest.raises(ValueError, match="The host other-host"):
        folder.create(7001, "command")
    assert folder.running("command") == []
    os.close(lock)
    folder.tidy(ours)
    assert os.listdir(os.path.dirname(ours)) == ["7001"]

    monkeypatch.setattr(folder, "_this_host", lambda: ("1b00", "other-host"))  # It has restarted.
    folder.tidy(theirs)
    assert not os.path.exists(theirs)


def test_cluster_needs_no_flock_and_spares_its_neighbour(tmp_path, embedded):
    neighbour = folder.find("auto")
    inode = os.stat(neighbour).st_ino
    source = """
        import errno, fcntl, tidegate
        def refuse(*_):
            raise OSError(errno.ENOLCK, "No locks available")
        fcntl.flock = refuse
        print(tidegate.get(tidegate.remote(lambda n: -n).remote(-1)))
        """
    assert run_script(tmp_path, source).stdout == "1\n"
    assert os.stat(neighbour).st_ino == inode
    assert folder.running() == [neighbour]


def test_folder_of_a_released_version_is_apart_from_ours():
    """0.3 sweeps whatever beside its clusters has no `flock`, and has no socket for a lock."""
    theirs = os.path.join(folder.temporary_folder(), f"tidegate-{os.geteuid()}")
    os.mkdir(theirs, 0o700)
    os.mkdir(os.path.join(theirs, "7001"), 0o700)
    ours, lock = folder.create(None, "script")
    assert os.listdir(theirs) == ["7001"]
    os.close(lock)
    folder.tidy(ours)
    os.rmdir(os.path.join(theirs, "7001"))
    os.rmdir(theirs)
