"""The states of the ledger's records, and each legal change of state. The simulator checks them."""

from __future__ import annotations

import enum
from collections.abc import Mapping


class TaskState(enum.Enum):
    WAITING = enum.auto()
    """For its arguments."""
    QUEUED = enum.auto()
    """For resources, or with a lease, for a worker."""
    SENT = enum.auto()
    """Running, or in line on a worker."""
    BACKING_OFF = enum.auto()
    """It has failed, and pauses before its retry."""
    DONE = enum.auto()


class ActorState(enum.Enum):
    WAITING = enum.auto()
    """For the arguments of its constructor."""
    QUEUED = enum.auto()
    """For resources, or with a lease, for a worker."""
    STARTING = enum.auto()
    """Its constructor runs."""
    ALIVE = enum.auto()
    BACKING_OFF = enum.auto()
    """Its process keeps dying, so it waits before it restarts."""
    DEAD = enum.auto()


class WorkerState(enum.Enum):
    STARTING = enum.auto()
    IDLE = enum.auto()
    BUSY = enum.auto()
    LEAVING = enum.auto()
    """Told to retire, being killed, or cut off. It gets no more work."""


class NodeState(enum.Enum):
    STARTING = enum.auto()
    ALIVE = enum.auto()
    DRAINING = enum.auto()
    DEAD = enum.auto()


class GroupState(enum.Enum):
    PENDING = enum.auto()
    CREATED = enum.auto()
    RESCHEDULING = enum.auto()
    REMOVED = enum.auto()


class Need(enum.Enum):
    """Why the autoscaler keeps a node."""

    LEASES = "it runs tasks or actors"
    BUNDLES = "it holds bundles of placement groups"
    OBJECTS = "it holds the only lasting copy of objects that are still referenced"
    REQUEST = "request_resources needs it"
    WAITING_WORK = "waiting work needs it"
    MIN_WORKERS = "min_workers keeps it"


TRANSITIONS: Mapping[tuple[enum.Enum, enum.Enum], str] = {
    (TaskState.WAITING, TaskState.QUEUED): "its arguments have come",
    (TaskState.WAITING, TaskState.SENT): "it follows the task that makes its arguments",
    (TaskState.WAITING, TaskState.DONE): "it is cancelled, its job ends, or an argument failed",
    (TaskState.QUEUED, TaskState.SENT): "it has a worker",
    (TaskState.QUEUED, TaskState.DONE): "it is cancelled, or can never run",
    (TaskState.SENT, TaskState.QUEUED): "it is retried, taken back or given back",
    (TaskState.SENT, TaskState.WAITING): "the same, and an argument is lost or yet to be made",
    (TaskState.SENT, TaskState.DONE): "it has finished, or failed for good",
    (TaskState.SENT, TaskState.BACKING_OFF): "it is retried, and has a retry_backoff_s",
    (TaskState.BACKING_OFF, TaskState.QUEUED): "it has waited long enough",
    (TaskState.BACKING_OFF, TaskState.WAITING): "the same, and an argument is lost",
    (TaskState.BACKING_OFF, TaskState.DONE): "it is cancelled, or its job ends",
    (TaskState.DONE, TaskState.WAITING): "a result is lost and wanted",
    #
    (ActorState.WAITING, ActorState.QUEUED): "its arguments have come",
    (ActorState.WAITING, ActorState.DEAD): "it is ended, or an argument failed",
    (ActorState.QUEUED, ActorState.WAITING): "an argument was lost meanwhile",
    (ActorState.QUEUED, ActorState.STARTING): "it has a worker",
    (ActorState.QUEUED, ActorState.DEAD): "it is ended, or can never run",
    (ActorState.STARTING, ActorState.ALIVE): "its constructor has returned",
    (ActorState.STARTING, ActorState.QUEUED): "its worker is lost, and it restarts",
    (ActorState.STARTING, ActorState.BACKING_OFF): "the same, after many quick deaths",
    (ActorState.STARTING, ActorState.DEAD): "it is ended, its constructor raised, or it is lost",
    (ActorState.ALIVE, ActorState.QUEUED): "its worker is lost, and it restarts",
    (ActorState.ALIVE, ActorState.BACKING_OFF): "the same, after many quick deaths",
    (ActorState.ALIVE, ActorState.DEAD): "it is ended, or is lost with no restart left",
    (ActorState.BACKING_OFF, ActorState.QUEUED): "it has waited long enough",
    (ActorState.BACKING_OFF, ActorState.DEAD): "it is ended",
    #
    (WorkerState.STARTING, WorkerState.IDLE): "it has attached",
    (WorkerState.STARTING, WorkerState.LEAVING): "it failed to start, or its job has ended",
    (WorkerState.IDLE, WorkerState.BUSY): "it is given a lease",
    (WorkerState.IDLE, WorkerState.LEAVING): "it is not needed, or has died",
    (WorkerState.BUSY, WorkerState.IDLE): "its lease has ended",
    (WorkerState.BUSY, WorkerState.LEAVING): "it is retired or killed, or has died",
    #
    (NodeState.STARTING, NodeState.ALIVE): "it has attached",
    (NodeState.STARTING, NodeState.DEAD): "it failed to start, or is drained or removed",
    (NodeState.ALIVE, NodeState.DRAINING): "it is idle, or is drained on request",
    (NodeState.ALIVE, NodeState.DEAD): "it has died, is silent, or is removed",
    (NodeState.DRAINING, NodeState.ALIVE): "its objects could not be moved",
    (NodeState.DRAINING, NodeState.DEAD): "it is empty, or has died",
    #
    (GroupState.PENDING, GroupState.CREATED): "all its bundles are placed",
    (GroupState.PENDING, GroupState.REMOVED): "it is removed, or its job has ended",
    (GroupState.CREATED, GroupState.RESCHEDULING): "a node with one of its bundles is going",
    (GroupState.CREATED, GroupState.REMOVED): "it is removed, or its job has ended",
    (GroupState.RESCHEDULING, GroupState.CREATED): "its lost bundles are placed again",
    (GroupState.RESCHEDULING, GroupState.REMOVED): "it is removed, or its job has ended",
}
"""By the old state and the new, what brings the change about."""
