"""The records of unfinished actor calls."""

from __future__ import annotations

from collections import OrderedDict

from tidegate.embedded import wire
from tidegate.embedded.client.refs import Ref


class Lane:
    """Our calls to one concurrency group of one actor."""

    __slots__ = ("actor", "is_default", "sent_bytes", "sent_count", "unsent", "width")

    def __init__(self, actor: int, is_default: bool, width: int) -> None:
        self.actor, self.is_default, self.width = actor, is_default, width
        self.unsent: OrderedDict[int, Call] = OrderedDict()
        self.sent_count = self.sent_bytes = 0
        """Of the calls that the actor has, and has not answered."""

    def is_full(self, window_bytes: float) -> bool:
        """Only while some of ours wait in the actor: a further call could not start before them."""
        return self.sent_bytes > window_bytes and self.sent_count > self.width


class Call:
    __slots__ = (
        "args",
        "attempt",
        "cancelled",
        "charged_bytes",
        "consumed",
        "deps",
        "id",
        "keeps",
        "lane",
        "method",
        "parent",
        "queue",
        "results",
        "retries_left",
        "sent_bytes",
    )

    def __init__(
        self,
        lane: Lane,
        call_id: int,
        method: wire.Method,
        args: bytes | None,
        deps: list[Ref],
        keeps: object,
        results: list[Ref],
        parent: int,
    ) -> None:
        self.lane = lane
        self.id = call_id
        self.method = method
        self.args = args
        self.deps = deps
        self.keeps = keeps
        """The actor's handle and the nested references, which must last as long as the call."""
        self.results = results
        self.parent = parent
        self.attempt, self.retries_left = 1, method.spec.max_retries
        self.consumed: wire.Consumed | None = None
        self.cancelled = False
        self.queue: dict[int, Call] | None = None
        """The one table of its channel that it is in, until it is finished."""
        self.charged_bytes = 0
        """What its arguments count against this process's budget for small values."""
        self.sent_bytes = 0
        """What it counts against its lane's window; 0 unless the actor has it."""

    def listed(self) -> wire.ListedCall:
        lacks_argument = any(dep.value is None for dep in self.deps)
        name = self.method.spec.name
        return wire.ListedCall(self.id, name, self.attempt, self.lane.actor, lacks_argument)

    def blocking_actor(self) -> int:
        return self.lane.actor if self.lane.is_default else 0
