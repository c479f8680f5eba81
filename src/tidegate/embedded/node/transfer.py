"""Copies a blob from another node's store into ours."""

from __future__ import annotations

import contextlib
import os

from tidegate.embedded import wire
from tidegate.embedded.node.store import NoRoom, Reader, Store
from tidegate.embedded.transport import fileio, sockets
from tidegate.embedded.transport.link import Link


def pull(store: Store, cluster_folder: str, order: wire.Pull) -> wire.CopyFailed | None:
    """Carry out `order`, waiting as long as it takes. The store tells the head of a success."""
    source = order.source
    if store.adopt(source.blob, order.keep):
        return None
    writer = Reader(name="a copy from another node")
    try:
        # The source keeps the blob pinned until this link closes.
        with contextlib.closing(Link(sockets.connect(cluster_folder, source.node))) as link:
            link.send([wire.Read(1, source.blob, restore=False)])
            while isinstance(place := link.next_message(), wire.Delayed):
                pass
            if isinstance(place, wire.Place) and place.file is not None:
                checksum = _copy(store, writer, source, place.file, place.offset)
                link.receive()
                if not link.ended:  # Or else the source has died, and its pin with it.
                    store.seal_copy(writer, source.blob, checksum, order.keep)
                    return None
    except NoRoom as error:
        return wire.CopyFailed(source.blob, source.node, error.failure)
    except (OSError, EOFError):
        pass
    finally:
        store.leave(writer)
    return wire.CopyFailed(source.blob, source.node, None)


def _copy(
    store: Store, writer: Reader, source: wire.Stored, origin: wire.Descriptor, start: int
) -> int:
    size = source.size_bytes
    with fileio.borrowed(origin, os.O_RDONLY) as fd:
        offset, file = store.create(writer, source.blob, size)
        if file is None:
            return fileio.read(fd, start, size, store.arena.view(offset, size))
        return fileio.write(file.fd, offset, fileio.pieces(fd, start, size))
