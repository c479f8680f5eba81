"""What task workers and actors share: joining, turning results into values, and leaving."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import pickle
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import msgspec

from tidegate._locks import RLock
from tidegate._os import processes
from tidegate.embedded import folder, wire
from tidegate.embedded.client.engine import EmbeddedEngine
from tidegate.embedded.client.failures import to_failure
from tidegate.embedded.client.ref import Ref
from tidegate.embedded.client.role import ExecutionContext
from tidegate.embedded.client.session import Session
from tidegate.embedded.link import Link
from tidegate.embedded.worker import environment
from tidegate.engine import current
from tidegate.engine.errors import earns_retry
from tidegate.engine.specs import Needs, Placement, to_amounts

NONE = pickle.dumps(None, 5)

Results = tuple[list[wire.Value], list[list[Ref]] | None]
"""One value a result, and if there are any, the references inside each."""


class Host(ExecutionContext):
    title, is_worker = "worker", True

    def __init__(self, start: wire.WorkerStart, job: wire.JobConfig, kind: wire.WorkerKind) -> None:
        super().__init__(job)
        self.kind = kind
        self.needs = Needs()
        self.retiring = False
        self.consumed: dict[int, int] = {}
        """By generator, how many of its items have been taken."""
        self._blocked: dict[object, int] = {}
        self._blocked_lock = RLock()
        head = Link(folder.connect(start.folder, folder.HEAD_SOCKET))
        self.session = Session(head, start.identity, start.folder, self)
        self.engine = current.engine = EmbeddedEngine(self.session)
        self.session.handlers[wire.Retire] = self._on_retire
        environment.label_output(self.label)

    def label(self) -> str:
        raise NotImplementedError

    def join(self, descriptor: wire.Descriptor | None) -> None:
        self.session.send(wire.Attach(self.session.identity.number, os.getpid(), descriptor))
        self.session.reactor.start()

    def _on_retire(self, _: wire.Retire) -> None:
        self.retiring = True

    def on_head_gone(self) -> None:
        os._exit(1)

    def exit(self) -> NoReturn:
        """Leave in good order. Our actor calls go first: nobody else could deliver them."""
        try:
            self.session.reactor.wait(lambda: not self.session.calls)
            atexit._run_exitfuncs()
            processes.flush_c_streams()
        finally:
            os._exit(0)

    @staticmethod
    def crash(error: SystemExit) -> NoReturn:
        """The user's code called `sys.exit`, which counts as the worker's death."""
        if not isinstance(error.code, int | None):
            print(error.code, file=sys.stderr)
        os._exit(error.code or 0 if isinstance(error.code, int | None) else 1)

    # What children inherit

    def captured_group(self) -> str | None:
        placement = self.needs.placement
        return placement.group_id if placement and placement.capture_children else None

    def inherit(self, needs: Needs) -> Needs:
        placement, group = needs.placement, self.captured_group()
        if placement is None and group is not None:
            placement = Placement(group_id=group, capture_children=True)
        runtime_env = needs.runtime_env.under(self.kind.runtime_env)
        return msgspec.structs.replace(needs, placement=placement, runtime_env=runtime_env)

    def describe(self) -> dict[str, Any]:
        placement, running = self.needs.placement or Placement(), self.running_id()
        return {
            "runtime_env": self.kind.runtime_env.as_dict(),
            "task_id": wire.to_hex(self.session.identity.cluster, running) if running else None,
            "task_name": self.label() if running else None,
            "group_id": placement.group_id,
            "captures_children": placement.capture_children,
            "resources": to_amounts(self.needs.demand),
            "gpu_ids": list(self.kind.gpu_devices),
        }

    @contextlib.contextmanager
    def blocked(self) -> Iterator[None]:
        # By task: a thread that an earlier task left waiting must not speak for this one.
        task, wait = self.running_id() if self.lends_cpu else 0, object()
        try:
            with self._blocked_lock:
                if task and task not in self._blocked.values():
                    self.session.post(wire.Blocked(True))
                self._blocked[wait] = task
            yield
        finally:
            with self._blocked_lock:
                self._blocked.pop(wait, None)
                if task and task == self.running_id() and task not in self._blocked.values():
                    self.session.post(wire.Blocked(False))

    # Results

    def pack_results(self, result: Any, count: int, name: str) -> Results:
        pack = self.session.values.pack
        if count == 1:
            value, refs = pack(result, name, "result")
            return [value], [refs] if refs else None
        if count < 1:
            return [NONE], None
        try:
            results = list(result)
        except TypeError:
            if hasattr(result, "__iter__"):
                raise
            results = [result]
        if len(results) != count:
            raise ValueError(f"{name}() returned {len(results)} values, but num_returns={count}.")
        packed = []
        try:
            for index, each in enumerate(results):
                packed.append(pack(each, name, f"result[{index}]"))
        except BaseException:
            for value, _ in packed:  # Only the head frees what is in the store.
                self.session.values.keep(value, [])
            raise
        return [value for value, _ in packed], [refs for _, refs in packed]

    def send_item(self, stream: int, index: int, item: Any, name: str) -> None:
        value, refs = self.session.values.pack(item, name, "item")
        item_id, contained = next(self.session.ids), [ref.key for ref in refs]
        self.session.send(wire.Yielded(stream, index, item_id, value, contained))

    def is_too_far_ahead(self, stream: int, made: int, run_ahead: int) -> bool:
        return 0 < run_ahead <= made - self.consumed.get(stream, 0)

    def run_generator(self, stream: int, items: Any, name: str, run_ahead: int) -> None:
        made = 0

        def may_go_on() -> bool:
            return not self.is_too_far_ahead(stream, made, run_ahead) or self.is_cancelled(stream)

        try:
            for item in items:
                self.send_item(stream, made, item, name)
                del item
                made += 1
                if not may_go_on():
                    self.session.wait(may_go_on, math.inf, lend_after_s=0.01)
                if self.is_cancelled(stream):
                    raise KeyboardInterrupt
        finally:
            self.consumed.pop(stream, None)

    def is_cancelled(self, work_id: int) -> bool:
        raise NotImplementedError


def failure_of(error: BaseException, name: str, retry_on: bytes) -> tuple[wire.Failure, bool]:
    """Return what the user's code raised as a value, and whether it earns a retry."""
    return to_failure(error, name), bool(retry_on) and earns_retry(error, pickle.loads(retry_on))


def keys_of(contained: list[list[Ref]] | None) -> list[list[int]] | None:
    return contained and [[ref.key for ref in refs] for refs in contained]  # type: ignore[return-value]
