"""The records of tasks, actor calls and actors, for one snapshot."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from itertools import chain

from msgspec.structs import replace

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.history import History
from tidegate.embedded.ledger.base.ids import Ids
from tidegate.embedded.ledger.base.job_output import Journal
from tidegate.embedded.ledger.base.runs import Run
from tidegate.embedded.ledger.base.task_log import TaskLog
from tidegate.embedded.ledger.model import Task, Worker
from tidegate.embedded.ledger.states import TaskState
from tidegate.embedded.ledger.views.surveys import Survey
from tidegate.embedded.ledger.work.actors import Actors
from tidegate.embedded.ledger.work.calls import ActorUse, Calls
from tidegate.embedded.ledger.work.tasks import Tasks
from tidegate.embedded.ledger.workers.processes import Workers, started_tasks
from tidegate.engine.records import MAX_OUTPUT_LINES, ActorRecord, SpanRecord, TaskRecord
from tidegate.engine.selection import Selection, count_waiting_items, rare_first
from tidegate.engine.specs import to_amounts
from tidegate.serialization.error_text import ErrorText


def _kind_of_failure(run: Run) -> tuple[str, str | None]:
    return run.name, run.error.error_type if run.error else None


class WorkRecords:
    """Each record is chosen before it is built, since 100,000 tasks may wait."""

    def __init__(
        self,
        ids: Ids,
        history: History,
        journal: Journal,
        log: TaskLog,
        workers: Workers,
        tasks: Tasks,
        actors: Actors,
        calls: Calls,
        selection: Selection,
        survey: Survey,
    ) -> None:
        self._ids, self._history, self._journal, self._log = ids, history, journal, log
        self._workers, self._tasks, self._actors, self._calls = workers, tasks, actors, calls
        self._selection, self._survey = selection, survey
        self.failure_counts: list[tuple[str, str | None, int]] = []
        self._id = None if selection.id is None else ids.from_hex(selection.id) or -1

    def totals(self) -> dict[str, int]:
        log, calls = self._log, sum(map(len, self._calls.running.values()))
        unfinished = len(self._tasks.unfinished) + max(calls, self._survey.unanswered_count)
        return {
            "tasks": unfinished + count_waiting_items(self._journal.maps()),
            "tasks_running": len(self._running) + calls,
            "tasks_finished": log.finished_count - log.batch_count + log.items_done,
            "tasks_failed": log.failed_count,
            "tasks_cancelled": log.cancelled_count,
            "tasks_forgotten": log.count_forgotten(),
            "actors": len(self._actors.living),
            "actors_failed": self._history.failed_actor_count,
        }

    def _takes(self, state: str, name: str, *ids: int) -> bool:
        selection = self._selection
        is_meant = self._id is None or self._id in ids
        return is_meant and selection.takes_state(state) and selection.takes_name(name)

    # Unfinished

    @functools.cached_property
    def _running(self) -> dict[Task, Worker]:
        return {task: each for each in self._workers.all.values() for task in started_tasks(each)}

    @functools.cached_property
    def _running_calls(self) -> dict[int, Run]:
        return {run.id: run for runs in self._calls.running.values() for run in runs}

    def unfinished(self) -> Iterator[TaskRecord]:
        yield from self._of_tasks(self._running)
        for run in self._running_calls.values():
            if self._takes("RUNNING", run.name, run.id, run.actor, run.job):
                yield self._of_run(run, is_running=True)
        if self._selection.state in (None, "QUEUED", "WAITING_FOR_ARGUMENTS"):
            tasks = self._tasks.unfinished.values()
            yield from self._of_tasks(task for task in tasks if task not in self._running)
            yield from self._of_waiting_calls()

    def _of_tasks(self, tasks: Iterable[Task]) -> Iterator[TaskRecord]:
        to_hex, running = self._ids.hex, self._running
        for task in tasks:
            worker, name, job = (
                running.get(task),
                task.definition.spec.name,
                task.definition.scope.job,
            )
            is_waiting = task.state is TaskState.WAITING
            state = "RUNNING" if worker else "WAITING_FOR_ARGUMENTS" if is_waiting else "QUEUED"
            if self._takes(state, name, task.id, job):
                record = TaskRecord(
                    task_id=to_hex(task.id),
                    name=name,
                    state=state,  # type: ignore[arg-type]
                    job_id=to_hex(job),
                    resources=to_amounts(task.demand),
                    node_id=to_hex(worker.node.number) if worker else None,
                    pid=worker.pid if worker else None,
                    started_at=worker.progress_at if worker else None,
                    attempts=task.attempts + (worker is not None),
                    submitted_at=task.submitted_at,
                    is_batch=task.definition.spec.is_batch,
                )
                yield self._with_details(record, task.id, task.error)

    def _of_waiting_calls(self) -> Iterator[TaskRecord]:
        unanswered, to_hex = self._survey.unanswered, self._ids.hex
        answered = self._log.ids_of_calls() if unanswered else set()
        for job, call in unanswered:
            before = self._log.failure(call.id)
            has_ended = before.attempts >= call.attempt if before else call.id in answered
            if has_ended or call.id in self._running_calls:  # Its caller has yet to hear.
                continue
            state = "WAITING_FOR_ARGUMENTS" if call.lacks_argument else "QUEUED"
            if self._takes(state, call.name, call.id, call.actor, job):
                record = TaskRecord(
                    task_id=to_hex(call.id),
                    name=call.name,
                    state=state,  # type: ignore[arg-type]
                    job_id=to_hex(job),
                    actor_id=to_hex(call.actor),
                    attempts=call.attempt - 1,
                )
                yield self._with_details(record, call.id, before.error if before else None)

    # Ended

    def history(self) -> Iterator[TaskRecord]:
        return self._of_ended(self._log.ended())

    def failures(self) -> Iterator[TaskRecord]:
        runs, self.failure_counts = rare_first(self._log.failures(), _kind_of_failure)
        return self._of_ended(runs)

    def slowest(self) -> Iterator[TaskRecord]:
        return self._of_ended(self._log.chart().slowest())

    def timeline(self) -> list[SpanRecord]:
        return self._log.chart().spans(lambda run: self._ids.hex(run.id))

    def _of_ended(self, runs: Iterable[Run]) -> Iterator[TaskRecord]:
        """A task that has run again, or is to, has only its newest record."""
        seen = set(self._running_calls)
        for _, call in self._survey.unanswered:
            if (before := self._log.failure(call.id)) and before.attempts < call.attempt:
                seen.add(call.id)
        for run in runs:
            if run.id not in seen and run.id not in self._tasks.unfinished:
                seen.add(run.id)
                state = "CANCELLED" if run.cancelled else "FAILED" if run.failed else "FINISHED"
                is_wanted = self._selection.takes_task(state, run.is_batch)
                if is_wanted and self._takes(state, run.name, run.id, run.actor, run.job):
                    yield self._of_run(run)

    def _of_run(self, run: Run, is_running: bool = False) -> TaskRecord:
        to_hex, started_at = self._ids.hex, run.started_at
        record = TaskRecord(
            task_id=to_hex(run.id),
            name=run.name,
            state="RUNNING" if is_running else "FAILED" if run.failed else "FINISHED",
            job_id=to_hex(run.job),
            node_id=to_hex(run.node) if run.node else None,
            pid=run.pid or None,
            started_at=started_at,
            duration_s=None if is_running or not started_at else max(0, run.ended_at - started_at),
            actor_id=to_hex(run.actor) if run.actor else None,
            attempts=run.attempts,
            submitted_at=run.submitted_at,
            ended_at=None if is_running else run.ended_at,
            peak_memory_bytes=run.peak_bytes or None,
            cancelled=run.cancelled,
            item_index=run.item[0],
            item=run.item[1],
            is_batch=run.is_batch,
        )
        before = self._log.failure(run.id) if is_running else run
        return self._with_details(record, run.id, before.error if before else None)

    # Actors

    def actors(self) -> Iterator[ActorRecord]:
        actors, history = self._actors, self._history
        living = actors.living.values()
        if self._id is not None:
            living = [a for a in living if self._id in (a.id, a.scope.job)]  # type: ignore[assignment]
        records = chain(
            (actors.record(actor, self._survey.usage) for actor in living),
            reversed(history.failed_actors),
            reversed(history.ended_actors),
        )
        for record in filter(self._selection.takes, records):
            actor = self._ids.from_hex(record.actor_id)
            use = self._calls.uses.get(actor) or ActorUse()
            lines, is_cut = self._output_of(actor, record.started_at)
            yield replace(
                record,
                last_call=use.last_call,
                last_call_at=use.last_call_at,
                peak_memory_bytes=use.peak_bytes or None,
                output=lines,
                is_output_cut=is_cut,
            )

    # Details

    def _with_details(self, record: TaskRecord, task: int, error: ErrorText | None) -> TaskRecord:
        if error is not None:
            traceback = None if self._selection.is_brief else error.traceback
            record = replace(
                record, error_type=error.error_type, error=error.summary, traceback=traceback
            )
        lines, is_cut = self._output_of(task, record.started_at)
        return replace(record, output=lines, is_output_cut=is_cut) if lines or is_cut else record

    @functools.cached_property
    def _outputs(self) -> dict[int, list[wire.Output]]:
        return self._journal.by_source()

    def _output_of(self, source: int, started_at: float | None) -> tuple[list[str], bool]:
        if self._selection.is_brief:
            return [], False
        failure = self._log.failure(source)
        lines = list(failure.output or ()) if failure else []
        for output in self._outputs.get(source, ()):
            lines += output.lines
        is_cut = started_at is not None and self._log.output_dropped_until >= started_at
        is_cut = failure.lacks_output if failure else is_cut
        return lines[-MAX_OUTPUT_LINES:], is_cut or len(lines) > MAX_OUTPUT_LINES
