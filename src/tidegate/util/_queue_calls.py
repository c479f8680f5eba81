"""Calls to a queue's actor that are withdrawn if their caller gives up on them."""

from __future__ import annotations

import _thread
import asyncio
import contextlib
import os
from collections.abc import Callable
from typing import Any

from tidegate.api.objects import get, wait
from tidegate.engine.refs import ObjectRef
from tidegate.exceptions import GetTimeoutError, RayError
from tidegate.util._queue_actor import Taken

_WITHDRAW_TIMEOUT_S = 1.0
"""How long a caller that gives up waits for the actor to know, in case its process then ends."""


class _Call:
    def __init__(self, actor: Any) -> None:
        self.actor, self.ticket = actor, os.urandom(12)
        self.answer: Any = None
        self.is_given_up = False
        self._withdrawal: ObjectRef[None] | None = None

    def confirm(self) -> None:
        with contextlib.suppress(RayError):  # The queue is gone, and the answer is still good.
            self.actor.confirm.options(num_returns=0).remote(self.ticket)

    def withdraw(self) -> ObjectRef[None]:
        """Two threads may both send it. The actor heeds the first."""
        if self._withdrawal is None:
            received = self.answer if isinstance(self.answer, Taken) else None
            self._withdrawal = self.actor.withdraw.remote(self.ticket, received)
        return self._withdrawal


class _Answer(asyncio.Future[None]):
    """Tells at once that its task is cancelled. The task itself may never run again."""

    on_cancel: Callable[[], object]

    def cancel(self, msg: Any = None) -> bool:
        self.on_cancel()
        return super().cancel(msg)

    def wake(self, arrived: asyncio.Future[Any]) -> None:
        if not arrived.cancelled():
            arrived.exception()  # Or asyncio would log it, if the task is gone.
        if not self.done():
            self.set_result(None)


class Calls:
    def __init__(self) -> None:
        self._given_up: set[_Call] = set()
        """The actor may not know of these yet, and no later call may overtake that news."""
        self._has_sender = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Calls, ()

    def call(self, actor: Any, method: str, *args: Any) -> Any:
        self.catch_up()
        call, ref = _Call(actor), None
        try:
            ref = getattr(actor, method).remote(call.ticket, *args)
            call.answer = get(ref)
            if type(call.answer) is Taken:
                call.confirm()
            return call.answer
        except BaseException as error:
            if isinstance(error, Exception) and ref is not None and _has_failed(ref):
                call.confirm()  # An item that cannot be loaded must not block the queue for good.
            else:
                self._given_up.add(call)
                self.catch_up(_WITHDRAW_TIMEOUT_S)
            raise

    async def call_async(self, actor: Any, method: str, *args: Any) -> Any:
        if self._given_up:
            await self._catch_up_async(list(self._given_up), None)
        call, answer, arrived = _Call(actor), _Answer(), None
        answer.on_cancel = lambda: self._give_up(call)
        try:
            arrived = getattr(actor, method).remote(call.ticket, *args).as_future()
            arrived.add_done_callback(answer.wake)
            await answer
            if call.is_given_up:  # `Task.uncancel` has come too late for the call.
                raise asyncio.CancelledError
            call.answer = arrived.result()
            if type(call.answer) is Taken:
                call.confirm()
            return call.answer
        except BaseException as error:
            if arrived is not None and arrived.done() and arrived.exception() is error:
                call.confirm()
            else:
                self._give_up(call)
                if isinstance(error, asyncio.CancelledError):
                    await self._catch_up_async([call], _WITHDRAW_TIMEOUT_S)
            raise

    def catch_up(self, timeout_s: float | None = None) -> None:
        """Wait until the actor knows of every call that was given up."""
        for call in list(self._given_up):
            with contextlib.suppress(RayError):
                if not wait([call.withdraw()], timeout=timeout_s)[0]:
                    return
            self._given_up.discard(call)

    async def _catch_up_async(self, calls: list[_Call], timeout_s: float | None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                for call in calls:
                    with contextlib.suppress(RayError):
                        await call.withdraw()
                    self._given_up.discard(call)

    def _give_up(self, call: _Call) -> None:
        """A thread sends the news, since this may run in a signal handler or a finalizer."""
        call.is_given_up = True
        self._given_up.add(call)
        if not self._has_sender:
            self._has_sender = True
            with contextlib.suppress(RuntimeError):  # Python is ending.
                _thread.start_new_thread(self._send_withdrawals, ())

    def _send_withdrawals(self) -> None:
        self._has_sender = False
        for call in list(self._given_up):
            with contextlib.suppress(RayError):
                call.withdraw()


def _has_failed(ref: ObjectRef[Any]) -> bool:
    """Say whether an error came from the call itself, and not from a signal's handler."""
    try:
        get(ref, timeout=0)
    except Exception as error:
        return not isinstance(error, GetTimeoutError)
    return False
