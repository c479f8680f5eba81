"""At a program's normal end: lets actors finish their calls, and says what is dropped.

Nothing is noted when a call is made. Each of Ray's processes counts the calls that have reached it,
and a caller holds one reference to an actor for each of its calls that is unanswered. So does a
task that was given the actor's handle, which is why the line has one count for both.
"""

from __future__ import annotations

import os
import time
from typing import Any

import ray
from ray._private.state import actors as actor_table

from tidegate.limits import finishing
from tidegate.limits.finishing import Unfinished
from tidegate.on_ray.dropped import Notifier
from tidegate.on_ray.introspection.node_stats import ask_nodes

_OF_AN_ACTOR = b"\xff" * 8
"""How the id of the object that stands for an actor begins. The actor's id and an index follow."""
_SETTLE_S = 0.3
"""Ray counts a task until its answer is in, also one that was just cancelled or closed."""
_WORKER_START_S = 5.0
_UNBORN = ("DEPENDENCIES_UNREADY", "PENDING_CREATION")


def finish_calls(generators: Notifier) -> str | None:
    """Return the line to show. It does not count generators that their readers have left."""
    count = _Counter()
    left = finishing.finish_calls(count, time.sleep)
    deadline = time.monotonic() + _SETTLE_S
    while (dropped := left.calls + left.tasks - generators.count_running()) > 0:
        if time.monotonic() > deadline:
            plural = "s" * (dropped > 1)
            return finishing.notice(f"{dropped:,} task{plural} or actor call{plural}")
        time.sleep(_SETTLE_S / 10)
        left = count(0)
    return None


def _own_pending_count() -> int:
    """Count the unfinished tasks, calls and constructors that this thread has submitted."""
    core = ray._private.worker.global_worker.core_worker
    return len(core.get_pending_children_task_ids(core.get_current_task_id()))


class _Counter:
    def __init__(self) -> None:
        context = ray.get_runtime_context()
        self._job_id, self._node_id = context.get_job_id(), context.get_node_id()
        self._round, self._began = 0, time.monotonic()
        self._received: dict[str, int] = {}
        """By actor, how many calls had reached it when the round began."""

    def __call__(self, round_: int) -> Unfinished:
        nodes = [node for node in ray.nodes() if node["Alive"]]
        workers = self._workers(nodes, with_references=False)
        if not (pending := sum(worker.num_pending_tasks for worker in workers)):
            return Unfinished()
        actors = actor_table(job_id=ray.JobID.from_hex(self._job_id))
        unborn = {name for name, actor in actors.items() if actor["State"] in _UNBORN}
        alive = {w.actor_id.hex(): w for w in workers if w.actor_id.hex() not in unborn}
        alive = {name: worker for name, worker in alive.items() if name in actors}
        if round_ != self._round:  # Ray calls a task executed once it has started.
            self._round = round_
            self._received = {
                n: w.num_executed_tasks + w.task_queue_length for n, w in alive.items()
            }
        calls = {
            name: self._received.get(name, 0) - worker.num_executed_tasks + worker.num_running_tasks
            for name, worker in alive.items()
        }
        own = self._own_calls([node for node in nodes if node["NodeID"] == self._node_id])
        total = sum(max(0, calls.get(name, 0), own.get(name, 0)) for name in calls | own)
        pending = max(0, pending - len(unborn))  # Their constructors.
        total = min(total, pending)
        # Ray's count has finished tasks too, which it keeps to rebuild their large results.
        running = sum(w.num_running_tasks for w in workers if w.actor_id.hex() not in actors)
        pending = min(pending, max(_own_pending_count() - len(unborn), total + running))
        # With no process, an actor waits for one or for resources. Ray does not say which.
        is_early = time.monotonic() < self._began + _WORKER_START_S
        is_starting = any(is_early or actors[name]["Pid"] for name in unborn & own.keys())
        return Unfinished(total, pending - total, is_starting)

    def _workers(self, nodes: list[dict[str, Any]], with_references: bool) -> list[Any]:
        answers = ask_nodes(nodes, with_references).values()
        every = (worker for answer in answers for worker in answer.core_workers_stats)
        return [worker for worker in every if worker.job_id.hex() == self._job_id]

    def _own_calls(self, own_node: list[dict[str, Any]]) -> dict[str, int]:
        """These include calls that wait for their actor to start, or for an argument."""
        return {
            held.object_id[len(_OF_AN_ACTOR) : -4].hex(): held.submitted_task_ref_count
            for worker in self._workers(own_node, with_references=True)
            if worker.pid == os.getpid()
            for held in worker.object_refs
            if held.object_id.startswith(_OF_AN_ACTOR) and held.submitted_task_ref_count
        }
