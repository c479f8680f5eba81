"""A process's calls to one actor: sent straight to it, in order, and again after a restart."""

from __future__ import annotations

import errno
from collections import OrderedDict
from typing import TYPE_CHECKING, Any

from tidegate.embedded import folder, wire
from tidegate.embedded.client.ref import PRIVATE, Ref
from tidegate.embedded.link import Link

if TYPE_CHECKING:
    from tidegate.embedded.client.session import Session


class Call:
    __slots__ = (
        "args",
        "cancelled",
        "channel",
        "consumed",
        "deps",
        "id",
        "keeps",
        "method",
        "parent",
        "results",
        "retries_left",
    )

    def __init__(
        self,
        channel: Channel,
        call_id: int,
        method: wire.Method,
        args: bytes | None,
        deps: list[Ref],
        keeps: object,
        results: list[Ref],
        parent: int,
    ) -> None:
        self.channel = channel
        self.id = call_id
        self.method = method
        self.args = args
        self.deps = deps
        self.keeps = keeps
        """The actor's handle and the nested references, which must last as long as the call."""
        self.results = results
        self.parent = parent
        self.retries_left = method.spec.max_retries
        self.consumed: wire.Consumed | None = None
        self.cancelled = False


class Channel:
    """Every method expects the session's lock to be held."""

    def __init__(self, session: Session, actor: int, in_order: bool) -> None:
        self._session, self._in_order = session, in_order
        self.actor = actor
        self.node = 0
        self.methods: dict[Any, wire.Method] = {}
        self.unsent: OrderedDict[int, Call] = OrderedDict()
        self.sent: dict[int, Call] = {}
        self.death: wire.Failure | None = None
        self._link: Link | None = None
        self._introduced: set[int] = set()
        self._advancing = False

    def is_open(self) -> bool:
        """Say whether a call would be sent at once. This needs no lock."""
        return self._link is not None and not self.unsent

    def submit(self, call: Call) -> None:
        self._session.calls[call.id] = call
        if self._link is not None and not call.deps and not (self.unsent and self._in_order):
            self._transmit(call, self._link)
            return
        if self.death is not None:
            self.finish(call, self.death)
            return
        self.unsent[call.id] = call
        for dep in call.deps:
            if dep.value is None:
                self._session.when_ready(dep, lambda: self._advance(call))
        if self._link is None:
            self._session.reactor.urgent.add(self.actor)
            self._session.reactor.hurry()
        self._advance(call)

    def _advance(self, ready: Call | None) -> None:
        """Send the calls whose arguments have come: those at the front, or else `ready` alone."""
        if not self._in_order:
            for call in [ready] if ready else list(self.unsent.values()):
                if call.id in self.unsent:
                    self._try(call)
        elif not self._advancing:  # A call that fails here may be the next one's argument.
            self._advancing = True
            try:
                while self.unsent and self._try(next(iter(self.unsent.values()))):
                    pass
            finally:
                self._advancing = False

    def _try(self, call: Call) -> bool:
        for dep in call.deps:
            if dep.value is None:
                return False
            if type(dep.value) is wire.Failure:
                self.finish(call, dep.value)
                return True
        if self._link is None:
            return False
        del self.unsent[call.id]
        self._transmit(call, self._link)
        return True

    def _transmit(self, call: Call, link: Link) -> None:
        self.sent[call.id] = call
        method, deps = call.method, call.deps
        keys, values = ([d.key for d in deps], [d.value for d in deps]) if deps else ([], [])
        messages: list[wire.Message] = [wire.Call(call.id, method.number, call.args, keys, values)]
        if method.number not in self._introduced:
            messages.insert(0, method)
        if call.consumed is not None:
            messages.append(call.consumed)
        self._session.reactor.board.send(link, messages)
        self._introduced.add(method.number)

    def tell(self, call_id: int, message: wire.Cancel | wire.Consumed) -> None:
        """Pass word about an unfinished call to the actor."""
        if self._link is not None and call_id in self.sent:
            self._session.reactor.board.send(self._link, [message])

    def cancel(self, call: Call, recursive: bool) -> None:
        if call.cancelled:
            return
        call.cancelled = True
        if call.id in self.unsent:
            self.finish(call, wire.cancelled(call.method.spec.name))
            self._advance(None)
            self._session.reactor.ring()
        else:
            self.tell(call.id, wire.Cancel(call.id, False, recursive))

    # Answers

    def _on_answer(self, answer: wire.Answer) -> None:
        call = self.sent.get(answer.id)
        if call is None:
            return
        if answer.wants_retry and self._may_retry(call):
            del self.sent[call.id]
            self.submit(call)
        else:
            self._conclude(call, answer.values, tell_head=True)

    def on_delivered(self, call: Call, delivered: wire.Delivered) -> None:
        if delivered.granted is None:
            self._on_answer(wire.Answer(call.id, delivered.values, wants_retry=True))
            return
        for ref in call.results:
            if ref.site is not None:
                self._session.sites.tell(ref.key, ref.site)
        self._conclude(call, delivered.values, tell_head=False)

    def finish(self, call: Call, failure: wire.Failure) -> None:
        self.unsent.pop(call.id, None)
        self._conclude(call, [failure] * len(call.results), tell_head=True)

    def _conclude(self, call: Call, values: list[wire.Value], tell_head: bool) -> None:
        session = self._session
        for ref, value in zip(call.results, values, strict=False):
            if ref.ownership != PRIVATE and tell_head:
                session.post(wire.Resolve(ref.key, value))
            session.settle(ref, value)
        session.calls.pop(call.id, None)
        self.sent.pop(call.id, None)

    def _may_retry(self, call: Call) -> bool:
        if call.cancelled or not call.retries_left:
            return False
        call.retries_left -= call.retries_left > 0
        return True

    # News of the actor

    def on_up(self, up: wire.ActorUp) -> None:
        session = self._session
        if self._link is None:
            try:
                link = Link(folder.connect(session.folder, up.worker))
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ECONNREFUSED):
                    text = f"The actor could not be reached: {error}. Raise `ulimit -n`."
                    self.on_down(wire.ActorDown(up.id, wire.Failure("RayActorError", text), True))
                return  # Or else it has died, and the head will say so.
            session.reactor.add(link, {wire.Answer: self._on_answer}, self.hang_up)
            self._link, self._introduced, self.node = link, set(), up.node
        session.reactor.urgent.discard(self.actor)
        self._advance(None)

    def on_down(self, down: wire.ActorDown) -> None:
        link = self._link
        if link is not None:  # What it answered before it died still counts.
            while link.receive():
                pass
            while link.inbox:
                answer = link.inbox.popleft()
                assert isinstance(answer, wire.Answer)
                self._on_answer(answer)
            self.hang_up()
        if down.final:
            self.death = down.failure
            self._session.reactor.urgent.discard(self.actor)
        again = []
        for call in list(self.sent.values()):
            if not down.final and self._may_retry(call):
                again.append(self.sent.pop(call.id))
            elif call.cancelled:
                self.finish(call, wire.cancelled(call.method.spec.name))
            else:
                self.finish(
                    call, down.blame if down.blame and call.id in down.blamed else down.failure
                )
        for call in reversed(again):
            self.unsent[call.id] = call
            self.unsent.move_to_end(call.id, last=False)
        while down.final and self.unsent:
            self.finish(next(iter(self.unsent.values())), down.failure)

    def hang_up(self) -> None:
        if self._link is not None:
            self._session.reactor.board.hang_up(self._link)
            self._link = None
