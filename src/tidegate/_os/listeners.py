"""Makes a C library listen on one address, where it would listen on all interfaces.

XGBoost and LightGBM bind their sockets to the wildcard address, and have no setting for that. A
library calls `bind` through a pointer that the loader fills in, so we point that one library's
pointer at a function of ours. Nothing else in the process is affected.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import mmap
import socket
import struct
from collections.abc import Iterator
from ctypes import c_int, c_size_t, c_uint, c_void_p

_Bind = ctypes.CFUNCTYPE(c_int, c_int, c_void_p, c_uint, use_errno=True)
_libc = ctypes.CDLL(None, use_errno=True)
_real_bind = _Bind(("bind", _libc))
_RTLD_DI_LINKMAP = 2
_RELOCATION_TABLES = ((23, 2), (7, 8))
"""The tags of each one's address and size: DT_JMPREL with DT_PLTRELSZ, DT_RELA with DT_RELASZ."""
_HOST_IN_SOCKADDR = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}

_host = "127.0.0.1"


def confine(library: ctypes.CDLL, host: str) -> bool:
    """From now on, have the library listen on `host`. Return whether it could be made to."""
    global _host
    _host = host
    return _redirect(library._handle)


def address_toward(host: str) -> str:
    """Return the address from which this machine reaches `host`. It sends nothing."""
    family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


@_Bind  # type: ignore[untyped-decorator]
def _bind(fd: int, pointer: int, size: int) -> int:
    address = bytearray(ctypes.string_at(pointer, size))
    (family,) = struct.unpack_from("H", address)
    if (place := _HOST_IN_SOCKADDR.get(family)) and not any(address[place]):
        try:
            address[place] = socket.inet_pton(family, _host)
        except OSError:  # Of the other family. ctypes would turn an exception into any number.
            return -1
    return int(_real_bind(fd, bytes(address), size))


@functools.cache
def _redirect(handle: int) -> bool:
    real, ours = (ctypes.cast(each, c_void_p).value for each in (_real_bind, _bind))
    slots = [slot for slot in _imports(handle) if c_void_p.from_address(slot).value == real]
    for slot in slots:
        page = c_void_p(slot - slot % mmap.PAGESIZE)
        if _libc.mprotect(page, c_size_t(mmap.PAGESIZE), mmap.PROT_READ | mmap.PROT_WRITE):
            return False
        c_void_p.from_address(slot).value = ours
    return bool(slots)


def _imports(handle: int) -> Iterator[int]:
    """Yield where a 64-bit library keeps its pointers to symbols. ctypes has had all resolved."""
    link_map = c_void_p()
    if _libc.dlinfo(c_void_p(handle), _RTLD_DI_LINKMAP, ctypes.byref(link_map)):
        return
    base, _, dynamic = struct.unpack("3Q", ctypes.string_at(link_map, 24))
    entries = (struct.unpack("qQ", ctypes.string_at(at, 16)) for at in itertools.count(dynamic, 16))
    tags = dict(itertools.takewhile(lambda entry: entry[0], entries))
    for start, size in _RELOCATION_TABLES:
        if start in tags:
            address = tags[start] + base * (tags[start] < base)  # Only glibc adds the base itself.
            table = struct.iter_unpack("QQq", ctypes.string_at(address, tags[size]))
            yield from (base + offset for offset, info, _ in table if info >> 32)
