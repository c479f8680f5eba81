"""What gives way when a node runs short of memory."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tidegate._sizes import format_size
from tidegate.embedded import wire
from tidegate.embedded.ledger.model import Node, Worker

if TYPE_CHECKING:
    from tidegate.embedded.ledger.core import Ledger

_SMALL_BYTES = 32 << 20
"""A worker with no work is stopped first only if it has kept more than this."""


def relieve(ledger: Ledger, node: Node, pressure: wire.Pressure) -> None:
    was_short, node.short_of_memory = node.short_of_memory, pressure.short
    if pressure.short:
        ledger.workers.retire_idle(node)
    elif was_short:
        ledger.scheduler.wake_node(node)
    usage = {node.workers[n]: used for n, used in pressure.usage.items() if n in node.workers}
    if not usage or any(worker.fate is not None for worker in usage):
        return  # One is on its way out already, and that may be enough.
    spare = [w for w, used in usage.items() if w.lease is None and used > _SMALL_BYTES]
    working = [worker for worker in usage if worker.lease is not None]
    if not spare and not working:
        return
    victim = max(spare or working, key=lambda worker: usage[worker] - _declared_bytes(worker))
    actor = victim.actor
    who = f"Actor {victim.label}" if actor else f"Task {victim.label}" if victim.tasks else "Worker"
    text = (
        f"{who} (pid {victim.pid}) was stopped: its node was using "
        f"{format_size(pressure.used_bytes)} of {format_size(pressure.limit_bytes)}, and at "
        f"{format_size(usage[victim])} it was furthest over the "
        f"{format_size(_declared_bytes(victim))} that it declared."
    )
    ledger.record("kill", text)
    beside = node.active_tasks - (victim.lease is not None and not victim.lease.blocked)
    # With no other task beside it, a later try would find no more room than this one did.
    victim.retry_freely = beside > 0
    victim.short_of_memory = not beside
    if victim.tasks and victim.retry_freely:
        running = next(iter(victim.tasks.values()))
        running.crowd = max(1, min(running.crowd or beside + 1, beside + 1) // 2)
    advice = " Hold less, or declare its need with memory= so that fewer run beside it."
    ledger.workers.kill(victim, wire.Failure("OutOfMemoryError", text + advice))


def _declared_bytes(worker: Worker) -> int:
    reserved = dict(worker.lease.shape.demand).get("memory", 0) if worker.lease else 0
    return reserved or worker.crew.config.max_memory_bytes or 0
