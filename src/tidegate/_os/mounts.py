"""Whether a folder is on a file system that other machines may use too."""

from __future__ import annotations

import os

from tidegate._os.calls import read_file

_NETWORK = (
    *(b"nfs", b"lustre", b"gpfs", b"beegfs", b"ceph", b"cifs", b"smb", b"afs", b"9p"),
    *(b"panfs", b"wekafs", b"gfs2", b"ocfs2", b"virtiofs", b"fuse"),
)
_LOCAL = (b"fuseblk", b"fuse.fuse-overlayfs")


def is_on_network(folder: str) -> bool:
    device = os.stat(folder).st_dev
    numbers = f"{os.major(device)}:{os.minor(device)}".encode()
    for line in read_file("/proc/self/mountinfo").splitlines():
        if line.split()[2] == numbers:
            kind = line.partition(b" - ")[2].split()[0]
            return kind.startswith(_NETWORK) and kind not in _LOCAL
    return False


def mount_id(folder: str) -> str:
    """Processes that get the same surely see each other's locks and writes there."""
    boot = read_file("/proc/sys/kernel/random/boot_id").decode().strip()
    return f"{boot or os.uname().nodename}/{os.stat(folder).st_dev}"
