"""The actor behind each training worker. It reads shards, and relays to and from its keeper."""

from __future__ import annotations

import importlib
import os
import queue
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

import tidegate
from tidegate import _linux
from tidegate.engine.errors import pack_error
from tidegate.train import _context
from tidegate.train._attempt import Hook


class Worker:
    def __init__(self, index: int, hook: Hook | None) -> None:
        self._seat, self._hook = _context.Seat(index, 0, index), hook
        _context.seats.append(self._seat)
        self._sending = threading.Lock()
        self._loads: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._news: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def start(self, library: str) -> None:
        self._reach("start")
        _linux.keep_heap_lean()
        ours, theirs = socket.socketpair()
        program = (
            f"import sys; sys.path[:] = {sys.path!r}; from tidegate.train._keeper import main; "
            f"main({theirs.fileno()}, {library!r})"
        )
        self._process = subprocess.Popen(
            [sys.executable, "-c", program], pass_fds=[theirs.fileno()]
        )
        theirs.close()
        self._keeper = Connection(ours.detach())
        for target in (self._listen, self._load_for_ever):
            threading.Thread(target=target, daemon=True).start()
        # While the driver surveys, and not in a thread: NumPy's import is not safe in two.
        importlib.import_module("tidegate.train._layout")

    @tidegate.method(concurrency_group="news")
    def news(self) -> Iterator[list[tuple[Any, ...]]]:
        node_id = tidegate.get_runtime_context().get_node_id()
        host = next(n["NodeManagerAddress"] for n in tidegate.nodes() if n["NodeID"] == node_id)
        yield [("hello", host, os.getpid())]
        while True:
            batch = [self._news.get()]
            while not self._news.empty():
                batch.append(self._news.get())
            yield batch

    def order(self, *message: Any) -> None:
        with self._sending:
            try:
                self._keeper.send(message)
            except OSError:  # `_listen` reports it.
                pass

    def prepare(self, recipe: Any) -> None:
        self._loads.put(lambda: self.order("prepare", recipe))

    def load(self, layouts: dict[str, Any], keys: list[tuple[str, tuple[int, int]]]) -> None:
        def load() -> None:
            import pyarrow

            self._reach("before load")
            for name, layout in layouts.items():
                for shard, block in layout.load([shard for of, shard in keys if of == name]):
                    self.order("hold", name, shard, block)
                    del block
            pyarrow.default_memory_pool().release_unused()
            _linux.release_free_heap()
            self._reach("after load")
            self.order("confirm", keys)

        self._loads.put(load)

    def _reach(self, stage: str) -> None:
        if self._hook is None:
            return
        try:
            self._hook(stage, self._seat.worker, None)
            reports, self._seat.outbox = self._seat.outbox, []
            self._news.put(("reports", cloudpickle.dumps(reports)))
        except Exception as error:
            self._news.put(("hook raised", pack_error(error, stage, cloudpickle.dumps)[1]))

    def _load_for_ever(self) -> None:
        while True:
            try:
                self._loads.get()()
            except Exception as error:
                self._news.put(("unreadable", str(error)))

    def _listen(self) -> None:
        try:
            while True:
                self._news.put(self._keeper.recv())
        except (EOFError, OSError):
            self._news.put(("lost", self._process.wait()))
