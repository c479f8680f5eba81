"""The class that an engine runs in place of the user's. It passes each call through a `Keeper`."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent import futures
from types import GeneratorType
from typing import Any, NamedTuple, NoReturn

from tidegate._os import files
from tidegate.checkpointing.keeper import Keeper, Pause
from tidegate.checkpointing.plan import STAMP_KEYWORD, UNCOUNTED, Plan, Stamp
from tidegate.engine import current
from tidegate.serialization.errors import earns_retry
from tidegate.usercode import instances

_LOOK_EVERY_S = 1.0


class _Failed(NamedTuple):
    """The last of a generator's items, if it raised after giving some."""

    reply: bytes


class _Call:
    def __init__(self, keeper: Keeper, method: str, stamp: Stamp, args: Any, kwargs: Any) -> None:
        self._keeper, self._method, self._args, self._kwargs = keeper, method, args, kwargs
        self._key, self._retries, self._retry_on = stamp[:2], stamp[2], stamp[3]
        self._result: Any = None
        self._error: BaseException | None = None
        self._is_stream = False

    def run(self) -> Any:
        line = self._keeper.line_of(self._key[0])
        if line is None:
            return self._run()
        return line.run(self._key[1], lambda: self._keeper.values.copy(self._run()))

    def stream(self) -> Iterator[Any]:
        self._is_stream = True
        yield from map(self._checked, self.run())

    async def stream_async(self) -> AsyncIterator[Any]:
        self._is_stream = True
        for item in await self.run_async():
            yield self._checked(item)

    def _checked(self, item: Any) -> Any:
        if type(item) is _Failed:
            self._keeper.values.replay(item.reply, self._method)
        return item

    def _run(self) -> Any:
        keeper = self._keeper
        if recalled := keeper.recall(self._key, self._method):
            return recalled[0]
        while pause := keeper.enter(self._key, self._retries, self._method):
            self._wait(pause)
        while True:
            try:
                self._take(self._invoke())
            except BaseException as error:
                if self._runs_again(error):
                    continue
            break
        return self._outcome(self._wait(pause) if (pause := self._leave()) else None)

    async def run_async(self) -> Any:
        keeper = self._keeper
        if recalled := keeper.recall(self._key, self._method):
            return recalled[0]
        while pause := keeper.enter(self._key, self._retries, self._method):
            await self._wait_async(pause)
        while True:
            try:
                result = self._invoke()
                if inspect.isasyncgen(result):
                    self._result = []
                    async for item in result:
                        self._result.append(keeper.values.copy(item))
                else:
                    self._take(await result if inspect.iscoroutine(result) else result)
            except BaseException as error:
                if self._runs_again(error):
                    continue
            break
        return self._outcome(await self._wait_async(pause) if (pause := self._leave()) else None)

    def _invoke(self) -> Any:
        instance, args = self._keeper.instance, self._args
        if self._method == "__ray_call__":
            return args[0](instance, *args[1:], **self._kwargs)
        return instances.method_of(instance, self._method)(*args, **self._kwargs)

    def _take(self, result: Any) -> None:
        if type(result) is not GeneratorType:
            self._result = result
            return
        self._result = []
        for item in result:
            self._result.append(self._keeper.values.copy(item))

    def _runs_again(self, error: BaseException) -> bool:
        if isinstance(error, SystemExit | KeyboardInterrupt) and not instances.is_exit(error):
            _die(error)
        is_ordinary = isinstance(error, Exception) and not instances.is_exit(error)
        if is_ordinary and self._retries and earns_retry(error, self._retry_on):
            self._retries -= self._retries > 0
            return True
        self._error = error
        return False

    def _leave(self) -> Pause | None:
        values, error = self._keeper.values, self._error
        is_ordinary = isinstance(error, Exception) and not instances.is_exit(error)
        if error is not None and is_ordinary and self._is_stream and self._result:
            self._result.append(_Failed(values.pack_error(error, self._method)))
            error = self._error = None
        if error is None:
            if self._keeper.may_overlap and not self._is_stream:
                self._result = values.copy(self._result)
            reply = values.pack_reply(self._result)
        else:
            reply = values.pack_error(error, self._method) if isinstance(error, Exception) else b""
        return self._keeper.leave(self._key, self._method, reply)

    def _outcome(self, failure: Exception | None) -> Any:
        try:
            if (error := failure or self._error) is not None:
                raise error
            return self._result
        finally:
            error = self._error = None  # Or its traceback would keep the arguments, in a circle.

    def _wait(self, pause: Pause) -> Exception | None:
        while not futures.wait([pause], _LOOK_EVERY_S).done:
            self._keeper.note_long_wait()
        return pause.result()

    async def _wait_async(self, pause: Pause) -> Exception | None:
        import asyncio

        awaited = asyncio.wrap_future(pause)
        while not (await asyncio.wait([awaited], timeout=_LOOK_EVERY_S))[0]:
            self._keeper.note_long_wait()
        return pause.result()


def _die(error: BaseException) -> NoReturn:
    """The call never ends, so no half of it is saved. Ray would wait for those that wait for it."""
    if current.is_inline():
        raise SystemExit(1)
    print(f"A call raised {error!r}, which ends its actor's process.", file=sys.stderr, flush=True)
    files.flush_all(finish=True)
    os._exit(1)


def stand_in(plan: Plan, cls: type) -> type:
    """Its instance has no attributes, since the user's special methods act on it too."""
    keeper: Any = None

    @contextlib.contextmanager
    def starting(args: Any, kwargs: Any) -> Iterator[Keeper]:
        nonlocal keeper
        keeper = Keeper(plan, cls.__name__, args, kwargs)
        try:
            yield keeper
            keeper.start()
        except BaseException:
            keeper.let_go()
            raise

    def construct(_: Any, /, *args: Any, **kwargs: Any) -> None:
        with starting(args, kwargs) as new:
            if new.instance is None:
                new.instance = cls(*args, **kwargs)

    async def construct_async(_: Any, /, *args: Any, **kwargs: Any) -> None:
        with starting(args, kwargs) as new:
            if new.instance is None:
                new.instance = await instances.construct_async(cls, args, kwargs)

    def shut_down(_: Any) -> None:
        try:
            keeper.flush()
            if hasattr(cls, "__ray_shutdown__"):
                keeper.instance.__ray_shutdown__()
        finally:
            keeper.let_go()
            keeper.instance = None

    def passing_on(name: str, yields: bool) -> Callable[..., Any]:
        ways = (_Call.run, _Call.stream), (_Call.run_async, _Call.stream_async)
        run: Any = ways[plan.is_async][yields]

        def method(_: Any, /, *args: Any, **kwargs: Any) -> Any:
            if (stamp := kwargs.pop(STAMP_KEYWORD, None)) is None:  # As by `repr`.
                return instances.method_of(keeper.instance, name)(*args, **kwargs)
            return run(_Call(keeper, name, stamp, args, kwargs))

        return method

    def flush(_: Any) -> bool:
        keeper.flush()
        return True

    methods = plan.methods.items()
    members = {name: passing_on(name, yields) for name, yields in methods if name not in UNCOUNTED}
    own = {
        "__init__": construct_async if plan.is_async else construct,
        "__ray_shutdown__": shut_down,
        "__ray_ready__": flush,
        instances.LET_GO: lambda _: keeper.let_go(),
    }
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return type(cls.__name__, (), members | own | names)
