"""Where the memory of the object stores has gone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from tidegate._sizes import format_size
from tidegate.api.lifecycle import engine

if TYPE_CHECKING:
    from tidegate.engine.records import ReferenceRecord, Snapshot, StoreRecord


class MemorySummary(NamedTuple):
    """Every live reference, and each live node's store by its id. `str()` gives it as text."""

    references: list[ReferenceRecord]
    stores: dict[str, StoreRecord]

    @classmethod
    def _of(cls, snapshot: Snapshot) -> MemorySummary:
        live = (node for node in snapshot.nodes if node.state in ("ALIVE", "DRAINING"))
        references = sorted(snapshot.objects, key=lambda row: -(row.size_bytes or 0))
        return cls(references, {node.node_id: node.store for node in live})

    def __str__(self) -> str:
        rows = [
            (
                row.kind,
                row.object_id,
                "?" if row.size_bytes is None else format_size(row.size_bytes),
                row.place,
                row.holder if row.pid is None else f"{row.holder} (pid {row.pid})",
            )
            for row in self.references
        ]
        lines = aligned([("KIND", "ID", "SIZE", "PLACE", "HOLDER"), *rows]) if rows else []
        lines += [
            f"Node {node_id}: {format_size(store.used_bytes)} of "
            f"{format_size(store.capacity_bytes)} in use, {store.objects_in_memory} objects; "
            f"{format_size(store.spilled_bytes)} spilled, {store.objects_spilled} objects"
            for node_id, store in self.stores.items()
        ]
        return "\n".join(lines if rows else ["No references.", *lines])

    def __repr__(self) -> str:
        return str(self)


def memory_summary() -> MemorySummary:
    """Return every live reference, largest first, and each node's totals. Print it for a table."""
    return MemorySummary._of(engine().snapshot(["nodes", "objects"]))


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
