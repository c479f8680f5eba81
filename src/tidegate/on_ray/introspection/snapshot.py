"""A snapshot, from the tables of Ray's head and the counts of its nodes."""

from __future__ import annotations

import functools
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import ray
from msgspec.structs import replace
from ray._private.state import state as ray_state
from ray.core.generated import common_pb2, gcs_pb2

from tidegate.engine import records
from tidegate.engine.records import Section, Snapshot
from tidegate.engine.selection import (
    EVERYTHING,
    OF_WORK,
    Selection,
    count_waiting_items,
    fill,
    rare_first,
    running_first,
)
from tidegate.engine.timeline import Timeline
from tidegate.on_ray.introspection import WATCHERS_NAMESPACE, endings, maps, outcomes
from tidegate.on_ray.introspection.events import events
from tidegate.on_ray.introspection.logs import Logs
from tidegate.on_ray.introspection.node_stats import ask_nodes
from tidegate.on_ray.introspection.rows import (
    group_record,
    own,
    reference_records,
    requested,
)
from tidegate.on_ray.introspection.tasks import ENDED, Counts, TaskTable, count_forgotten
from tidegate.on_ray.kv import KeyValueStore, Usage

_OF_TASKS = "tasks", "history", "failures", "slowest"


def take_snapshot(
    sections: Sequence[Section],
    limit: int | None,
    selection: Selection = EVERYTHING,
    counts: Counts | None = None,
    logs: Logs | None = None,
) -> Snapshot:
    """The totals of tasks are filled in only if there are `counts` to keep them in."""
    source = _Sections(sections, logs, {} if counts is None else counts.recovered)
    taken = Snapshot(time.time())
    # The command `status` asks for "usage", and shows all totals. Each costs a whole table.
    wanted: set[str] = {*sections}
    if {"usage", "demand"} <= wanted:
        wanted |= {"tasks", "actors", "groups"}
    if counts is not None and not wanted.isdisjoint(_OF_TASKS):
        taken.totals |= counts.totals(source.tasks_to_count)
        done, failed = maps.count_items()
        taken.totals["tasks"] += count_waiting_items(source.maps())
        taken.totals["tasks_finished"] += done
        taken.totals["tasks_failed"] += failed
    for section in wanted - {"usage"}:
        found: list[Any] = list(getattr(source, section)())
        if section == "failures":
            found, taken.failure_counts = rare_first(found, _kind_of_failure)
        if section in sections:
            fill(taken, section, selection.of(found) if section in OF_WORK else found, limit)
        if section in ("actors", "groups", "objects"):
            gone = ("DEAD", "REMOVED")
            taken.totals[section] = sum(getattr(row, "state", "") not in gone for row in found)
        if section == "actors":
            taken.totals["actors_failed"] = sum(actor.failed for actor in found)
        if section == "logs":
            taken.totals["log_lines"] = found[0].number if found else 0
    if not selection.is_brief:
        source.add_output(taken)
    return taken


def _kind_of_failure(task: records.TaskRecord) -> tuple[str, str | None]:
    return task.name, task.error_type


def _lacks_only_memory(shape: dict[str, float]) -> bool:
    nodes = ray_state.available_resources_per_node().values() if "memory" in shape else ()
    lacking = ({name for name, need in shape.items() if free.get(name, 0) < need} for free in nodes)
    return {"memory"} in lacking


class _Sections:
    """Has a method for each section, and fetches each table once."""

    def __init__(
        self, sections: Sequence[Section], logs: Logs | None, recovered: dict[str, int]
    ) -> None:
        self._recovered = recovered
        self._logs, self._with_calls = logs, not set(sections).isdisjoint(_OF_TASKS)
        self._asks_nodes = "usage" in sections or "objects" in sections
        self._with_references = "objects" in sections
        self._tables = ray_state._connect_and_get_accessor()

    @functools.cached_property
    def _nodes(self) -> list[dict[str, Any]]:
        return ray.nodes()  # type: ignore[no-any-return]

    @functools.cached_property
    def _node_stats(self) -> dict[str, Any]:
        return ask_nodes([node for node in self._nodes if node["Alive"]], self._with_references)

    @functools.cached_property
    def _actors(self) -> list[Any]:
        return list(
            map(gcs_pb2.ActorTableData.FromString, self._tables.get_actor_table(None, None))
        )

    @functools.cached_property
    def _table(self) -> TaskTable:
        return TaskTable(self._tables.get_task_events(), self._recovered)

    @functools.cached_property
    def _jobs(self) -> list[Any]:
        rows = self._tables.get_job_table(
            skip_submission_job_info_field=True, skip_is_running_tasks_field=True
        )
        return sorted(map(gcs_pb2.JobTableData.FromString, rows), key=lambda job: job.start_time)

    def tasks_to_count(self) -> tuple[list[records.TaskRecord], int, int, bool]:
        # In this order, what changes between the looks makes the finished too few, not too many.
        forgotten, tasks = count_forgotten(), self._table.records
        nodes = self._node_stats.values() if forgotten else ()
        pending = sum(each.num_pending_tasks for node in nodes for each in node.core_workers_stats)
        is_whole = not forgotten or len(nodes) == sum(node["Alive"] for node in self._nodes)
        return tasks, forgotten, pending, is_whole

    def nodes(self) -> Iterator[records.NodeRecord]:
        available, draining = (
            ray_state.available_resources_per_node(),
            ray_state.get_draining_nodes(),
        )
        for node in self._nodes:
            node_id, total = node["NodeID"], own(node["Resources"])
            stats = self._node_stats.get(node_id) if self._asks_nodes else None
            store = records.StoreRecord(int(total.get("object_store_memory", 0)))
            if stats is not None:
                counts = stats.store_stats
                store = records.StoreRecord(
                    counts.object_store_bytes_avail,
                    counts.object_store_bytes_used,
                    counts.num_local_objects,
                    *[counts.spilled_bytes_total, counts.spilled_objects_total] * 2,
                )
            yield records.NodeRecord(
                node_id=node_id,
                state="DEAD"
                if not node["Alive"]
                else "DRAINING"
                if node_id in draining
                else "ALIVE",
                total=total,
                available=own(available.get(node_id, {})) if node["Alive"] else {},
                labels=dict(node["Labels"]),
                is_head="node:__internal_head__" in total,
                host=node["NodeManagerAddress"],
                workers=stats.num_workers if stats else 0,
                reason=node.get("DeathReasonMessage") or "",
                store=store,
            )

    def clients(self) -> Iterator[records.ClientRecord]:
        alive = gcs_pb2.ActorTableData.ALIVE
        actors = Counter(actor.job_id for actor in self._actors if actor.state == alive)
        names = endings.program_names()
        for job in self._jobs:
            if not job.is_dead and job.config.ray_namespace != WATCHERS_NAMESPACE:
                yield records.ClientRecord(
                    job_id=job.job_id.hex(),
                    pid=job.driver_pid,
                    name=names.get(job.job_id.hex(), job.entrypoint),
                    namespace=job.config.ray_namespace,
                    started_at=job.start_time / 1000,
                    actors=actors[job.job_id],
                )

    def workers(self) -> Iterator[records.WorkerRecord]:
        for row in map(gcs_pb2.WorkerTableData.FromString, self._tables.get_worker_table()):
            if row.is_alive and row.worker_type == common_pb2.WORKER:
                where = row.worker_address
                yield records.WorkerRecord(where.worker_id.hex(), where.node_id.hex(), row.pid)

    def tasks(self) -> list[records.TaskRecord]:
        unfinished = (task for task in self._table.records if task.state not in ENDED)
        return sorted(unfinished, key=lambda task: task.state != "RUNNING")

    def history(self) -> list[records.TaskRecord]:
        finished = (task for task in self._table.records if task.state in ENDED)
        return sorted((*finished, *self._failed_items), key=lambda task: -(task.ended_at or 0))

    def failures(self) -> list[records.TaskRecord]:
        failed = (task for task in self.history() if task.state == "FAILED" and not task.is_batch)
        return sorted(failed, key=lambda t: t.cancelled or (t.started_at, t.item) == (None, None))

    def actors(self) -> Iterator[records.ActorRecord]:
        """An actor's last call is known only if tasks are asked for too, which costs much."""
        calls = (t for t in self._table.records if t.started_at) if self._with_calls else ()
        last = {task.actor_id: task for task in sorted(calls, key=lambda t: t.started_at or 0)}
        for actor in sorted(self._actor_records, key=lambda a: (a.state == "DEAD", not a.failed)):
            call = last.get(actor.actor_id)
            yield (
                replace(actor, last_call=call.name, last_call_at=call.started_at) if call else actor
            )

    @functools.cached_property
    def _actor_records(self) -> list[records.ActorRecord]:
        return list(self._read_actors())

    def _read_actors(self) -> Iterator[records.ActorRecord]:
        kv = KeyValueStore()
        usage: dict[str, tuple[int, int | None]] = {}
        for report in kv.read("usage").values():
            usage |= msgspec.msgpack.decode(report, type=Usage).actors
        dead = gcs_pb2.ActorTableData.DEAD
        reasons = kv.read(
            "kill_reason", [a.actor_id.hex() for a in self._actors if a.state == dead]
        )
        for actor in sorted(
            self._actors, key=lambda a: (a.state == dead, -a.end_time, a.start_time)
        ):
            actor_id, cause = actor.actor_id.hex(), actor.death_cause
            state = gcs_pb2.ActorTableData.ActorState.Name(actor.state)
            why = reasons[actor_id].decode() if actor_id in reasons else outcomes.death_cause(cause)
            used, limit = usage.get(actor_id, (None, None)) if state == "ALIVE" else (None, None)
            yield records.ActorRecord(
                actor_id=actor_id,
                class_name=actor.class_name,
                state="PENDING_CREATION" if state == "DEPENDENCIES_UNREADY" else state,
                job_id=actor.job_id.hex(),
                name=actor.name or None,
                namespace=actor.ray_namespace,
                resources=requested(actor.required_resources),
                node_id=actor.node_id.hex() or None,
                pid=actor.pid or None,
                restarts=actor.num_restarts,
                death_cause=why,
                memory_bytes=used,
                max_memory_bytes=limit,
                failed=state == "DEAD" and (actor_id in reasons or outcomes.is_failure(cause)),
                started_at=actor.start_time / 1000 or None,
                ended_at=actor.end_time / 1000 or None,
            )

    def groups(self) -> list[records.GroupRecord]:
        rows = map(group_record, ray.util.placement_group_table().values())
        return sorted(rows, key=lambda group: group.state == "REMOVED")

    def objects(self) -> Iterator[records.ReferenceRecord]:
        for node_id, stats in self._node_stats.items():
            for process in stats.core_workers_stats:
                holder = "driver" if process.worker_type == common_pb2.DRIVER else "worker"
                for ref in process.object_refs:
                    yield from reference_records(ref, holder, process.pid, node_id)

    def demand(self) -> Iterator[records.DemandRecord]:
        totals = [own(node["Resources"]) for node in self._nodes if node["Alive"]]

        def fits(bundle: dict[str, float]) -> bool:
            return any(all(t.get(k, 0) >= v for k, v in bundle.items()) for t in totals)

        usage = gcs_pb2.ResourceUsageBatchData.FromString(self._tables.get_all_resource_usage())
        for load in usage.resource_load_by_shape.resource_demands:
            queued = load.num_ready_requests_queued + load.num_infeasible_requests_queued
            if count := queued + load.backlog_size:
                shape = requested(load.shape)
                yield records.DemandRecord(
                    "task", [shape], count, fits(shape), _lacks_only_memory(shape)
                )
        for group in self.groups():
            if group.state in ("PENDING", "RESCHEDULING"):
                yield records.DemandRecord("group", group.bundles, 1, all(map(fits, group.bundles)))

    @functools.cached_property
    def _failed_items(self) -> list[records.TaskRecord]:
        return maps.failed_items()

    @functools.cached_property
    def _timeline(self) -> Timeline:
        timeline = Timeline()
        ended = [task for task in reversed(self.history()) if task.pid and task.ended_at]
        for failed in (False, True):
            timeline.add(
                (t for t in ended if (t.state == "FAILED" and not t.cancelled) == failed), failed
            )
        return timeline

    def timeline(self) -> list[records.SpanRecord]:
        return self._timeline.spans(lambda task: task.task_id)

    def slowest(self) -> list[records.TaskRecord]:
        return self._timeline.slowest()

    def maps(self) -> list[records.MapRecord]:
        found = maps.read()
        jobs = {job.job_id.hex() for job in self._jobs if not job.is_dead} if found else ()
        return running_first(found, lambda record: record.job_id in jobs)

    def profiles(self) -> Iterator[records.ProfileRecord]:
        for _, note in sorted(KeyValueStore().read("profile").items(), reverse=True):
            yield msgspec.msgpack.decode(note, type=records.ProfileRecord)

    def training(self) -> Iterator[records.TrainingRecord]:
        jobs = {client.job_id for client in self.clients()}
        for _, note in sorted(KeyValueStore().read("training").items(), reverse=True):
            record = msgspec.msgpack.decode(note, type=records.TrainingRecord)
            yield records.mark_if_lost(record, jobs)

    def events(self) -> list[records.EventRecord]:
        dead_jobs = {job.job_id.hex(): job.end_time / 1000 for job in self._jobs if job.is_dead}
        found = *events(self._nodes, self._actor_records), *endings.program_ends(dead_jobs)
        return sorted(found, key=lambda event: -event.at)

    def logs(self) -> list[records.LogRecord]:
        return self._logs.newest_first() if self._logs else []

    def add_output(self, taken: Snapshot) -> None:
        for section in _OF_TASKS:
            setattr(taken, section, [self._table.with_output(t) for t in getattr(taken, section)])
        by_process: dict[tuple[str | None, int | None], list[str]] = {}
        for line in reversed(self.logs() if taken.actors else []):
            by_process.setdefault((line.node_id, line.pid), []).append(line.text)
        for place, actor in enumerate(taken.actors):
            if lines := by_process.get((actor.node_id, actor.pid)):
                last = lines[-records.MAX_OUTPUT_LINES :]
                taken.actors[place] = replace(actor, output=last, is_output_cut=last != lines)
