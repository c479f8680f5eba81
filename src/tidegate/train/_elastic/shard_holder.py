"""The process under each worker that holds its shards, and forks a process for each attempt.

A collective can hang when a peer dies, so attempts must be killable. Forking is unsafe in a thread
that has run OpenMP, so this process never trains, and bins rows only in threads that then end. Its
children share the binned rows' pages with it.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import mmap
import os
import pickle
import signal
import sys
import time
from collections import defaultdict
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

import cloudpickle
import numpy as np

from tidegate._os.meminfo import anonymous_bytes, machine_available_bytes
from tidegate._os.pages import release_free_heap
from tidegate._os.processes import die_with_parent, set_process_name, usable_cores
from tidegate.serialization.errors import pack_error
from tidegate.train._elastic import trainer
from tidegate.train._elastic.attempt import TRAIN, Attempt, Holding, Recipe, Use, library
from tidegate.train._schema import Block, Shard, join

_HEARTBEAT_S = 0.2


class _ShardHolder:
    def __init__(self, worker: Connection, name: str) -> None:
        # Both libraries would load scikit-learn, which takes longer than all else together.
        sys.modules["sklearn"] = None  # type: ignore[assignment]
        self._library = library(name)
        del sys.modules["sklearn"]
        self._worker = worker
        self._arriving: dict[str, dict[Shard, Block]] = defaultdict(dict)
        self._groups: dict[int, dict[str, Holding]] = {}
        self._idle_bytes = anonymous_bytes(os.getpid())
        self._children: dict[Connection, tuple[int, int]] = {}
        self._killed: list[int] = []
        """Children that are reaped later, since freeing their memory takes a while."""
        self._pausing = mmap.mmap(-1, 1)

    def serve(self) -> None:
        next_heartbeat = 0.0
        while True:
            ready: list[Any] = wait([self._worker, *self._children], _HEARTBEAT_S)
            for child in ready:
                if child is not self._worker:
                    self._relay(child)
            if self._worker in ready:
                order, *arguments = self._worker.recv()
                getattr(self, f"_{order}")(*arguments)
                del arguments
            self._killed = [pid for pid in self._killed if not os.waitpid(pid, os.WNOHANG)[0]]
            if time.monotonic() >= next_heartbeat and not any(
                map(_is_stopped, self._children.values())
            ):
                next_heartbeat = time.monotonic() + _HEARTBEAT_S
                self._worker.send(("heartbeat",))

    def _relay(self, child: Connection) -> None:
        try:
            self._worker.send_bytes(child.recv_bytes())
        except (EOFError, OSError):
            pid, attempt = self._children.pop(child)
            status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            self._worker.send(("exited", attempt, status))

    # Orders

    def _prepare(self, recipe: Recipe) -> None:
        self._recipe = recipe

    def _take(self, dataset: str, shard: Shard, pickled: bytes, sizes: list[int]) -> None:
        buffers = [np.empty(size, np.uint8) for size in sizes]
        for rest in (buffer.data for buffer in buffers):
            while rest:
                if not (count := os.readv(self._worker.fileno(), [rest])):
                    raise EOFError
                rest = rest[count:]
        self._arriving[dataset][shard] = pickle.loads(pickled, buffers=buffers)

    def _hold(self, group: int, threads: int, is_own: bool) -> None:
        """Make one group of the shards that have arrived."""
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            work = thread.submit(self._holdings, min(threads, usable_cores()), is_own)
            while concurrent.futures.wait([work], _HEARTBEAT_S).not_done:
                self._worker.send(("heartbeat",))
        if (error := work.exception()) is not None:
            self._worker.send(("failed", pack_error(error, "loading", cloudpickle.dumps)[1]))
            return
        self._groups[group] = work.result()
        release_free_heap()  # The buffers in which the shards came.
        idle_bytes = self._idle_bytes + anonymous_bytes(os.getppid())
        self._worker.send(("loaded", group, idle_bytes, machine_available_bytes()))

    def _holdings(self, threads: int, is_own: bool) -> dict[str, Holding]:
        holdings = {}
        for dataset in list(self._arriving):
            shards = sorted(self._arriving[dataset])
            blocks = list(map(self._arriving.pop(dataset).__getitem__, shards))
            use: Use = "evaluated" if dataset != TRAIN else "own" if is_own else "taken over"
            targets = join([block.targets() for block in blocks])
            data = self._library.hold(self._recipe, blocks, use, threads)
            holdings[dataset] = Holding(shards, targets, data)
        return holdings

    def _drop(self, group: int) -> None:
        self._groups.pop(group, None)
        release_free_heap()

    def _train(self, attempt: Attempt) -> None:
        self._pausing[0] = 0
        data: dict[str, list[Holding]] = {
            name: [] for name in (TRAIN, *self._recipe.evals.values())
        }
        for group in attempt.groups:
            for dataset, holding in self._groups[group].items():
                data[dataset].append(holding)
        ours, theirs = Pipe()
        holder, pid = os.getpid(), os.fork()
        if pid:
            self._children[ours] = pid, attempt.number
            return
        try:
            die_with_parent(holder)
            self._worker.close()
            trainer.train(
                self._library, self._recipe, attempt, data, theirs, lambda: bool(self._pausing[0])
            )
            signal.pause()
        finally:
            os._exit(1)

    def _introduce(self, points: list[Any]) -> None:
        for child in self._children:
            with contextlib.suppress(OSError):  # `_relay` reports it.
                child.send(points)

    def _pause(self) -> None:
        self._pausing[0] = 1

    def _abort(self, attempt: int) -> None:
        for pid, _ in self._children.values():
            os.kill(pid, signal.SIGKILL)
        for child in list(self._children):
            pid, _ = self._children.pop(child)
            try:
                while child.poll():  # Its finished rounds still count.
                    self._worker.send_bytes(child.recv_bytes())
            except (EOFError, OSError):
                pass
            self._killed.append(pid)
        self._worker.send(("aborted", attempt))


def _is_stopped(child: tuple[int, int]) -> bool:
    news = os.waitid(os.P_PID, child[0], os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
    return news is not None and news.si_code == os.CLD_STOPPED


def main(fd: int, name: str) -> None:
    set_process_name("tidegate-shards")
    try:
        _ShardHolder(Connection(fd), name).serve()
    except (EOFError, ConnectionError):  # The worker has gone.
        os._exit(0)
