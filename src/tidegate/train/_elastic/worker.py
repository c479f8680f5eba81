"""The actor behind each training worker. It reads shards, and relays for its shard holder."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import importlib
import os
import pickle
import queue
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

import tidegate
from tidegate._os.pages import keep_heap_lean, release_free_heap
from tidegate.serialization.errors import pack_error
from tidegate.train import _context
from tidegate.train._elastic.attempt import Hook
from tidegate.train._schema import Block, Shard

_MAX_READERS = 4


class Worker:
    def __init__(self, index: int, hook: Hook | None) -> None:
        self._context, self._hook = _context.WorkerContext(index, 0, index), hook
        _context.current.append(self._context)
        self._sending = threading.Lock()
        self._loads: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._news: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def start(self, library: str) -> None:
        self._reach("start")
        keep_heap_lean()
        ours, theirs = socket.socketpair()
        program = (
            f"import sys; sys.path[:] = {sys.path!r}; "
            "from tidegate.train._elastic.shard_holder import main; "
            f"main({theirs.fileno()}, {library!r})"
        )
        self._process = subprocess.Popen(
            [sys.executable, "-c", program], pass_fds=[theirs.fileno()]
        )
        theirs.close()
        self._holder = Connection(ours.detach())
        for target in (self._listen, self._load_for_ever):
            threading.Thread(target=target, daemon=True).start()
        # While the data is inspected, and not in a thread: NumPy's import is not safe in two.
        importlib.import_module("tidegate.train._data.discovery")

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
                self._holder.send(message)
            except OSError:  # `_listen` reports it.
                pass

    def _hand_over(self, dataset: str, shard: Shard, block: Block) -> None:
        """Write the arrays as they are, which saves the four copies of a pickled message."""
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(block, 5, buffer_callback=buffers.append)
        views = [buffer.raw() for buffer in buffers]
        with self._sending, contextlib.suppress(OSError):  # `_listen` reports it.
            self._holder.send(("take", dataset, shard, pickled, [len(view) for view in views]))
            for view in views:
                while view:
                    view = view[os.write(self._holder.fileno(), view) :]

    def prepare(self, recipe: Any) -> None:
        self._loads.put(lambda: self.order("prepare", recipe))

    def drop(self, group: int) -> None:
        self._loads.put(lambda: self.order("drop", group))

    def load(
        self,
        layouts: dict[str, Any],
        group: int,
        keys: list[tuple[str, Shard]],
        threads: int,
        is_own: bool,
    ) -> None:
        def read(name: str, shards: Sequence[Shard]) -> None:
            for shard, block in layouts[name].load(shards):
                self._hand_over(name, shard, block)
                del block

        def load() -> None:
            import pyarrow

            from tidegate.train._data.discovery import spread

            self._reach("before load")
            with concurrent.futures.ThreadPoolExecutor(min(threads, _MAX_READERS)) as readers:
                for name in layouts:
                    shards = sorted(shard for of, shard in keys if of == name)
                    runs = spread(shards, min(threads, _MAX_READERS)) if shards else ()
                    list(readers.map(functools.partial(read, name), runs))
            pyarrow.default_memory_pool().release_unused()
            release_free_heap()
            self._reach("after load")
            self.order("hold", group, threads, is_own)

        self._loads.put(load)

    def _reach(self, stage: str) -> None:
        if self._hook is None:
            return
        try:
            self._hook(stage, self._context.worker, None)
            reports, self._context.outbox = self._context.outbox, []
            self._news.put(("reports", cloudpickle.dumps(reports)))
        except Exception as error:
            self._news.put(("failed", pack_error(error, stage, cloudpickle.dumps)[1]))

    def _load_for_ever(self) -> None:
        while True:
            try:
                self._loads.get()()
            except Exception as error:
                self._news.put(("unreadable", str(error)))

    def _listen(self) -> None:
        try:
            while True:
                self._news.put(self._holder.recv())
        except (EOFError, OSError):
            self._news.put(("lost", self._process.wait()))
