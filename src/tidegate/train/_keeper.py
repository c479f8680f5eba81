"""The process under each worker that holds its shards, and forks a process for each attempt.

A collective can hang when a peer dies, so attempts must be killable; and forking is unsafe once
OpenMP has run, so this process never trains. Its children share the shards' pages with it.
"""

from __future__ import annotations

import mmap
import os
import signal
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

import cloudpickle

import tidegate
from tidegate import _linux
from tidegate.engine import current
from tidegate.train import _context
from tidegate.train._attempt import Attempt, Recipe, library
from tidegate.train._schema import Block

Send = Callable[[tuple[Any, ...]], None]

_PULSE_S = 0.2


class _Keeper:
    def __init__(self, worker: Connection, name: str) -> None:
        # Both libraries would load scikit-learn, which takes longer than all else together.
        sys.modules["sklearn"] = None  # type: ignore[assignment]
        self._library = library(name)
        del sys.modules["sklearn"]
        self._worker = worker
        self._blocks: dict[tuple[str, tuple[int, int]], Block] = {}
        self._children: dict[Connection, tuple[int, int]] = {}
        self._pausing = mmap.mmap(-1, 1)

    def serve(self) -> None:
        next_pulse = 0.0
        while True:
            ready: list[Any] = wait([self._worker, *self._children], _PULSE_S)
            for child in ready:
                if child is not self._worker:
                    self._relay(child)
            if self._worker in ready:
                order, *arguments = self._worker.recv()
                getattr(self, f"_{order}")(*arguments)
                del arguments
            if time.monotonic() >= next_pulse and not any(
                map(_is_stopped, self._children.values())
            ):
                next_pulse = time.monotonic() + _PULSE_S
                self._worker.send(("pulse",))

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

    def _hold(self, dataset: str, shard: tuple[int, int], block: Block) -> None:
        self._blocks[dataset, shard] = self._library.compact(self._recipe, block)

    def _drop(self, keys: list[Any]) -> None:
        for key in keys:
            del self._blocks[key]
        _linux.release_free_heap()

    def _confirm(self, keys: list[Any]) -> None:
        _linux.release_free_heap()  # The buffers in which the shards came.
        used = sum(map(_linux.anonymous_bytes, (os.getpid(), os.getppid())))
        held = sum(getattr(block.x, "nbytes", 0) for block in self._blocks.values())
        self._worker.send(("loaded", keys, used - held, _linux.machine_available_bytes()))

    def _meet(self, attempt: int, host: str, rank: int, world_size: int) -> None:
        def meet(send: Send) -> None:
            send(("met", attempt, self._library.meeting_point(host, rank, world_size)))
            signal.pause()

        self._fork(attempt, meet)

    def _train(self, attempt: Attempt) -> None:
        self._pausing[0] = 0
        self._fork(attempt.number, lambda send: self._boost(attempt, send))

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
            os.waitpid(pid, 0)
        self._worker.send(("aborted", attempt))

    # In the children

    def _fork(self, attempt: int, work: Callable[[Send], None]) -> None:
        ours, theirs = Pipe(duplex=False)
        keeper, pid = os.getpid(), os.fork()
        if pid:
            self._children[ours] = pid, attempt
            return
        try:
            _linux.die_with_parent(keeper)
            self._worker.close()
            work(lambda message: theirs.send_bytes(cloudpickle.dumps(message)))
            signal.pause()  # Our peers may still need the sockets.
        except BaseException as error:
            from tidegate.engine.errors import pack_error

            network = self._library.is_network_error(error)
            text, packed = pack_error(error, "training", cloudpickle.dumps)
            theirs.send(("broken", attempt, text) if network else ("raised", attempt, packed))
            signal.pause()
        finally:
            os._exit(1)

    def _boost(self, attempt: Attempt, send: Send) -> None:
        seat = _context.Seat(attempt.rank, attempt.world_size, attempt.worker)
        cluster: dict[str, Any] = self._recipe.cluster
        current.join = lambda: tidegate.init(**cluster, ignore_reinit_error=True)
        _context.seats.append(seat)
        data = {n: [self._blocks[n, shard] for shard in held] for n, held in attempt.shards.items()}
        steps = self._library.boost(self._recipe, attempt, data)
        for done, (piece, scores, stop) in enumerate(steps, attempt.done):
            if done == attempt.done:
                _linux.release_free_heap()  # What binning took.
            reports, seat.outbox = seat.outbox, []
            send(("round", attempt.number, done, piece, scores, cloudpickle.dumps(reports), stop))
            if self._pausing[0] and not stop and done + 1 < self._recipe.rounds:
                send(("paused", attempt.number))
                signal.pause()
        send(("ended", attempt.number, cloudpickle.dumps(seat.outbox)))


def _is_stopped(child: tuple[int, int]) -> bool:
    news = os.waitid(os.P_PID, child[0], os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT)
    return news is not None and news.si_code == os.CLD_STOPPED


def main(fd: int, name: str) -> None:
    _linux.set_process_name("tidegate-keeper")
    try:
        _Keeper(Connection(fd), name).serve()
    except (EOFError, ConnectionError):  # The worker has gone.
        os._exit(0)
