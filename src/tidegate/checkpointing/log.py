"""The stored format: two files of records. When one is long, the other is begun anew.

A file has a line with the version, and then a `Head`. Each record has a mark, its kind, its file's
generation, its size and a checksum. A record that is cut short or damaged is passed over, and each
save has the whole state, so the last one that can be read counts.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
from xxhash import xxh3_64

from tidegate.checkpointing.history import Flat, History, Key, Replies
from tidegate.checkpointing.lock import Lock

VERSION = 1
_TITLE = b"tidegate actor "
_FIRST_LINE = b"%s%d\n" % (_TITLE, VERSION)
_FILE_NAMES = "0.log", "1.log"
_MARK = b"\xf5tg\xa1"
_FRAME, _NUMBER, _KEY = struct.Struct("<4sBQQ"), struct.Struct("<Q"), struct.Struct("<QQ")
_HEAD, _BEGIN, _END, _SAVE = range(4)
_ROOM_BYTES = 2 << 20
"""A file is long at this much more than twice its first save."""
_JOINED_BYTES = 64 << 10


class Owner(msgspec.Struct, frozen=True):
    code: bytes
    arguments: bytes
    """These two are digests."""
    run: str
    actor: bytes
    """It stays the same over restarts, but not in another run."""
    given_code: bytes = b""
    """A digest of the code that the arguments reach. It is compared only where both have one."""
    namespace: str = ""
    """The same goes for this: the one that a named actor's program chose."""


class Head(msgspec.Struct):
    owner: Owner
    history: Flat
    follows_a_save: bool


class _Record(NamedTuple):
    generation: int
    file: int
    kind: int
    body: memoryview


_encode = msgspec.msgpack.Encoder().encode
_decode_replies = msgspec.msgpack.Decoder(Replies).decode


class Log:
    """Call `read`, and then `start_file`, before anything is written."""

    def __init__(self, folder: str, patience_s: float) -> None:
        self.folder, self.lock = folder, Lock(folder, patience_s)
        self.owner: Owner | None = None
        self.history = History()
        self.has_passed_over = False
        """Something that came after the state which `read` gave could not be read."""
        self._file: Any = None
        self._generation = self._end = self._long_at = self._state_digest = 0
        self._file_with_state: int | None = None
        self._number = 0

    # Reading

    def read(self) -> bytes | None:
        """Return the last state, if there has been any."""
        records, flaws = list[_Record](), list[tuple[int, bool]]()
        for number in range(len(_FILE_NAMES)):
            records += self._records(number, flaws)
        records.sort(key=lambda record: record.generation)
        state, had_state = None, any(not is_torn for _, is_torn in flaws)
        for record in records:
            self._generation, body = record.generation, record.body
            if record.kind == _HEAD:
                head = msgspec.msgpack.decode(body, type=Head)
                self.owner, self.history = head.owner, History(head.history)
                had_state |= head.follows_a_save
            elif record.kind == _BEGIN:
                self.history.begin(_KEY.unpack(body))
            elif record.kind == _END:
                self.history.end_unsaved(_KEY.unpack(body))
            else:
                start = _NUMBER.size + _NUMBER.unpack_from(body)[0]
                self.history.save(_decode_replies(body[_NUMBER.size : start]))
                if len(body) > start:
                    state, self._file_with_state = record._replace(body=body[start:]), record.file
        if (had_state and state is None) or (state is not None and self.owner is None):
            raise ValueError(f"No save in {self.folder} can be read. To start anew, delete it.")
        if state is None:
            paths = (os.path.join(self.folder, name) for name in _FILE_NAMES)
            self.has_passed_over = self.owner is None and any(map(os.path.exists, paths))
            return None
        self.has_passed_over = any(not 0 < of < state.generation for of, _ in flaws)
        return bytes(state.body)

    def _records(self, number: int, flaws: list[tuple[int, bool]]) -> Iterator[_Record]:
        """`flaws` gets the generation, and whether it is just an end that was cut off."""
        path = os.path.join(self.folder, _FILE_NAMES[number])
        try:
            with open(path, "rb") as file:
                data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except (FileNotFoundError, ValueError):  # The second is for an empty one.
            return
        version = data.readline().removeprefix(_TITLE).strip()
        if version.isdigit() and int(version) > VERSION:
            raise ValueError(f"{path} was written by a later tidegate. Upgrade to use it.")
        view, at, generation = memoryview(data), len(_FIRST_LINE), 0
        flaw = None
        while 0 <= at < len(data):
            start = end = at + _FRAME.size + _NUMBER.size
            if start <= len(data):
                mark, kind, of, size = _FRAME.unpack_from(data, at)
                frame, end = data[at : at + _FRAME.size], start + size
                body = view[start:end]
                if mark == _MARK and data[start - 8 : start] == _checksum(at, frame, [body]):
                    yield _Record(generation := of, number, kind, body)
                    at = end
                    if kind == _SAVE and size > _NUMBER.size + _NUMBER.unpack_from(body)[0]:
                        flaw = None  # Only a save with a state makes up for what is lost.
                    continue
            flaw = flaw is None and end > len(data) and _MARK.startswith(data[at : at + 4])
            at = data.find(_MARK, at + 1)
        if flaw is not None:
            flaws.append((generation, flaw))

    # Writing

    def start_file(self, owner: Owner) -> None:
        """Write over the file that does not have the last state."""
        self.lock.keep()
        kept = self._file_with_state
        if kept is not None:  # Or a power cut could leave neither.
            with open(os.path.join(self.folder, _FILE_NAMES[kept]), "rb") as file:
                os.fsync(file.fileno())
        self._number = 1 if kept == 0 else 0
        path = os.path.join(self.folder, _FILE_NAMES[self._number])
        before, self._file = self._file, open(path, "wb", buffering=0)  # noqa: SIM115
        if before is not None:
            before.close()
        self.owner, self._generation = owner, self._generation + 1
        self._end, self._long_at = 0, -1  # Until it has a head, it takes no other record.
        self._write([_FIRST_LINE])
        self._append(_HEAD, [_encode(Head(owner, self.history.flat(), kept is not None))])
        self._long_at = self._state_digest = 0

    def begin(self, key: Key) -> None:
        self._note(_BEGIN, key)
        self.history.begin(key)

    def end_unsaved(self, key: Key) -> None:
        self._note(_END, key)
        self.history.end_unsaved(key)

    def _note(self, kind: int, key: Key) -> None:
        if self._long_at < 0 and self.owner is not None:
            self.start_file(self.owner)
        self._append(kind, [_KEY.pack(*key)])

    def save(self, replies: Replies, state: Sequence[Any]) -> None:
        if self._long_at and self._end > self._long_at and self.owner is not None:
            self.start_file(self.owner)
        hasher, encoded = xxh3_64(), _encode(replies)
        for piece in state:
            hasher.update(piece)
        digest = hasher.intdigest()
        changed = state if digest != self._state_digest else ()
        self._append(_SAVE, [_NUMBER.pack(len(encoded)), encoded, *changed])
        self._state_digest, self._file_with_state = digest, self._number
        self._long_at = self._long_at or 2 * self._end + _ROOM_BYTES
        self.history.save(replies)

    def _append(self, kind: int, pieces: list[Any]) -> None:
        self.lock.keep()
        size = sum(map(len, pieces))
        frame = _FRAME.pack(_MARK, kind, self._generation, size)
        pieces.insert(0, frame + _checksum(self._end, frame, pieces))
        self._write([b"".join(pieces)] if size < _JOINED_BYTES else pieces)

    def _write(self, pieces: list[Any]) -> None:
        fd, end = self._file.fileno(), self._end
        try:
            for piece in pieces:
                while (count := os.pwrite(fd, piece, end)) < len(piece):
                    piece, end = memoryview(piece)[count:], end + count
                end += count
            if self.lock.turn is not None:  # What lingers in this host's memory is lost with it.
                os.fsync(fd)
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(fd, self._end)
            raise
        self._end = end

    def reread(self) -> bytes | None:
        """Return the last state, and go on writing as before."""
        kept = dict(vars(self))
        try:
            return self.read()
        finally:
            vars(self).update(kept)

    def close(self) -> None:
        self.lock.release()
        if self._file is not None:
            self._file.close()


def _checksum(at: int, frame: bytes, pieces: Sequence[Any]) -> bytes:
    """With the place as its seed, so that a record inside a user's state is not taken for one."""
    hasher = xxh3_64(frame, at)
    for piece in pieces:
        hasher.update(piece)
    return hasher.digest()
