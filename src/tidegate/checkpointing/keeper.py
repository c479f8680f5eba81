"""Restores an actor's instance, and saves it between calls.

A state is saved only while no call is running, or it would count half of one. So where calls
overlap, those that have ended wait for the last, and one save serves them all.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from concurrent.futures import Future
from typing import Any

from tidegate import _progress_marks
from tidegate._bounded import cached
from tidegate.checkpointing.history import MAX_REPLIES_BYTES, History, Key, Replies
from tidegate.checkpointing.log import Log, Owner
from tidegate.checkpointing.ordering import Line
from tidegate.checkpointing.plan import Plan, digest_of_arguments
from tidegate.checkpointing.values import Values
from tidegate.engine import current
from tidegate.exceptions import ActorUnavailableError

_START: Key = 0, 0
_MAX_STARTS = 10
_MAX_LINES = 10_000
_LOCK_PATIENCE_S, _RESTART_PATIENCE_S = 3.0, 120.0
"""A network file system may hold a lost host's lock for a minute and a half."""
_MAX_UNSAVED_CALLS = 100_000
_TICK_S = 1.0
_TELL_AFTER_S = 10.0

Pause = Future[Exception | None]
"""It is done when no call is running. Its result is why the save then failed."""


def _differ(before: str | bytes, now: str | bytes) -> bool:
    return bool(before and now) and before != now


class Keeper:
    def __init__(self, plan: Plan, name: str, args: Any, kwargs: Any) -> None:
        """If this finds no `instance`, make one, and then call `start` in either case."""
        assert current.engine is not None
        self._plan, self._name, self._engine = plan, name, current.engine
        if not os.path.isdir(plan.folder):
            raise FileNotFoundError(
                f"{plan.folder} is not on the host {os.uname().nodename}, where {name} is to run. "
                "Give a checkpoint_dir that all hosts share."
            )
        self.values = Values(plan, name, args, kwargs)
        self.instance: Any = None
        self.may_overlap = not plan.is_in_order
        """Another call may then change the state before the engine has pickled a reply."""
        self._lock, self._has_ended = threading.Lock(), threading.Event()
        self._running: list[str] = []
        self._is_alone = False
        """A call is running, or waits to, that must not have others beside it."""
        self._ruin: str | None = None
        """Why the instance has changes that could be neither saved nor undone."""
        self._replies: Replies = []
        self._replies_bytes = self._dropped = 0
        self._pause: Pause | None = None
        self._paused_since = self._saved_at = time.monotonic()
        is_restart = self._engine.context().restarted
        may_reorder = is_restart and plan.is_in_order and self._engine.name == "ray"
        self._lines: dict[int, Line] | None = {} if may_reorder else None
        self._log = Log(plan.folder, _RESTART_PATIENCE_S if is_restart else _LOCK_PATIENCE_S)
        try:
            digests = plan.code, digest_of_arguments(args, kwargs)
            self._restore(Owner(*digests, plan.run, plan.actor, plan.given_code, plan.namespace))
        except BaseException:
            self.let_go()
            raise

    # Starting and ending

    def _restore(self, owner: Owner) -> None:
        log, name = self._log, self._name
        state, before = log.read(), log.owner
        lost_count, log.history.unsaved_count = log.history.unsaved_count, 0
        if before is None or before.actor != owner.actor:
            log.history = History()
            if before is not None and state is not None:
                self._check_claim(before, owner)
                _progress_marks.note("resumed")
        if log.history.attempts.get(_START, 0) >= _MAX_STARTS:
            raise RuntimeError(f"{name} has died {_MAX_STARTS} times in a row as it started.")
        log.history.begin(_START)
        log.start_file(owner)
        if state is not None:
            self.instance = self.values.load_state(state)
        if log.has_passed_over:
            how = "starts anew" if state is None else "goes on from an earlier save"
            self._tell(f"{how}, since its last save was cut short or damaged.")
        if lost_count:
            calls = "call" if lost_count == 1 else "calls"
            self._tell(
                f"goes on from its last save, and has lost the {lost_count:,} {calls} since."
            )

    def _check_claim(self, before: Owner, owner: Owner) -> None:
        if before.run == owner.run and not self._plan.is_named:
            whose = "another actor of this run. Give each that a worker starts its own name="
        elif _differ(before.namespace, owner.namespace):
            whose = (
                f"an actor in the namespace {before.namespace!r}. For a state of its own, give "
                "this one namespace= among its options"
            )
        elif before.code != owner.code or (
            before.arguments == owner.arguments and _differ(before.given_code, owner.given_code)
        ):
            whose = (
                "other code: the class, or something that it uses, has changed. To keep a state "
                "over changes, give the class a `checkpoint_version` from the start"
            )
        elif before.arguments != owner.arguments:
            whose = "an actor with other arguments. Give the same ones, or another name="
        else:
            return
        raise ValueError(
            f"{self._plan.folder} has the state of {whose}. To start {self._name} anew, delete "
            "that folder."
        )

    def start(self) -> None:
        self._write([(_START, b"")])
        if self._plan.every_s or self._log.lock.turn is not None:
            threading.Thread(target=self._tick, name="tidegate-checkpoint", daemon=True).start()

    def _tick(self) -> None:
        while not self._has_ended.wait(min(_TICK_S, self._plan.every_s or _TICK_S)):
            with self._lock, contextlib.suppress(OSError):  # The next call says so.
                self._log.lock.keep()
                if self._is_due() and not self._running:
                    self._save()

    def flush(self) -> None:
        with self._lock:
            if self._replies and not self._running and not self._has_ended.is_set():
                self._save()

    def let_go(self) -> None:
        """As the end of the process would: nothing more is saved."""
        with self._lock:
            self._has_ended.set()
            self._log.close()
            pause, self._pause = self._pause, None
        if pause is not None:
            pause.set_result(ActorUnavailableError(f"{self._name} ended before its save."))

    # Calls

    def line_of(self, caller: int) -> Line | None:
        """Return what puts the caller's calls in order, where the engine does not."""
        if self._lines is None:
            return None
        first = self._log.history.next_number(caller)
        return cached(self._lines, caller, lambda: Line(first), _MAX_LINES)

    def recall(self, key: Key, method: str) -> tuple[Any] | None:
        """Return the reply to a call that the state already counts."""
        history = self._log.history
        if not history.counts(key):
            return None
        return (self.values.replay(history.replies.get(key), method),)

    def enter(self, key: Key, retries: int, method: str) -> Pause | None:
        """Begin a call, or return what to wait for before trying again.

        A death counts against all calls that were running, so each has its last try alone.
        """
        with self._lock:
            if self._ruin is not None:
                raise ActorUnavailableError(self._ruin)
            deaths = self._log.history.attempts.get(key, 0)
            if 0 <= retries < deaths:
                raise ActorUnavailableError(
                    f"{self._name} died in each of the {deaths} tries of this call of {method}(), "
                    "which does not count in its state. It goes on with its other calls."
                    if retries
                    else f"{self._name} died in this call of {method}(), which does not count in "
                    "its state. With max_task_retries above 0, it would be tried again."
                )
            is_last_try = 0 < deaths == retries
            if self._running and (is_last_try or self._is_alone):
                return self._next_pause()
            self._log.begin(key)
            self._running.append(method)
            self._is_alone = is_last_try
            return None

    def leave(self, key: Key, method: str, reply: bytes) -> Pause | None:
        """End a call. Return what its reply must wait for, if anything."""
        with self._lock:
            self._running.remove(method)
            self._replies.append((key, reply))
            failure = None
            if self._plan.every_s:
                self._end_unsaved(key, reply)
            if self._running:
                return self._next_pause() if self._is_due() else None
            if self._is_due():
                failure = self._save()
            pause, self._pause = self._pause, None
        if pause is not None:
            pause.set_result(failure)
        if failure is not None:
            raise failure
        return None

    def _end_unsaved(self, key: Key, reply: bytes) -> None:
        with contextlib.suppress(OSError):  # The next call says so.
            self._log.end_unsaved(key)
        replies = self._replies
        self._replies_bytes += len(reply)
        while self._replies_bytes > MAX_REPLIES_BYTES and self._dropped < len(replies) - 2:
            old_key, old = replies[self._dropped]
            replies[self._dropped] = old_key, b""
            self._replies_bytes, self._dropped = self._replies_bytes - len(old), self._dropped + 1

    def _next_pause(self) -> Pause:
        if self._pause is None:
            self._pause, self._paused_since = Pause(), time.monotonic()
            self._pause.set_running_or_notify_cancel()  # So that no waiter can cancel it.
        return self._pause

    def note_long_wait(self) -> None:
        with self._lock:
            if self._running and time.monotonic() > self._paused_since + _TELL_AFTER_S:
                self._paused_since = float("inf")
                self._tell(
                    f"holds replies back until {self._running[0]}() ends, since its state can be "
                    "saved only while no call is running. Such a call must not wait for others."
                )

    # Saving

    def _is_due(self) -> bool:
        count = len(self._replies)
        is_time = time.monotonic() >= self._saved_at + self._plan.every_s
        return count > 0 and (is_time or count % _MAX_UNSAVED_CALLS == 0)

    def _save(self) -> Exception | None:
        """Return the error for the calls that wait for this. Those then do not count."""
        try:
            self._write(self._replies)
        except (OSError, TypeError, MemoryError) as error:
            return self._undo(error)
        else:
            self._replies, self._replies_bytes, self._dropped = [], 0, 0
            _progress_marks.note("kept")
            return None
        finally:
            self._saved_at = time.monotonic()

    def _write(self, replies: Replies) -> None:
        self._log.save(replies, self.values.pack_state(self.instance))
        self.values.note_saved()

    def _undo(self, error: Exception) -> Exception | None:
        text = f"could not be saved in {self._plan.folder}"
        if self._plan.every_s:
            self._tell(f"{text}, and goes on unsaved: {error}")
            return None
        for key, _ in self._replies:
            self._log.history.attempts.pop(key, None)
        self._replies = []
        try:
            if not self._has_ended.is_set() and (state := self._log.reread()) is not None:
                self.instance = self.values.load_state(state)
        except Exception as cause:
            self._ruin = (
                f"{self._name} takes no more calls. It {text} ({error}), and its last save could "
                f"not be loaded: {cause!r}"
            )
            return ActorUnavailableError(self._ruin)
        return type(error)(f"{self._name} {text}, so this call is undone: {error}")

    def _tell(self, text: str) -> None:
        self._engine.tell_driver(f"{self._name} {text[:24]}", f"Actor {self._name} {text}")
