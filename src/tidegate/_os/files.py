"""The files that a process has left open for writing, when it exits with no cleanup by Python."""

from __future__ import annotations

import fcntl
import gc
import io
import os
import resource
import stat
import sys
from collections.abc import Set
from typing import Any

_OWN_FORMATS = (("zipfile", "ZipFile"), ("tarfile", "TarFile"), ("shelve", "Shelf"))
"""Those that write an ending, and are no `io` objects."""


def open_for_writing() -> set[tuple[int, int]]:
    """Return descriptors and their inodes. To find Python's objects takes a walk of the heap."""
    try:
        numbers = list(map(int, os.listdir("/proc/self/fd")))
    except OSError:  # All descriptors are taken.
        numbers = list(range(resource.getrlimit(resource.RLIMIT_NOFILE)[0]))
    found = set()
    for fd in numbers:
        try:
            access = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
            if fd <= 2 or access == os.O_RDONLY:
                continue
            status = os.fstat(fd)
        except OSError:
            continue
        # The embedded engine's own files have no names, and its pipes go both ways.
        is_named = stat.S_ISREG(status.st_mode) and status.st_nlink
        if is_named or (stat.S_ISFIFO(status.st_mode) and access == os.O_WRONLY):
            found.add((fd, status.st_ino))
    return found


def flush_all(finish: bool, ignored: Set[tuple[int, int]] = frozenset()) -> None:
    """Write out what is buffered. With `finish`, also close what needs an ending, as gzip does."""
    if open_for_writing() <= ignored:
        return
    formats = [
        getattr(sys.modules[home], name) for home, name in _OWN_FORMATS if home in sys.modules
    ]
    wanted, objects = (io.IOBase.__base__, *formats), gc.get_objects()
    kinds = {id(kind): kind for kind in map(type, objects)}
    chosen = {key for key, kind in kinds.items() if any(map(_inherits(kind), wanted))}
    found: list[Any] = [each for each in objects if id(type(each)) in chosen]
    texts = [each for each in found if isinstance(each, io.TextIOWrapper)]
    plain = [each for each in found if isinstance(each, io.BufferedWriter | io.BufferedRandom)]
    layers = [each for each in found if type(each).__module__ != "_io" and not _is_standard(each)]
    # From the outside in. An archive may be written through gzip, and that through a buffer.
    layers.sort(key=lambda each: isinstance(each, io.IOBase))
    for each in (*texts, *plain):
        _try(each, "flush")
    for each in layers:
        _try(each, "close" if finish else "flush")
    for each in plain:
        _try(each, "flush")


def _inherits(kind: type) -> Any:
    """Unlike `issubclass`, this runs none of the user's code."""
    return lambda base: any(each is base for each in type.__dict__["__mro__"].__get__(kind))


def _is_standard(file: object) -> bool:
    streams = sys.stdout, sys.stderr
    return any(file is each or file is getattr(each, "buffer", None) for each in streams)


def _try(file: Any, method: str) -> None:
    try:
        getattr(file, method)()
    except OSError as error:
        if error.errno is not None:
            name = getattr(file, "name", "A file")
            os.write(2, f"{name} was left open, and could not be written: {error}\n".encode())
    except Exception:  # It is closed already, or not for writing.
        pass
