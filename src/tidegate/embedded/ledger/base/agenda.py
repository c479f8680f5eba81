"""What is left to do. This is how a part reaches those above it, which it cannot call.

Any part may add to a list. `core.py` passes on the news after each event, so that the next event
finds a consistent state, and works off the other lists in `settle`, once for a whole batch.
"""

from __future__ import annotations

from collections import deque

from msgspec import Struct

from tidegate.embedded.ledger.model import (
    Group,
    Node,
    Obj,
    Request,
    Role,
    SchedulingClass,
    Scope,
    Work,
    Worker,
)


class News(Struct):
    """Something has happened that a higher part must act on."""


class NodeStateChanged(News):
    pass


class HeadNodeSilent(News):
    silent_s: float


class NodeUseChanged(News):
    """Work or objects have come to, or left, a node that drains or that the autoscaler started."""

    node: Node


class TransferEnded(News):
    """While some node drains."""


class EvacuationFailed(News):
    """An object of a draining node could not be moved."""

    node: Node
    why: str


class Unreferenced(News):
    """An object with a role, or that workers know, has lost its last reference."""

    obj: Obj
    role: Role | None


class Readable(News):
    """An object for which these requests waited has its value."""

    obj: Obj
    readers: list[Request]


class LineageOverBudget(News):
    pass


class GroupWaits(News):
    """A placement group was found not to fit."""


class DemandWaits(News):
    """Some work or group waits for resources."""


class LongWait(News):
    stuck: Work | Group
    waited_s: float


class DetachedActorDied(News):
    scope: Scope


class ScopeEnded(News):
    scope: Scope


class NodeFailedToStart(News):
    node: Node


class PeerGone(News):
    """A client or node will say no more."""

    number: int


class Agenda:
    def __init__(self) -> None:
        self.news: deque[News] = deque()
        self.ready: deque[Work] = deque()
        """Work whose arguments have all come. A list to work off, as chains outgrow the stack."""
        self.wanted: deque[Obj] = deque()
        """Lost objects that someone waits for."""
        self.woken: dict[SchedulingClass, None] = {}
        """The classes that something has happened to since they were last found not to fit."""
        self.groups_woken = False
        """The same for the placement groups that wait."""
        self.leading: dict[Worker, None] = {}
        """Workers whose last task another may follow."""
