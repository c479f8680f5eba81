"""What a call has read, as it is kept with its result, and whether all of that is still so."""

from __future__ import annotations

import os
import stat
import struct
import time
from collections.abc import Mapping
from typing import Literal

import msgspec
from xxhash import xxh3_64_digest, xxh3_128

from tidegate._bounded import cached
from tidegate._sizes import MIB
from tidegate.cache import index

MARK = b"R"
"""Starts an entry or a record that has `Reads` before its value."""
COMMAND_LINE, FOLDER, VARIABLES = "=argv", "=cwd", "=names"
"""These count as variables, which can have no such name."""
_LABELS = {
    COMMAND_LINE: "the command line",
    FOLDER: "the working folder",
    VARIABLES: "the set of variables",
}

Kind = Literal["file", "names", "tree", "stat", "times"]
"""Its content; the names in a folder; the content of all below a folder; its type and size; when
it was changed, and what is in it."""

_HEADER = struct.Struct("<cBI")
_VERSION = 1
_MAX_HASHED_BYTES = 1024 * MIB
_MAX_DIGESTS = 100_000
_SETTLES_IN_NS, _SETTLES_IN_WHOLE_SECONDS_NS = 20_000_000, 2_000_000_000
"""A file can change again within one tick of its clock, and keep its time."""

_stat = os.stat
_digests: dict[bytes, bytes] = {}


class Path(msgspec.Struct, array_like=True, frozen=True):
    kind: Kind
    path: bytes
    """As the call gave it, so that a project can be moved with its cache."""
    stamp: bytes
    """Sizes and times. If they are as they were, so is the content."""
    digest: bytes


class Reads(msgspec.Struct, array_like=True):
    paths: list[Path]
    variables: dict[bytes, bytes]
    is_random: bool


_decode = msgspec.msgpack.Decoder(Reads).decode


def encode(reads: Reads) -> bytes:
    if not (reads.paths or reads.variables or reads.is_random):
        return b""
    body = msgspec.msgpack.encode(reads)
    return _HEADER.pack(MARK, _VERSION, len(body)) + body


def split(entry: bytes) -> tuple[bytes, bytes]:
    """Return the encoded reads, which may be empty, and the value."""
    end = _HEADER.size + _HEADER.unpack_from(entry)[2] if entry[:1] == MARK else 0
    return entry[:end], entry[end:]


def decode(encoded: bytes) -> Reads:
    if encoded[1] != _VERSION:
        raise ValueError("A later tidegate has written this.")
    return _decode(encoded[_HEADER.size :])


def digests_of(variables: Mapping[str, str]) -> dict[bytes, bytes]:
    """Their values may be secrets, and are not kept."""
    return {os.fsencode(k): xxh3_64_digest(os.fsencode(v)) for k, v in variables.items()}


def first_change(
    reads: Reads, variables: dict[bytes, bytes], known: dict[Path, bool]
) -> str | None:
    """Name what is no longer as the call found it. `known` has verdicts on folders."""
    for name, digest in reads.variables.items():
        if variables.get(name, b"") != digest:
            return _LABELS.get(text := os.fsdecode(name), f"the variable {text}")
    for each in reads.paths:
        is_folder = each.kind in ("names", "tree")
        holds = known[each] if is_folder and each in known else _holds(each)
        if is_folder:
            known[each] = holds
        if not holds:
            return f"the {'folder' if is_folder else 'file'} {os.fsdecode(each.path)}"
    return None


def _holds(was: Path) -> bool:
    path = os.fsdecode(was.path)
    if was.stamp and was.stamp == stamp_of(path):
        return True
    return look_at(was.kind, path).digest == was.digest


def look_at(kind: Kind, path: str) -> Path:
    try:
        found = _stat(path)
        if path.endswith("-wal") and not found.st_size:  # SQLite's readers make an empty one.
            return Path(kind, os.fsencode(path), b"", b"")
        if kind == "file" and stat.S_ISREG(found.st_mode):
            return Path(kind, os.fsencode(path), _settled(found), _content(path, found))
        if kind == "times":
            inside = sorted(os.listdir(path)) if stat.S_ISDIR(found.st_mode) else ()
            paths = path, *(os.path.join(path, name) for name in inside)
            digest = xxh3_64_digest(b"".join(stamp_of(each)[:24] for each in paths))
        elif kind in ("names", "tree") and stat.S_ISDIR(found.st_mode):
            digest = _folder(path, with_content=kind == "tree")
        else:
            size_bytes = found.st_size * stat.S_ISREG(found.st_mode)
            digest = b"%d %d" % (stat.S_IFMT(found.st_mode), size_bytes)
    except (OSError, ValueError):
        digest = b""
    return Path(kind, os.fsencode(path), b"", digest)


def stamp_of(path: str) -> bytes:
    try:
        return _stamp(_stat(path))
    except (OSError, ValueError):
        return b""


def is_edited(path: str, stamp: bytes) -> bool:
    """A new owner or mode is no edit. SQLite sets both when it opens a log."""
    now = stamp_of(path)
    return (stamp[:16], stamp[24:]) != (now[:16], now[24:])


def _stamp(found: os.stat_result) -> bytes:
    return struct.pack("<qqqQ", found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino)


def _settled(found: os.stat_result) -> bytes:
    tick_ns = _SETTLES_IN_NS if found.st_ctime_ns % 10**9 else _SETTLES_IN_WHOLE_SECONDS_NS
    return _stamp(found) if found.st_ctime_ns < time.time_ns() - tick_ns else b""


def _content(path: str, found: os.stat_result) -> bytes:
    if found.st_size > _MAX_HASHED_BYTES:  # The call may have read only its header.
        return b"%d %d" % (found.st_size, found.st_mtime_ns)

    def read() -> bytes:
        digest = xxh3_128()
        with open(path, "rb", buffering=0) as file:
            while piece := file.read(MIB):
                digest.update(piece)
        return digest.digest()

    return cached(_digests, stamp, read, _MAX_DIGESTS) if (stamp := _settled(found)) else read()


def _folder(path: str, with_content: bool) -> bytes:
    digest = xxh3_128()
    for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
        is_folder = entry.is_dir(follow_symlinks=False)
        if not (is_folder and is_ours(entry.path)):
            digest.update(os.fsencode(entry.name) + b"/")
            if with_content:
                digest.update(look_at("tree" if is_folder else "file", entry.path).digest)
    return digest.digest()


def is_ours(folder: str) -> bool:
    """A cache may lie among its calls' inputs, and so may what Python compiles."""
    is_cache = os.access(os.path.join(folder, index.INDEX), os.F_OK)
    return is_cache or os.path.basename(folder) == "__pycache__"
