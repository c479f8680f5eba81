"""A node's large values: in the arena while they fit, and on disk when they do not.

A blob's block is neither reused nor spilled while a reader has it pinned. Methods named `try_`
never wait, and serve the event loop. The others that may wait say so, and run in threads.
"""

from __future__ import annotations

import errno
import sys
import threading
import traceback
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable

import msgspec

from tidegate._sizes import format_size
from tidegate.embedded import wire
from tidegate.embedded.node.arena import Arena, whole_pages
from tidegate.embedded.node.spill import Extent, SpillFolder
from tidegate.engine.records import StoreRecord
from tidegate.memory import AllocationTimeout, RetryingAllocator

_GRACE_S = 1.0
"""How long a writer waits for readers to let go, or for disk to free, before it does without."""
_BATCH_BYTES = 8 << 20

Location = tuple[int, wire.Descriptor | None]
"""An offset, in a file or else in the arena."""


class NoRoom(Exception):
    def __init__(self, failure: wire.Failure) -> None:
        self.failure = failure


class Reader(msgspec.Struct, eq=False):
    """One connection to the store."""

    number: int = 0
    name: str = ""
    pins: Counter[int] = msgspec.field(default_factory=Counter)
    written: set[int] = msgspec.field(default_factory=set)
    gone: bool = False


class _Blob(msgspec.Struct, eq=False):
    id: int
    size_bytes: int
    writer: Reader
    offset: int | None = None
    extent: Extent | None = None
    pins: int = 0
    sealed: bool = False
    restoring: bool = False
    spare: bool = False
    read: bool = False
    freed: bool = False


class Store:
    def __init__(self, config: wire.NodeConfig, tell_head: Callable[[wire.Message], None]) -> None:
        self.arena = Arena(config.store_bytes)
        self._disk = SpillFolder(config.spill_folder)
        self._allocator = RetryingAllocator(self._take_block, self.arena.free)
        self._tell_head = tell_head
        self._changed = threading.Condition(threading.Lock())
        self._blobs: dict[int, _Blob] = {}
        self._evictable: OrderedDict[int, _Blob] = OrderedDict()
        """Sealed, in the arena and not pinned; the least recently used first."""
        self._readers: set[Reader] = set()
        self._waiting_for: Counter[int] = Counter()
        self._room_wanted = threading.Event()
        self._has_spiller = self._has_complained = False
        self._spilling = False
        self._disk_full = False
        self._evictions = self._spilled_bytes = self._spilled_count = 0
        self._jammed = False

    # Writing

    def has(self, blob_id: int) -> bool:
        return blob_id in self._blobs

    def try_create(self, reader: Reader, blob_id: int, size_bytes: int) -> Location | None:
        offset = self._allocator.try_allocate(size_bytes)
        return None if offset is None else self._add(_Blob(blob_id, size_bytes, reader, offset))

    def create(self, reader: Reader, blob_id: int, size_bytes: int) -> Location:
        """Wait for room in the arena; failing that use a file; failing that raise NoRoom."""
        blob = _Blob(blob_id, size_bytes, reader, self._make_room(size_bytes, patient=True))
        if blob.offset is None:
            try:
                blob.extent = self._reserve_disk(size_bytes)
            except OSError as error:
                raise NoRoom(self._explain(size_bytes, error)) from None
        return self._add(blob)

    def seal(self, reader: Reader, blob_id: int, checksum: int) -> None:
        with self._changed:
            self._seal(reader, blob_id, checksum)

    def seal_copy(self, reader: Reader, blob_id: int, checksum: int, keep: bool) -> None:
        """Tell the head in the same step, or it might hear of the copy after the copy's end."""
        with self._changed:
            self._blobs[blob_id].spare = not keep
            self._tell_head(wire.Copied(blob_id, keep))
            self._seal(reader, blob_id, checksum)

    def _seal(self, reader: Reader, blob_id: int, checksum: int) -> None:
        blob = self._blobs[blob_id]
        blob.sealed = True
        if blob.extent is not None:
            blob.extent.checksum = checksum
        self._unpin(reader, blob)
        self._changed.notify_all()

    def adopt(self, blob_id: int, keep: bool) -> bool:
        """Like `seal_copy`, if we have the blob already. Say whether we do."""
        with self._changed:
            blob = self._blobs.get(blob_id)
            if blob is None or not blob.sealed:
                return False
            blob.spare = (blob.spare or blob.freed) and not keep
            blob.freed = False
            self._tell_head(wire.Copied(blob_id, keep))
            return True

    def _add(self, blob: _Blob) -> Location:
        with self._changed:
            self._jammed = self._jammed and blob.offset is None
            self._blobs[blob.id] = blob
            blob.writer.written.add(blob.id)
            return self._pin(blob.writer, blob)

    # Reading

    def try_read(self, reader: Reader, blob_id: int) -> Location | None:
        with self._changed:
            blob = self._blobs.get(blob_id)
            if blob is None or not blob.sealed or blob.offset is None:
                return None
            blob.read = True
            return self._pin(reader, blob)

    def read(self, reader: Reader, blob_id: int, restore: bool) -> Location | None:
        """Wait until the blob can be read. Return None if we do not have it, or not intact."""
        with self._changed:
            while (blob := self._blobs.get(blob_id)) and (blob.restoring or not blob.sealed):
                self._changed.wait()
            if blob is None:
                return None
            if blob.offset is not None:
                blob.read = True
                return self._pin(reader, blob)
            blob.restoring = True
            blob.pins += 1
        assert blob.extent is not None
        offset = self._make_room(blob.size_bytes, patient=False) if restore else None
        target = None if offset is None else self.arena.view(offset, blob.size_bytes)
        intact = blob.extent.read_into(target)
        with self._changed:
            blob.restoring, blob.read = False, True
            location = None
            if intact:
                blob.offset = offset
                location = self._pin(reader, blob)
            else:
                blob.freed = True
                if offset is not None:
                    self._allocator.free(offset)
                reason = f"its spill file in {self._disk.path} was cut short or changed"
                self._tell_head(wire.CopyGone(blob_id, reason))
            self._release(blob)
            self._changed.notify_all()
        return location

    def unpin(self, reader: Reader, blob_ids: Iterable[int]) -> None:
        with self._changed:
            for blob_id in blob_ids:
                if reader.pins[blob_id]:
                    self._unpin(reader, self._blobs[blob_id])

    def leave(self, reader: Reader) -> list[int]:
        """Drop all that a reader has pinned, and return the blobs that it wrote."""
        with self._changed:
            reader.gone = True
            self._readers.discard(reader)
            for blob_id in list(reader.pins.elements()):
                self._unpin(reader, self._blobs[blob_id])
            return list(reader.written)

    def free(self, blob_ids: Iterable[int]) -> None:
        with self._changed:
            for blob in filter(None, map(self._blobs.get, blob_ids)):
                blob.freed = True
                if not blob.pins:
                    self._delete(blob)

    def _pin(self, reader: Reader, blob: _Blob) -> Location:
        if blob.offset is not None:
            location: Location = blob.offset, None
        else:
            assert blob.extent is not None
            location = blob.extent.offset, blob.extent.file.descriptor
        blob.pins += 1
        self._evictable.pop(blob.id, None)
        if reader.gone:
            self._release(blob)
        else:
            reader.pins[blob.id] += 1
            self._readers.add(reader)
        return location

    def _unpin(self, reader: Reader, blob: _Blob) -> None:
        reader.pins[blob.id] -= 1
        if not reader.pins[blob.id]:
            del reader.pins[blob.id]
        self._release(blob)

    def _release(self, blob: _Blob) -> None:
        blob.pins -= 1
        if blob.pins:
            return
        if blob.freed or not blob.sealed:
            self._delete(blob)
        elif blob.offset is not None:
            self._evictable[blob.id] = blob
            if self._waiting_for:
                self._room_wanted.set()

    def _delete(self, blob: _Blob) -> None:
        del self._blobs[blob.id]
        self._evictable.pop(blob.id, None)
        blob.writer.written.discard(blob.id)
        if blob.offset is not None:
            self._allocator.free(blob.offset)
        if blob.extent is not None:
            self._disk.release(blob.extent)
            if self._waiting_for:
                self._room_wanted.set()
        self._changed.notify_all()

    # Making room

    def _take_block(self, size_bytes: int, alignment: int) -> int | None:
        offset = self.arena.allocate(size_bytes)
        if offset is None and self._waiting_for:
            self._room_wanted.set()
        return offset

    def _make_room(self, size_bytes: int, patient: bool) -> int | None:
        """Wait for a block for as long as spilling makes progress; if `patient`, a little more."""
        if size_bytes > self.arena.capacity_bytes:
            return None
        with self._changed:
            if (self._jammed or not patient) and not self._could_evict(size_bytes):
                return self._allocator.try_allocate(size_bytes)
            if not self._has_spiller:
                try:
                    threading.Thread(target=self._spill_for_ever, daemon=True).start()
                except RuntimeError as error:
                    self._complain(error)
                    return self._allocator.try_allocate(size_bytes)
                self._has_spiller = True
            self._waiting_for[size_bytes] += 1
        try:
            while True:
                evictions = self._evictions
                try:
                    return self._allocator.allocate(size_bytes, 1, _GRACE_S if patient else 0.05)
                except AllocationTimeout:
                    if evictions == self._evictions and not self._spilling:
                        self._jammed = self._jammed or patient
                        return None
        finally:
            with self._changed:
                self._waiting_for -= Counter([size_bytes])

    def _could_evict(self, size_bytes: int) -> bool:
        return self._spilling or bool(self._evictable) or self.arena.has_room(size_bytes)

    def _spill_for_ever(self) -> None:
        while self._room_wanted.wait():
            self._room_wanted.clear()
            self._spilling = True
            try:
                while self._evict_some():
                    pass
            except Exception as error:
                self._complain(error)
            finally:
                self._spilling = False

    def _complain(self, error: Exception) -> None:
        if not self._has_complained:
            self._has_complained = True
            details = "".join(traceback.format_exception(error))
            text = (
                "(tidegate) Spilling failed, so what does not fit the store goes straight to disk."
            )
            print(f"{text}\n{details}", file=sys.stderr, flush=True)

    def _evict_some(self) -> bool:
        """Drop what costs nothing to drop, or else spill a batch. Say whether to go on."""
        with self._changed:
            wanted = max(self._waiting_for, default=0)
            if self.arena.has_room(whole_pages(wanted)):
                return False
            # A copy that nobody has read yet was fetched for someone who is about to.
            spare = next((b for b in self._evictable.values() if b.spare and b.read), None)
            if spare is not None:
                self._evictions += 1
                self._delete(spare)
                self._tell_head(wire.CopyGone(spare.id, "it was a spare copy"))
                return True
            batch: list[_Blob] = []
            total = 0
            for blob in self._evictable.values():
                if self._disk_full and blob.extent is None and batch:
                    continue
                batch.append(blob)
                total += blob.size_bytes
                if (
                    total >= min(_BATCH_BYTES, self.arena.capacity_bytes // 4)
                    and not self._disk_full
                ):
                    break
            for blob in batch:
                blob.pins += 1
                del self._evictable[blob.id]
        evicted = [self._spill(blob) for blob in batch]
        if not any(evicted):
            self._room_wanted.clear()  # Our own putting back is no reason to try again.
        return any(evicted)

    def _spill(self, blob: _Blob) -> bool:
        assert blob.offset is not None
        extent = None
        try:
            if blob.extent is None and not blob.freed:
                extent = self._disk.reserve(blob.size_bytes)
                extent.write(self.arena.view(blob.offset, blob.size_bytes))
                blob.extent, self._disk_full = extent, False
                self._spilled_bytes += blob.size_bytes
                self._spilled_count += 1
        except Exception as error:
            if not isinstance(error, OSError):
                self._complain(error)
            self._disk_full = True
            if extent is not None:
                self._disk.release(extent)
        with self._changed:
            evicted = blob.pins == 1 and (blob.extent is not None or blob.freed)
            if evicted:
                self._evictions += 1
                self._allocator.free(blob.offset)
                blob.offset = None
            self._release(blob)
        return evicted

    def _reserve_disk(self, size_bytes: int) -> Extent:
        with self._changed:
            error: list[OSError] = []

            def attempt() -> Extent | None:
                try:
                    return self._disk.reserve(size_bytes)
                except OSError as problem:
                    error.append(problem)
                    return None

            extent = self._changed.wait_for(attempt, _GRACE_S)
        if extent is None:
            raise error[-1]
        return extent

    def _explain(self, size_bytes: int, error: OSError) -> wire.Failure:
        record, _ = self.report()
        with self._changed:
            pinned = {
                reader.name: sum(self._blobs[b].size_bytes for b in reader.pins)
                for reader in self._readers
                if reader.pins
            }
            all_pinned = size_bytes <= record.capacity_bytes and not self._evictable
        holders = ", ".join(
            f"{n} ({format_size(size)})" for n, size in Counter(pinned).most_common(8)
        )
        why = error.strerror
        if error.errno == errno.EFBIG:
            why = "the object is larger than `ulimit -f` lets a file be"
        return wire.Failure(
            "ObjectStoreFullError" if all_pinned else "OutOfDiskError",
            f"There is no room for an object of {format_size(size_bytes)}. The store holds "
            f"{format_size(record.used_bytes)} of {format_size(record.capacity_bytes)} in "
            f"{record.objects_in_memory} objects, being read by: {holders or 'nobody'}. The spill "
            f"folder {self._disk.path} holds {format_size(record.spilled_bytes)} in "
            f"{record.objects_spilled} objects, and takes no more: {why}. Drop "
            "references and arrays read from them (memory_summary() lists them), or give init a "
            "larger object_store_memory or another object_spilling_directory.",
        )

    # Upkeep

    def return_idle_pages(self) -> None:
        """Call only while no other thread may be allocating."""
        with self._changed:
            self.arena.return_idle_pages()

    def report(self) -> tuple[StoreRecord, list[int]]:
        """Return the totals, and the blobs that are on disk alone."""
        with self._changed:
            blobs = list(self._blobs.values())
            in_memory = [blob.size_bytes for blob in blobs if blob.offset is not None]
            on_disk = [blob for blob in blobs if blob.offset is None]
        record = StoreRecord(
            capacity_bytes=self.arena.capacity_bytes,
            used_bytes=sum(in_memory),
            objects_in_memory=len(in_memory),
            spilled_bytes=sum(blob.size_bytes for blob in on_disk),
            objects_spilled=len(on_disk),
            ever_spilled_bytes=self._spilled_bytes,
            objects_ever_spilled=self._spilled_count,
        )
        return record, [blob.id for blob in on_disk]
