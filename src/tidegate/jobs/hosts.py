"""A run's journals on all hosts: the caller's own, and an actor's on each other one."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import Any

from tidegate._bounded import cached
from tidegate.api.actors import kill
from tidegate.api.remote import remote
from tidegate.api.strategies import NodeAffinitySchedulingStrategy
from tidegate.engine.protocol import Engine
from tidegate.exceptions import RayError
from tidegate.jobs.journal import Address, Journals, Progress, Ticket

_ANSWER_TIMEOUT_S, _START_TIMEOUT_S = 5.0, 2.0
_MAX_MISSES = 32
"""So many before the actor has started mean short calls. To send more of those one by one would
take longer than to wait for it. A small map, or one of slow calls, never waits."""


class FarJournals:
    """Those of all of one caller's runs. It stays, since to start one takes a second."""

    def __init__(self) -> None:
        self._runs: dict[str, Journals] = {}

    def open(self, run: str) -> Address:
        return self._runs.setdefault(run, Journals()).address()

    def seal(self, run: str, *args: Any) -> dict[int, Progress]:
        return self._runs[run].seal(*args)

    def interrupt(self, run: str, tickets: Sequence[Ticket], force: bool) -> None:
        self._runs[run].interrupt(tickets, force)

    def close(self, run: str) -> None:
        self._runs.pop(run).close()


_FarJournals: Any = remote(num_cpus=0)(FarJournals)
_actors: dict[Engine, dict[str, Any]] = {}
"""Of the present session, by node."""


class AllJournals:
    def __init__(self, engine: Engine, run: str) -> None:
        self._engine, self._run, self._own = engine, run, Journals()
        self._actors: dict[str, Any] = cached(_actors, engine, dict, 1)
        self._far: dict[str, tuple[Any, Future[Address]]] = {}
        self._misses: Counter[str] = Counter()
        for node_id in list(self._actors):
            self._open(node_id)

    def add_node(self, node_id: str) -> None:
        """For each batch that has found no journal there, and so has run only its first call."""
        self._open(node_id)
        self._misses[node_id] += 1
        if self._misses[node_id] == _MAX_MISSES:
            wait([self._far[node_id][1]], _START_TIMEOUT_S)

    def _open(self, node_id: str) -> None:
        known = self._far.get(node_id)
        if known is not None and known[1].done() and Future.exception(known[1]):
            self._give_up(node_id)
        if node_id not in self._far:
            there = NodeAffinitySchedulingStrategy(node_id, soft=False)
            actor = (
                self._actors.get(node_id)
                or _FarJournals.options(scheduling_strategy=there).remote()
            )
            self._actors[node_id] = actor
            self._far[node_id] = actor, actor.open.remote(self._run).future()

    def _give_up(self, node_id: str) -> None:
        """If the node is still there, its workers will ask for another."""
        actor = self._far.pop(node_id)[0]
        if self._actors.get(node_id) is actor:
            self._actors.pop(node_id, None)
        kill(actor)

    def _started(self) -> dict[str, tuple[Any, Future[Address]]]:
        far = self._far.items()
        return {n: each for n, each in far if each[1].done() and not Future.exception(each[1])}

    def addresses(self) -> tuple[Address, ...]:
        far = (Future.result(address) for _, address in self._started().values())
        return self._own.address(), *far

    def seal(
        self, tickets: Sequence[Ticket], older_than_s: float | None = None
    ) -> tuple[dict[int, Progress], bool]:
        """As `Journals.seal`. Also return whether every host has answered."""
        far = self._started().items()
        asked = {n: actor.seal.remote(self._run, tickets, older_than_s) for n, (actor, _) in far}
        found, is_complete = self._own.seal(tickets, older_than_s), True
        if asked:
            self._engine.wait(list(asked.values()), len(asked), _ANSWER_TIMEOUT_S, True)
        for node_id, answer in asked.items():
            try:
                found |= self._engine.get([answer], 0)[0]
            except RayError:
                is_complete = False
                self._give_up(node_id)
        return found, is_complete

    def interrupt(self, tickets: Sequence[Ticket], force: bool) -> None:
        self._own.interrupt(tickets, force)
        for actor, _ in self._started().values():
            actor.interrupt.remote(self._run, tickets, force)

    def close(self, is_connected: bool) -> None:
        self._own.close()
        for node_id, (actor, address) in list(self._far.items()) if is_connected else ():
            with contextlib.suppress(RayError):
                if address.done() and Future.exception(address):
                    self._give_up(node_id)
                else:
                    actor.close.remote(self._run).future()  # So that an error counts as fetched.
        self._far.clear()
