"""Reads a process's links. A thread that waits does the reading itself, which saves a wake-up.

One thread at a time leads: it polls, and runs the handlers. Other waiters follow, and are woken
when their condition holds or it is their turn to lead. When nobody waits, a background thread
leads. While waiters come and go it keeps out of their way, and looks in every few milliseconds.

A message leaves the inbox only after its handler has returned. If Ctrl-C interrupts a handler, it
runs again, so each is written to be safe to repeat.
"""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Callable
from threading import get_ident
from time import monotonic
from typing import Any

from tidegate._locks import RLock
from tidegate._os import descriptors
from tidegate.embedded.link import Link
from tidegate.embedded.poller import Poller

Condition = Callable[[], object]
Handlers = dict[type, Callable[[Any], object]]

_NAP_S = 0.005


class Reactor:
    def __init__(self, before_poll: Callable[[], None]) -> None:
        self.lock = RLock()
        """Guards the client's state. Handlers run with it."""
        self.board = Poller()
        self.polling = False
        self.closed = False
        self.urgent: set[int] = set()
        """While this has members, callbacks depend on messages, and reading must not pause."""
        self._before_poll = before_poll
        self._bell = descriptors.Bell()
        self.ring = self._bell.ring
        self.board.watch(self._bell.fd, self._bell.clear)
        self._lead: dict[int, int] = {}
        self._followers: dict[threading.Lock, Condition] = {}
        self._events: list[tuple[int, int]] = []
        self._visited = self._asleep = False
        self._nudge = threading.Lock()
        self._thread = threading.Thread(target=self._stand_in, name="tidegate", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def add(self, link: Link, handlers: Handlers, on_end: Callable[[], object]) -> None:
        inbox = link.inbox

        def read() -> None:
            link.receive()
            while inbox:
                message = inbox[0]
                handlers[type(message)](message)
                if inbox and inbox[0] is message:
                    inbox.popleft()
            if link.ended:
                on_end()

        self.board.watch(link.fd, read)
        if inbox:
            self._events = [*self._events, (link.fd, descriptors.READABLE)]
            self.ring()

    def wait(self, condition: Condition, deadline: float = math.inf) -> bool:
        """Return True once `condition` holds, or False at `deadline` or when the reactor closes."""
        me, lead = get_ident(), self._lead
        try:
            while not condition():
                if self.closed:
                    return False
                timeout_s = deadline - monotonic()
                if lead.setdefault(0, me) == me:
                    self._turn(timeout_s, condition)
                else:
                    self._follow(condition, timeout_s)
                if timeout_s <= 0:
                    return bool(condition())
            return True
        finally:
            self._visited = True
            if lead.get(0) == me:
                lead.clear()
            if self._followers:
                self._wake_followers(any_one=not lead)
            elif self._asleep or self.urgent:
                self.hurry()

    def hurry(self) -> None:
        """Have the background thread take over now, if nobody is reading."""
        if not self._lead:
            self._asleep = False
            _release(self._nudge)

    def close(self) -> None:
        """Stop reading, and make every waiter return."""
        self.closed = True
        self.ring()
        _release(self._nudge)
        for signal in list(self._followers):
            _release(signal)

    def join(self) -> None:
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(1)

    def _turn(self, timeout_s: float, condition: Condition) -> None:
        if not self._events:
            self.polling = True  # First: from here on, whoever leaves us work also rings.
            self._before_poll()
            try:
                # Another leader may have come and gone since our caller last looked.
                self._events = [] if condition() or self.closed else self.board.poll(timeout_s)
            except (ValueError, OSError):
                if not self.closed:
                    raise
            self.polling = False
        with self.lock:
            events = self._events
            self.board.dispatch(events)
            if self._events is events:
                self._events = []
        if self._followers:
            self._wake_followers(any_one=False)

    def _follow(self, condition: Condition, timeout_s: float) -> None:
        signal = threading.Lock()
        signal.acquire()
        try:
            self._followers[signal] = condition
            if self._lead and not condition() and not self.closed:
                signal.acquire(timeout=min(max(timeout_s, 0), 86_400))
        finally:
            self._followers.pop(signal, None)

    def _wake_followers(self, any_one: bool) -> None:
        for signal, condition in list(self._followers.items()):
            if any_one or condition():
                any_one, self._visited = False, True
                _release(signal)

    def _stand_in(self) -> None:
        me, lead = get_ident(), self._lead
        while not self.closed:
            visited, self._visited = self._visited, False
            if visited and not (self.urgent and not lead):
                self._nudge.acquire(timeout=_NAP_S)
            elif lead.setdefault(0, me) == me:
                try:
                    while not self.closed and (self.urgent or not self._visited):
                        self._visited = False
                        self._turn(math.inf, bool)
                except Exception:
                    sys.excepthook(*sys.exc_info())
                    self.close()
                finally:
                    lead.clear()
                    self._wake_followers(any_one=True)
            else:  # A long wait is under way. The waiter nudges us when it leaves.
                self._asleep = True
                if lead:
                    self._nudge.acquire()
                self._asleep = False


def _release(signal: threading.Lock) -> None:
    try:
        signal.release()
    except RuntimeError:  # It has been signalled already.
        pass
