"""`memory_summary` in the text form of Ray's, which people parse."""

from __future__ import annotations

from tidegate.api import checks
from tidegate.api.summary import MemorySummary, aligned
from tidegate.api.watching import snapshot
from tidegate.engine.records import ReferenceRecord, StoreRecord

_UNITS = {"B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9}
_ORDERS = {
    "OBJECT_SIZE": lambda row: row.size_bytes or 0,
    "PID": lambda row: row.pid or 0,
    "REFERENCE_TYPE": lambda row: row.kind,
}
_HEADER = (
    *("IP Address", "PID", "Type", "Call Site", "Status", "Attempt", "Size"),
    *("Reference Type", "Object Ref"),
)


def memory_summary(
    address: str | None = None,
    group_by: str = "NODE_ADDRESS",
    sort_by: str = "OBJECT_SIZE",
    units: str = "B",
    line_wrap: bool = True,
    stats_only: bool = False,
    num_entries: int | None = None,
) -> str:
    """Return a row for each reference, never wrapped, and then the stores' totals."""
    checks.known_names([group_by], ("NODE_ADDRESS", "STACK_TRACE"), "group_by")
    checks.known_names([sort_by], _ORDERS, "sort_by")
    checks.known_names([units], _UNITS, "units")
    summary = MemorySummary._of(
        snapshot("nodes", "usage" if stats_only else "objects", address=address)
    )
    groups: dict[str, list[ReferenceRecord]] = {}
    for row in sorted(summary.references, key=_ORDERS[sort_by]):
        key = "127.0.0.1" if group_by == "NODE_ADDRESS" else row.made_at or "disabled"
        groups.setdefault(key, []).append(row)
    lines = []
    for key, rows in groups.items():
        lines.append(f"--- Object references for {group_by.lower().replace('_', ' ')}: {key} ---")
        lines += [*aligned([_HEADER, *(_cells(row, units) for row in rows[:num_entries])]), ""]
    return "\n".join([*lines, *_totals(list(summary.stores.values())), ""])


def _cells(row: ReferenceRecord, units: str) -> tuple[str, ...]:
    return (
        "127.0.0.1",
        str(row.pid or "-"),
        "Driver" if row.holder == "driver" else "Worker",
        row.made_at or "disabled",
        "PENDING" if row.place == "pending" else "FINISHED",
        "1",
        "?" if row.size_bytes is None else f"{row.size_bytes / _UNITS[units]} {units}",
        row.kind,
        row.object_id,
    )


def _totals(stores: list[StoreRecord]) -> list[str]:
    def total(field: str) -> int:
        return sum(getattr(store, field) for store in stores)

    share = round(100 * total("used_bytes") / (total("capacity_bytes") or 1), 2)
    lines = [
        "--- Aggregate object store stats across all nodes ---",
        f"Plasma memory usage {total('used_bytes') >> 20} MiB, {total('objects_in_memory')} "
        f"objects, {share}% full, {share}% needed",
    ]
    if count := total("objects_ever_spilled"):
        lines.append(f"Spilled {total('ever_spilled_bytes') >> 20} MiB, {count} objects")
    return lines
