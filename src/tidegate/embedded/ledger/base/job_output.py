"""What jobs have printed and how their maps and training go, for those who look in later."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator

from tidegate.embedded import wire
from tidegate.embedded.ledger.base.clock import Clock
from tidegate.embedded.ledger.base.ids import Ids
from tidegate.embedded.ledger.base.runs import Run
from tidegate.embedded.ledger.base.task_log import TaskLog
from tidegate.embedded.ledger.model import Client
from tidegate.engine.records import (
    MAX_MAPS,
    MAX_PROFILES,
    MAX_TRAINING_JOBS,
    LogRecord,
    MapRecord,
    ProfileRecord,
    TrainingRecord,
    mark_if_lost,
)
from tidegate.engine.selection import running_first
from tidegate.serialization.error_text import ErrorText

_MAX_LINES, _MAX_CHARACTERS = 10_000, 4_000_000


class Journal:
    def __init__(self, ids: Ids, clock: Clock, log: TaskLog) -> None:
        self._ids, self._clock, self._log = ids, clock, log
        self.lines_seen = 0
        self._output: deque[tuple[float, int, int, int, wire.Output]] = deque()
        """With its time, job, node and actor."""
        self._lines = self._characters = 0
        self._training: dict[str, TrainingRecord] = {}
        self.profiles: dict[str, ProfileRecord] = {}
        self._maps: dict[str, tuple[MapRecord, Client]] = {}
        """With who told of each, in the order of their last news."""

    def keep_output(self, job: int, node: int, actor: int, output: wire.Output) -> None:
        self._output.append((self._clock.now, job, node, actor, output))
        self.lines_seen += len(output.lines)
        self._count(output, 1)
        while len(self._output) > 1 and (
            self._lines > _MAX_LINES or self._characters > _MAX_CHARACTERS
        ):
            at, _, _, _, dropped = self._output.popleft()
            self._count(dropped, -1)
            self._log.rescue_output(at, dropped)

    def _count(self, output: wire.Output, sign: int) -> None:
        self._lines += sign * (len(output.lines) or 1)
        self._characters += sign * sum(map(len, output.lines))

    def logs(self) -> Iterator[LogRecord]:
        number, to_hex = self.lines_seen, self._ids.hex
        for at, job, node, actor, output in reversed(self._output):
            source = to_hex(job), to_hex(node), output.pid, output.label, output.is_stderr
            ids = to_hex(output.task) if output.task else None, to_hex(actor) if actor else None
            for line in reversed(output.lines):
                yield LogRecord(number, at, *source, line, *ids)
                number -= 1

    def by_source(self) -> dict[int, list[wire.Output]]:
        """Return the output of each task, call and actor, oldest first."""
        found: dict[int, list[wire.Output]] = {}
        for _, _, _, actor, output in self._output:
            for source in filter(None, (output.task, actor)):
                found.setdefault(source, []).append(output)
        return found

    def on_maps(self, client: Client, message: wire.Maps) -> None:
        news, number, now = message.news, self._ids.from_hex, self._clock.now
        for record in news.maps:
            self._maps.pop(record.map_id, None)
            self._maps[record.map_id] = record, client
            if len(self._maps) > MAX_MAPS:
                del self._maps[next(iter(self._maps))]
        failures = [
            Run(
                *(number(each.task_id), each.name, number(each.job_id), each.attempts, None, now),
                pid=each.pid or 0,
                error=ErrorText(each.error_type or "", each.error or "", each.traceback or ""),
                failed=True,
                item=(each.item_index, each.item),
            )
            for each in news.failures
        ]
        self._log.add_items(failures, news.done, news.failed)

    def maps(self) -> list[MapRecord]:
        records = (record for record, _ in self._maps.values())
        return running_first(records, lambda record: self._maps[record.map_id][1].connected)

    def on_profile(self, _: Client, message: wire.Profile) -> None:
        job_id = message.news.job_id
        self.profiles.setdefault(job_id, ProfileRecord(job_id)).add(message.news)
        if len(self.profiles) > MAX_PROFILES:
            del self.profiles[next(iter(self.profiles))]

    def on_training(self, _: Client, news: wire.Training) -> None:
        self._training[news.record.run_id] = news.record
        if len(self._training) > MAX_TRAINING_JOBS:
            del self._training[next(iter(self._training))]

    def training(self, live_jobs: Iterable[int]) -> Iterator[TrainingRecord]:
        jobs = set(map(self._ids.hex, live_jobs))
        return (mark_if_lost(record, jobs) for record in reversed(self._training.values()))
