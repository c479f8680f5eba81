"""Runs attempts with whichever workers there are, until the rounds are done."""

from __future__ import annotations

import pickle
import signal
import warnings
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import tidegate
from tidegate.debugging.wording import describe_exit
from tidegate.exceptions import RayError, TidegateWarning
from tidegate.serialization.errors import unpack_error
from tidegate.train._elastic.attempt import TRAIN, Attempt
from tidegate.train._elastic.peers import LOOPBACK
from tidegate.train._elastic.pool import Member, Plan, Policy, WorkerPool
from tidegate.train._elastic.progress import Progress
from tidegate.train._result import Report, TrainingError

_GATHER_S = 0.5
"""At the start, workers get this long to be placed before others take on their shards."""
_PAUSE_S = 1.0
_SUSPECT_S = 1.0
"""When a collective breaks, the death behind it gets this long to show."""
_WARN_AFTER_S = 15.0


@dataclass
class Rules:
    min_workers: int
    max_restarts: int
    missing_workers: Policy
    freeze_timeout_s: float


@dataclass
class _Run:
    """One attempt. It is over when each of `active` has confirmed its abort, or has died."""

    number: int
    plan: Plan
    active: list[Member]
    met: dict[Member, Any] = field(default_factory=dict)
    rounds: dict[int, dict[Member, Any]] = field(default_factory=lambda: defaultdict(dict))
    resting: set[Member] = field(default_factory=set)
    ended: bool = False
    pausing: bool = False
    aborting: bool = False
    abort_at: float | None = None
    trouble: tuple[Member, str] | None = None
    """A failure that some other worker's death may yet explain."""

    def rank(self, member: Member) -> int:
        return list(self.plan).index(member)


class Coordinator:
    def __init__(self, pool: WorkerPool, progress: Progress, rules: Rules) -> None:
        self._pool, self._progress, self._rules = pool, progress, rules
        self._now = pool.clock.now
        self._run: _Run | None = None
        self._attempts = self._restarts = 0
        self._last_members: set[Member] = set()
        self._waiting_since: float | None = None
        self._warned = self._has_gathered = False

    def train(self) -> None:
        while self._run is not None or not self._progress.finished:
            self._listen()
            if self._run is not None:
                self._steer(self._run)
            if self._run is None and not self._progress.finished:
                self._start_if_possible()

    # Starting

    def _start_if_possible(self) -> None:
        pool, now = self._pool, self._now()
        ready = pool.ready()
        if not self._attempts:
            pool.start_replacements()  # They are waited for, like the rest.
            if self._are_due([member for member in pool.members if member not in ready]):
                return
        if (plan := self._plan()) is None:
            pool.start_replacements()
            self._note_waiting(len(ready), now)
        elif pool.is_in_place(plan):
            self._start(plan)
        else:
            self._progress.model_so_far()  # It is joined while they load.

    def _plan(self) -> Plan | None:
        has_enough = len(self._pool.ready()) >= self._rules.min_workers
        return self._pool.plan(self._rules.missing_workers) if has_enough else None

    def _are_due(self, missing: list[Member]) -> bool:
        """Say whether the first attempt should wait for any of these."""
        if missing and not self._has_gathered:
            if self._now() < self._pool.created_at + _GATHER_S:
                return True
            self._has_gathered = True
            self._pool.find_placed()
        return any(member.heard_at for member in missing)

    def _note_waiting(self, ready: int, now: float) -> None:
        rules = self._rules
        why = "they lack the memory for more shards"
        if ready < rules.min_workers:
            why = f"min_workers is {rules.min_workers}"
        elif rules.missing_workers == "wait":
            why = "missing_workers is 'wait'"
        text = f"Training waits, with {ready} of {len(self._pool.members)} workers ready: {why}."
        if self._waiting_since is None:
            self._waiting_since = now
            self._progress.event("waiting", text)
        elif not self._warned and now > self._waiting_since + _WARN_AFTER_S:
            self._warned = True
            warnings.warn(f"{text} Free resources, or add a node.", TidegateWarning, stacklevel=4)

    def _start(self, plan: Plan) -> None:
        pool, progress = self._pool, self._progress
        for member in plan:
            if self._attempts and member not in self._last_members:
                verb = "is back" if member.is_replacement else "has joined"
                progress.event(
                    "return", f"Worker {member.slot} {verb}: {len(plan)} now train.", member.slot
                )
        if absent := [str(member.slot) for member in pool.members if member not in plan]:
            verb = "skip" if self._rules.missing_workers == "skip_rows" else "take over"
            text = f"The others ({len(plan)}) {verb} the rows of worker {', '.join(absent)}."
            progress.event("hand-over", text)
        self._attempts += 1
        self._last_members, self._waiting_since = set(plan), None
        run = self._run = _Run(self._attempts, plan, list(plan))
        holdings = [
            sum(any(name == TRAIN for name, _ in keys) for keys in member.groups.values())
            for member in plan
        ]
        model = progress.model_so_far()
        is_on_one_machine = len({member.host for member in plan}) == 1
        for rank, member in enumerate(plan):
            host = LOOPBACK if is_on_one_machine else member.host
            place = rank, member.slot, host, list(member.groups), holdings
            member.order(
                "train", Attempt(run.number, *place, progress.done, model, pool.threads_in(plan))
            )

    # Listening

    def _listen(self) -> None:
        if members := self._pool.started():
            tidegate.wait([member.news for member in members], timeout=0.05)
        for member in members:
            while member in self._pool.members and member.news.next_ready():
                try:
                    batch = tidegate.get(next(member.news))
                except RayError as error:
                    self._on_death(member, str(error), "max_memory" in str(error))
                    break
                for kind, *details in batch:
                    if member in self._pool.members:
                        self._hear(member, kind, details)
        limit_s = self._rules.freeze_timeout_s
        for member in [member for member in self._pool.members if member.groups]:
            # A holder that is still starting gets far longer: it may be loading from a slow disk.
            silent_s = self._now() - (member.heard_at or self._now())
            if (
                silent_s > (limit_s if member.idle_bytes else 60 + limit_s)
                and not member.news.next_ready()
            ):
                self._on_death(member, f"It was silent for {limit_s:g} s.")

    def _hear(self, member: Member, kind: str, details: list[Any]) -> None:
        member.heard_at, run = self._now(), self._run
        if kind == "hello":
            member.host, member.pid = details
        elif kind == "loaded":
            self._pool.on_loaded(member, *details)
        elif kind == "unreadable":
            raise ValueError(details[0])
        elif kind == "reports":
            self._keep_reports(self._progress.done, None, member, details[0])
        elif kind == "failed":
            raise unpack_error(details[0])
        elif kind == "lost":
            self._on_death(member, f"The process with its shards {describe_exit(details[0])}.")
        elif kind != "heartbeat" and run is not None and details[0] == run.number:
            self._hear_of_run(run, member, kind, details[1:])

    def _hear_of_run(self, run: _Run, member: Member, kind: str, details: list[Any]) -> None:
        if kind == "round":
            run.rounds[details[0]][member] = details[1:]
            self._commit(run, everyone=True)
        elif kind == "met":
            run.met[member] = details[0]
            if len(run.met) == len(run.plan) and not run.aborting:
                for each in run.plan:
                    each.order("introduce", [run.met[other] for other in run.plan])
        elif kind in ("paused", "ended"):
            if kind == "ended":
                self._keep_reports(self._progress.done - 1, run, member, details[0])
                run.ended = True
            run.resting.add(member)
            self._abort_in(run, 0 if len(run.resting) == len(run.plan) else _PAUSE_S)
        elif kind == "aborted":
            run.active.remove(member)
        elif kind == "raised":
            raise unpack_error(details[0])
        elif kind == "exited" and details[0] == -signal.SIGKILL:
            self._on_death(member, f"Its training process {describe_exit(details[0])}.")
        elif not run.aborting:
            why = details[0]
            if kind == "exited":
                why = f"Its training process {describe_exit(why)}."
            run.trouble = run.trouble or (member, why)
            self._abort_in(run, _SUSPECT_S)

    def _commit(self, run: _Run, everyone: bool) -> None:
        """Take the rounds that all have reported, or at the end of an attempt, that any has."""
        progress = self._progress
        rows = sum(b - a for name, (a, b) in set().union(*run.plan.values()) if name == TRAIN)
        while not progress.finished and (by_member := run.rounds.get(progress.done)):
            if everyone and len(by_member) < len(run.plan):
                return
            del run.rounds[progress.done]
            ordered = sorted(by_member, key=run.rank)
            for member in ordered:
                self._keep_reports(progress.done, run, member, by_member[member][1])
            steps = [by_member[member][0] for member in ordered]
            stop, steered = any(s.stop for s in steps), any(s.steered for s in steps)
            progress.add(replace(steps[0], stop=stop, steered=steered), len(run.plan), rows)
            if everyone and len(run.active) == len(run.plan):
                self._pool.start_replacements()
            if progress.stopped:
                self._abort_in(run, _PAUSE_S if stop else 0)

    def _keep_reports(
        self, round_index: int, run: _Run | None, member: Member, pickled: bytes
    ) -> None:
        reports, rank = self._progress.result.reports, run.rank(member) if run else member.slot
        reports += [
            Report(round_index, rank, value, member.slot) for value in pickle.loads(pickled)
        ]

    # Ending attempts

    def _steer(self, run: _Run) -> None:
        if not run.pausing and not run.aborting and set(self._pool.ready()) - set(run.plan):
            run.pausing = True
            for member in run.active:
                member.order("pause")
        if not run.aborting and run.abort_at is not None and self._now() >= run.abort_at:
            run.aborting = True
            for member in run.active:
                member.order("abort", run.number)
        if run.active:
            return
        self._commit(run, everyone=False)
        self._run, progress = None, self._progress
        progress.stopped |= run.ended
        if run.trouble is not None and not progress.finished:
            member, why = run.trouble
            progress.event("restart", f"The collective broke at worker {member.slot}. {why}")
            self._count_restart(why)

    def _abort_in(self, run: _Run, delay_s: float) -> None:
        when = self._now() + delay_s
        run.abort_at = when if run.abort_at is None else min(run.abort_at, when)

    def _on_death(self, member: Member, why: str, out_of_memory: bool = False) -> None:
        pool, run = self._pool, self._run
        rank = f", rank {run.rank(member)}" if run is not None and member in run.plan else ""
        text = f"Worker {member.slot} (pid {member.pid}{rank}) died. {why}"
        self._progress.event("death", text, member.slot)
        if run is not None and member in run.active:
            run.active.remove(member)
            run.trouble = None
            self._abort_in(run, 0)
            self._steer(run)
        if out_of_memory and pool.has_extra_shards(member):
            pool.may_take_over = False
        elif not self._progress.finished:
            self._count_restart(why)
        pool.remove(member)
        if run is not None and member not in run.plan and not run.aborting:
            pool.start_replacements()  # The others train on, and their round may be long.
        is_ending = self._run is not None and self._run.aborting and not self._progress.finished
        if is_ending and (plan := self._plan()):
            pool.is_in_place(plan)  # The survivors can load while their attempt is being ended.

    def _count_restart(self, why: str) -> None:
        self._restarts += 1
        limit = self._rules.max_restarts
        if 0 <= limit < self._restarts:
            if self._run is not None:
                self._commit(self._run, everyone=False)
            raise TrainingError(
                f"Training stopped after {self._progress.done} rounds: failure {self._restarts} "
                f"is past max_restarts={limit}. {why} The error's `model` has those rounds.",
                self._progress.result,
            )
