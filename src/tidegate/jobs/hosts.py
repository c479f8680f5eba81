"""A run's journals on all hosts: the caller's own, and an actor's on each other one."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from tidegate.api.actors import kill
from tidegate.api.remote import remote
from tidegate.api.strategies import NodeAffinitySchedulingStrategy
from tidegate.engine.protocol import Engine
from tidegate.exceptions import RayError
from tidegate.jobs.journal import Address, Journals, Progress, Ticket

_ANSWER_TIMEOUT_S = 5.0

_FarJournals = remote(num_cpus=0)(Journals)


class AllJournals:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._own = engine, Journals()
        self._far: dict[str, tuple[Any, Future[Address]]] = {}

    def add_node(self, node_id: str) -> None:
        if node_id not in self._far:
            there = NodeAffinitySchedulingStrategy(node_id, soft=False)
            actor = _FarJournals.options(scheduling_strategy=there).remote()
            self._far[node_id] = actor, actor.address.remote().future()

    def _started(self) -> dict[str, tuple[Any, Future[Address]]]:
        return {n: far for n, far in self._far.items() if far[1].done() and not far[1].exception()}

    def addresses(self) -> tuple[Address, ...]:
        return self._own.address(), *(address.result() for _, address in self._started().values())

    def seal(
        self, tickets: Sequence[Ticket], older_than_s: float | None = None
    ) -> tuple[dict[int, Progress], bool]:
        """As `Journals.seal`. Also return whether every host has answered."""
        far = self._started().items()
        asked = {node: actor.seal.remote(tickets, older_than_s) for node, (actor, _) in far}
        found, is_complete = self._own.seal(tickets, older_than_s), True
        if asked:
            self._engine.wait(list(asked.values()), len(asked), _ANSWER_TIMEOUT_S, True)
        for node_id, answer in asked.items():
            try:
                found |= self._engine.get([answer], 0)[0]
            except RayError:  # If the node is still there, its workers will ask for another.
                is_complete = False
                kill(self._far.pop(node_id)[0])
        return found, is_complete

    def kill(self, tickets: Sequence[Ticket]) -> None:
        self._own.kill(tickets)
        for actor, _ in self._started().values():
            actor.kill.remote(tickets)

    def close(self, is_connected: bool) -> None:
        self._own.close()
        while self._far and is_connected:
            with contextlib.suppress(RayError):
                kill(self._far.popitem()[1][0])
