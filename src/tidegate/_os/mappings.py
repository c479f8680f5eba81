"""Views of shared memory that a write cannot get through.

A read-only flag stops NumPy, but not PyTorch or C code. So objects are mapped copy-on-write.
Faulting pages in costs about as much as reading them, so a mapping serves further readers of its
range, then or later, for as long as nobody has written to it.
"""

from __future__ import annotations

import ctypes
import math
import os
import resource
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from tidegate._os import forks, pages

ALIGNMENT = 64
_MAX_IDLE = 64
_MAX_MAPPINGS = 30_000
"""Linux allows a process 65,530 by default."""
_PAGEMAP_STEP_BYTES = 1 << 18
_NOT_OWN = bytes(top for top in range(256) if top & 0x20 or not top & 0xC0)
"""Top bytes of entries in `pagemap`: the page is the file's, or is neither present nor swapped."""

_BufferView = ctypes.c_void_p * 16  # Room for a Py_buffer, which begins with the address.
_mapped: set[int] = set()
_leased: set[_Mapping] = set()
"""Or the collector would unmap one with the cycle that its window is in, though it is reused."""


def address_of(piece: Any) -> int:
    """ctypes has no plainer way for a buffer that is read-only."""
    view = _BufferView()
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(piece), view, 0)
    address = view[0] or 0
    ctypes.pythonapi.PyBuffer_Release(view)
    return address


def aligned_copy(data: bytes | memoryview) -> memoryview:
    room = bytearray(len(data) + ALIGNMENT)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(room)) % ALIGNMENT
    view = memoryview(room)[start : start + len(data)]
    view[:] = data
    return view


class Window(ctypes.c_char * (1 << 46)):  # type: ignore[misc]
    """The memory behind part of a file. Every array over it keeps this alive, and so its `owner`.

    It is declared far too long, to spare ctypes a new type for each size. Views are cut to size.
    """

    file: MappedFile
    offset: int
    owner: object
    """What keeps that part of the file from being used for something else."""
    lease: _Lease | None = None

    def map_privately(self, part: memoryview) -> memoryview:
        """Return a view of `part` that can be written to, and changes nothing else."""
        offset = self.offset + address_of(part) - ctypes.addressof(self)
        return self.file.view_or_copy(offset, part, self.owner, to_write=True)

    def for_reading(self, whole: memoryview) -> memoryview:
        """Return all of this window in a form that keeps a stray write out of the file."""
        return whole if self.lease else self.file.view_or_copy(self.offset, whole, self.owner)


class MappedFile:
    def __init__(self, borrow: Callable[[], AbstractContextManager[int]], reuse: bool) -> None:
        self._borrow = borrow
        self._reuse = reuse and pages.address_space_bytes() == math.inf
        self._idle: dict[tuple[int, int], _Mapping] = {}
        self._in_use: dict[tuple[int, int], weakref.ref[Window]] = {}

    def window(self, address: int, offset: int, size_bytes: int, owner: object) -> memoryview:
        """Return a view of the part at `offset`, which is mapped at `address` already."""
        window: Any = Window.from_address(address)
        window.file, window.offset, window.owner = self, offset, owner
        forks.keep_for_children(window)
        return memoryview(window).cast("B")[:size_bytes]

    def view(
        self, offset: int, size_bytes: int, owner: object, to_write: bool = False
    ) -> memoryview:
        """Map a part, copy-on-write, for as long as the view or any made from it lives."""
        part = offset, size_bytes
        window: Any = None if to_write else self._window_on(part)
        if window is not None and window.lease.is_clean():
            return memoryview(window).cast("B")[:size_bytes]
        skipped = offset % pages.PAGE_BYTES
        extent = offset - skipped, skipped + size_bytes
        mapping = self._idle.pop(extent, None)
        if mapping is None:
            with self._borrow() as fd:
                mapping = _Mapping(fd, extent)
        view = self.window(mapping.address + skipped, offset, size_bytes, owner)
        window = view.obj
        window.lease = _Lease(self, part, mapping)
        if not to_write:  # Not the lease, which a weak reference still finds while it is finalized.
            self._in_use[part] = weakref.ref(window)
        return view

    def view_or_copy(
        self, offset: int, shared: memoryview, owner: object, to_write: bool = False
    ) -> memoryview:
        """As `view`, for a part that is at hand. It is copied if it cannot be mapped."""
        if len(_mapped) < _MAX_MAPPINGS:
            try:
                return self.view(offset, len(shared), owner, to_write)
            except OSError:
                self._idle.clear()
        return aligned_copy(shared)

    def _window_on(self, part: tuple[int, int]) -> Window | None:
        known = self._in_use.get(part)
        return known() if known else None

    def take_back(self, lease: _Lease) -> None:
        extent = lease.mapping.extent
        if self._window_on(lease.part) is None:
            self._in_use.pop(lease.part, None)
        if self._reuse and lease.is_clean():
            self._idle[extent] = lease.mapping
            if len(self._idle) > _MAX_IDLE:
                self._idle.pop(next(iter(self._idle.copy()), extent), None)

    def close(self) -> None:
        """Views that are in use stay valid."""
        self._reuse = False
        self._idle.clear()


class _Mapping:
    address = 0

    def __init__(self, fd: int, extent: tuple[int, int]) -> None:
        self.extent = extent
        self.address = pages.map_file(fd, *extent)
        _mapped.add(self.address)

    def was_written(self) -> bool:
        """Say whether it has any page of its own, or that cannot be told."""
        at = self.address // pages.PAGE_BYTES * 8
        end = at + -(-self.extent[1] // pages.PAGE_BYTES) * 8
        try:
            with open("/proc/self/pagemap", "rb", buffering=0) as file:
                while at < end:
                    entries = os.pread(file.fileno(), min(end - at, _PAGEMAP_STEP_BYTES), at)
                    if not entries or entries[7::8].translate(None, _NOT_OWN):
                        return True
                    at += len(entries)
        except OSError:
            return True
        return False

    def __del__(self, unmap: Any = pages.unmap, forget: Any = _mapped.discard) -> None:
        try:
            if self.address:
                forget(self.address)
                address, self.address = self.address, 0
                unmap(address, self.extent[1])
        except (AttributeError, TypeError):  # The interpreter is half gone.
            pass


class _Lease:
    """A window's use of a mapping."""

    _file: MappedFile | None = None

    def __init__(self, file: MappedFile, part: tuple[int, int], mapping: _Mapping) -> None:
        self.part, self.mapping = part, mapping
        _leased.add(mapping)
        self._faults_when_clean, self._file = _faults(), file

    def is_clean(self) -> bool:
        faults = _faults()  # The first write to a page is one. Some sandboxes count none.
        if not 0 < faults == self._faults_when_clean and self.mapping.was_written():
            return False
        self._faults_when_clean = faults
        return True

    def __del__(self) -> None:
        file, self._file = self._file, None
        try:
            _leased.discard(self.mapping)
            if file is not None:
                file.take_back(self)
        except (AttributeError, NameError, TypeError):  # The interpreter is half gone.
            pass


def _faults() -> int:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt
