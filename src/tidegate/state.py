"""One typed snapshot of a cluster, on either engine. The commands and the dashboard show it."""

from tidegate.api.watching import snapshot
from tidegate.engine.records import (
    ActorRecord,
    ClientRecord,
    Costs,
    DemandRecord,
    EventRecord,
    GroupRecord,
    LogRecord,
    MapRecord,
    NodeRecord,
    ProfileRecord,
    ReferenceRecord,
    Snapshot,
    SpanRecord,
    StoreRecord,
    TaskRecord,
    TrainingRecord,
    WorkerRecord,
)
from tidegate.observe.records import record

__all__ = [
    "ActorRecord",
    "ClientRecord",
    "Costs",
    "DemandRecord",
    "EventRecord",
    "GroupRecord",
    "LogRecord",
    "MapRecord",
    "NodeRecord",
    "ProfileRecord",
    "ReferenceRecord",
    "Snapshot",
    "SpanRecord",
    "StoreRecord",
    "TaskRecord",
    "TrainingRecord",
    "WorkerRecord",
    "record",
    "snapshot",
]
