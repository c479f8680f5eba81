"""An actor's links to its callers, and the bounds on what waits in it for each."""

from __future__ import annotations

from tidegate.embedded import wire
from tidegate.embedded.client.reactor import Reactor
from tidegate.embedded.transport.link import Link

_ALL_WINDOWS_BYTES = 2 * wire.MAX_WINDOW_BYTES
"""What earlier callers have sent under larger shares comes on top: half of this a doubling."""


class Caller:
    def __init__(self, link: Link) -> None:
        self.link = link
        self._is_over_budget = False

    def on_inline_limit(self, limit: wire.InlineLimit) -> None:
        self._is_over_budget = limit.size_bytes < wire.INLINE_BYTES

    def is_behind(self) -> bool:
        """Say whether its results should go to the store: it holds too many, or does not read."""
        return self._is_over_budget or len(self.link.out) > wire.INLINE_BYTES


class Callers:
    """Call all but `Caller`'s methods with the lock."""

    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._callers: set[Caller] = set()
        self._window_bytes = wire.MAX_WINDOW_BYTES

    def add(self, link: Link) -> Caller:
        caller = Caller(link)
        self._callers.add(caller)
        if not self._share_out():
            link.send([wire.Window(self._window_bytes)])
        return caller

    def remove(self, caller: Caller) -> None:
        self._reactor.hang_up(caller.link)
        self._callers.discard(caller)

    def drain(self) -> None:
        for caller in self._callers:
            caller.link.drain(timeout_s=1.0)

    def _share_out(self) -> bool:
        """Tell every caller its share, if that has changed. It does so as their number doubles."""
        share = _ALL_WINDOWS_BYTES >> (len(self._callers) - 1).bit_length()
        share = min(max(share, wire.MIN_WINDOW_BYTES), wire.MAX_WINDOW_BYTES)
        if self._window_bytes <= share < 4 * self._window_bytes:
            return False
        self._window_bytes = share
        for caller in self._callers:
            self._reactor.poller.send(caller.link, [wire.Window(share)])
        return True
