"""Reads and writes a process's links. A thread that waits reads for itself, to save a wake-up.

One thread at a time leads: it polls, and runs the handlers. Other waiters follow, and are woken
when their condition holds or it is their turn to lead. When nobody waits, a background thread
leads. While waiters come and go it keeps out of their way, and looks in every few milliseconds.
"""

from __future__ import annotations

import math
import sys
import threading
from collections import deque
from collections.abc import Callable
from threading import get_ident
from time import monotonic
from typing import Any

from tidegate._locks import RLock
from tidegate._os import descriptors
from tidegate.embedded.transport.link import Link, frames
from tidegate.embedded.transport.poller import Poller
from tidegate.embedded.wire import Message
from tidegate.exceptions import ENDED_SESSION, RaySystemError

Condition = Callable[[], object]
"""Any thread may call one, with no lock, also a moment after its wait has ended."""
Action = Callable[[], object]
Handlers = dict[type, Callable[[Any], object]]

_FORKED = (
    "This belongs to the process that this one was forked from. A child can use its parent's "
    "references and handles while it is in the same cluster, but not its generators, nor the "
    "result of an actor call that had not come at the fork."
)

_NAP_S = 0.005
_MAX_SLEEP_S = 0.5
"""A signal that comes just before a sleep, or goes to another thread, does not end the sleep."""


class IdQueue(list[int]):
    """Ids to which a finalizer may add at any moment, and each of which must be sent just once."""

    def __init__(self, message: Callable[[list[int]], Message]) -> None:
        self._message, self._batches = message, 0

    def move_to(self, link: Link) -> None:
        """Call this with the lock, and then flush."""
        batch, taken = self._batches, self[:]
        data, count = frames([self._message(taken)]), len(taken)
        if self._batches == batch:  # Or else a finalizer that uses the cluster has sent them.
            self._batches += 1
            del self[:count]
            link.out += data


class Reactor:
    def __init__(self) -> None:
        self.lock = RLock()
        self.poller = Poller()
        self.ended: str | None = None
        """Why every wait, now or later, fails."""
        self.urgent: set[int] = set()
        """While this has members, callbacks depend on messages, and reading must not pause."""
        self.before_poll: Action = bool
        """Sends what finalizers have left."""
        self.before_wait: Action | None = None
        self.after_interrupt: list[Action] = []
        self.after_end: list[Action] = []
        self._bell = descriptors.Bell()
        self.ring = self._bell.ring
        self.poller.register(self._bell.fd, self._bell.clear)
        self._links: dict[int, Link] = {}
        self._lead: dict[int, int] = {}
        self._followers: dict[threading.Lock, Condition] = {}
        self._events: list[tuple[int, int]] = []
        self._chores: deque[Action] = deque()
        self._timers: dict[Action, float] = {}
        self._polling = self._visited = self._asleep = False
        self._nudge = threading.Lock()
        self._thread = threading.Thread(target=self._stand_in, name="tidegate", daemon=True)

    def start(self) -> int:
        """Return the kernel's id of the background thread."""
        self._thread.start()
        return self._thread.native_id or 0

    # Links

    def add(self, link: Link, handlers: Handlers, on_end: Action) -> None:
        inbox = link.inbox

        def read() -> None:
            link.receive()
            while inbox:
                message = inbox[0]
                handlers[type(message)](message)
                if inbox and inbox[0] is message:
                    del inbox[0]
            if link.ended:
                on_end()

        self._links[link.fd] = link
        self.poller.register(link.fd, read)
        if inbox:
            self.later(read)

    def hang_up(self, link: Link) -> None:
        if self._links.get(link.fd) is link:
            del self._links[link.fd]
        self.poller.hang_up(link)

    def post(self, link: Link, data: bytes, change: Any = None, *arguments: object) -> None:
        """Send frames without waiting, and in the same step call `change`, which must be C code."""
        try:
            with self.lock:
                link.out += data
                if change is not None:
                    change(*arguments)
                if not link.flush():
                    self.poller.flush_later(link)
        except BaseException:
            self.recover()
            raise

    def drain(self, link: Link) -> None:
        """Wait until the socket has all of `link.out`, so that it arrives whatever we do next."""
        while link.out and self.ended is None:
            link.wait_until_writable(0.1)
            self.post(link, b"")

    # Work for whoever reads next

    def later(self, action: Action) -> None:
        """Have `action` run with the lock, at least once. A finalizer may call this."""
        self._chores.append(action)
        self.ring()

    def after(self, delay_s: float, action: Action) -> None:
        """Likewise, after a delay. Of equal actions, only the one that was set last is kept."""
        self._timers[action] = monotonic() + delay_s
        self.ring()

    def ring_once(self) -> None:
        """From a finalizer: have `before_poll` run, unless it is about to anyway."""
        if self._polling:
            self._polling = False
            self.ring()

    def recover(self) -> None:
        """Have what an interrupt has cut short finished."""
        if self.ended is None:
            self.later(self._finish_interrupted)
            self._wake_followers(any_one=not self._lead)
            self.hurry()

    def _finish_interrupted(self) -> None:
        for action in self.after_interrupt:
            action()
        for link in list(self._links.values()):
            if not link.flush():
                self.poller.flush_later(link)

    def _do_chores(self) -> float:
        """Return how long it is until the next timer."""
        chores, timers = self._chores, self._timers
        with self.lock:
            for action, due in list(timers.items()):
                if due <= monotonic() and timers.get(action) == due:
                    del timers[action]
                    chores.append(action)
            while chores:
                action = chores[0]
                action()
                if chores and chores[0] is action:
                    del chores[0]
            return min(timers.values(), default=math.inf) - monotonic()

    # Waiting

    def wait(
        self, condition: Condition, deadline: float = math.inf, max_sleep_s: float = _MAX_SLEEP_S
    ) -> bool:
        """Return True once `condition` holds, or False at `deadline` or at the reactor's end."""
        me, lead = get_ident(), self._lead
        is_nested = lead.get(0) == me
        try:
            try:
                while not condition():
                    if self.ended is not None:
                        return False
                    if (before_wait := self.before_wait) is not None:
                        before_wait()
                    timeout_s = deadline - monotonic()
                    if timeout_s > max_sleep_s:
                        timeout_s = max_sleep_s
                    if lead.setdefault(0, me) == me:
                        self._turn(timeout_s, condition)
                    else:
                        self._follow(condition, timeout_s)
                    if timeout_s <= 0:
                        return bool(condition())
                return True
            finally:
                self._visited = True
                if is_nested:  # A finalizer may have read what the wait beneath it sleeps for.
                    self.ring()
                elif lead and lead[0] == me:
                    del lead[0]
                if self._followers:
                    self._wake_followers(any_one=not lead)
                elif self._asleep or self.urgent:
                    self.hurry()
        except BaseException:
            self.recover()
            raise

    def hurry(self) -> None:
        """Have the background thread take over now, if nobody is reading."""
        if not self._lead:
            _release(self._nudge)
            self._asleep = False

    def _turn(self, timeout_s: float, condition: Condition) -> None:
        if not self._events:
            self._polling = True  # First: from here on, whoever leaves us work also rings.
            self.before_poll()
            if self._chores or self._timers:
                timeout_s = min(timeout_s, self._do_chores())
                self._wake_followers(any_one=False)
            try:
                # Another leader may have come and gone since our caller last looked.
                is_over = condition() or self.ended is not None
                poll = self.poller.poll if condition is bool else self.poller.poll_eagerly
                self._events = [] if is_over else poll(timeout_s)
            except (ValueError, OSError):
                if self.ended is None:
                    raise
            self._polling = False
        with self.lock:
            events = self._events
            self.poller.dispatch(events)
            if self._events is events:
                self._events = []
        if self._followers:
            self._wake_followers(any_one=False)

    def _follow(self, condition: Condition, timeout_s: float) -> None:
        if self.lock._is_owned():  # type: ignore[attr-defined]
            # A user's finalizer waits in the midst of our code, and the leader needs our lock.
            self.poller.dispatch(self.poller.poll(min(timeout_s, _NAP_S)))
            self._wake_followers(any_one=False)
            if condition():
                self.ring()
            return
        signal = threading.Lock()
        signal.acquire()
        try:
            self._followers[signal] = condition
            if self._lead and not condition() and self.ended is None:
                signal.acquire(timeout=min(max(timeout_s, 0), 86_400))
        finally:
            self._followers.pop(signal, None)

    def _wake_followers(self, any_one: bool) -> None:
        for signal, condition in self._followers.copy().items():
            if any_one or condition():
                any_one, self._visited = False, True
                _release(signal)

    def _stand_in(self) -> None:
        me, lead = get_ident(), self._lead
        while self.ended is None:
            visited, self._visited = self._visited, False
            if visited and not (self.urgent and not lead):
                self._nudge.acquire(timeout=_NAP_S)
            elif lead.setdefault(0, me) == me:
                try:
                    while self.ended is None and (self.urgent or not self._visited):
                        self._visited = False
                        self._turn(math.inf, bool)
                except Exception as error:  # No interrupt comes here, so the fault is ours.
                    sys.excepthook(*sys.exc_info())
                    self.end(
                        f"tidegate's client stopped over {error!r}, whose traceback is printed "
                        "above. Call tidegate.shutdown() and tidegate.init() to start again."
                    )
                finally:
                    lead.clear()
                    self._wake_followers(any_one=True)
            else:  # A long wait is under way. The waiter nudges us when it leaves.
                self._asleep = True
                if lead:
                    self._nudge.acquire()
                self._asleep = False

    # The end

    def error(self) -> RaySystemError:
        return RaySystemError(self.ended or ENDED_SESSION)

    def end(self, why: str) -> None:
        """Stop reading, and make every waiter return."""
        self.ended = self.ended or why
        self.ring()
        _release(self._nudge)
        for signal in self._followers.copy():
            _release(signal)
        for action in self.after_end:
            action()

    def close(self) -> None:
        self.end(ENDED_SESSION)
        self.ended = ENDED_SESSION
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(1)
        with self.lock:
            self._let_go()

    def disown(self) -> None:
        """In a forked child, where the thread that had the lock is gone."""
        self.ended, self._polling = _FORKED, False
        self.lock._at_fork_reinit()  # type: ignore[attr-defined]
        self._let_go()

    def _let_go(self) -> None:
        self.poller.close()
        self._links.clear()
        self._chores.clear()
        self._timers.clear()


def _release(signal: threading.Lock) -> None:
    try:
        signal.release()
    except RuntimeError:  # It has been signalled already.
        pass
