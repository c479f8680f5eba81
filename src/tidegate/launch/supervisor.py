"""Runs one submitted job, keeps its record, and stops it when it is cancelled or out of time."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from tidegate import _progress_marks
from tidegate.compat import _finder
from tidegate.debugging.wording import describe_exit
from tidegate.launch import children, hosts, records, requeuing, sharing, slurm, states
from tidegate.launch.cluster import LAUNCHED, Cluster
from tidegate.launch.notices import say
from tidegate.launch.program import Program
from tidegate.launch.progress import Meter
from tidegate.launch.records import Folder, StateName

_POLL_S, _SAVE_EVERY_S, _SAVE_AT_LEAST_EVERY_S = 0.2, 1.0, 30.0
_GRACE_S = 10.0
_MIN_MARGIN_S, _MAX_MARGIN_S, _MARGIN_SHARE = 12.0, 120.0, 0.05
"""How long before Slurm's limit the program is interrupted. It gets half of that to end."""

_Cause = Literal["cancel", "time", "signal"]


class Supervisor:
    def __init__(self, folder: Folder) -> None:
        self._folder, self._job, self._state = folder, folder.job(), folder.state()
        self._arguments = list(map(os.fsdecode, self._job.arguments))
        self._slurm_id = None if self._job.sbatch is None else os.environ["SLURM_JOB_ID"]
        self._marks = folder.path / "progress"
        self._cluster: Cluster | None = None
        self._stop_at, self._margin_s, self._saved_at = math.inf, 0.0, 0.0

    def run(self) -> int:
        signal.pthread_sigmask(signal.SIG_BLOCK, children.FORWARDED)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # `&` has it ignored.
        state = self._state
        if state.name == "RUNNING":  # The last run was killed with its node.
            requeuing.note_run(state, marks := self._take_marks())
            if objection := requeuing.objection(state, marks, is_out_of_time=False):
                return self._end("FAILED", f"Slurm has started it again. {objection}")
        if self._folder.cancel.exists():
            return self._end("CANCELLED")
        state.name, state.reason, state.runs = "RUNNING", "", state.runs + 1
        state.address, state.progress, state.exit_status, state.ended_at = "", None, None, None
        state.started_at = state.started_at or time.time()
        state.host = (self._slurm_id and slurm.this_node()) or socket.gethostname()
        state.python, state.temporary_folder = sys.executable, tempfile.gettempdir()
        self._save()
        try:
            self._look_at_limit()
            with self._environment() as environment:
                status, cause = self._run_program(environment)
        except (OSError, ValueError, ImportError) as error:
            for line in str(error).splitlines():
                say(line)
            return self._after(1, "signal" if signal.sigpending() else None, str(error))
        return self._after(status, cause, f"The program {describe_exit(status)}.")

    @contextlib.contextmanager
    def _environment(self) -> Iterator[dict[str, str]]:
        job, state = self._job, self._state
        os.environ.setdefault("PYTHONUNBUFFERED", "1")
        os.environ[_progress_marks.VARIABLE] = str(self._marks)
        if job.engine == "embedded":
            with sharing.shared_cluster() as state.address:
                joining = {
                    "TIDEGATE_ADDRESS": state.address,
                    "_TIDEGATE_PRIORITY": str(job.priority),
                }
                yield {
                    **os.environ,
                    **_finder.environment("embedded"),
                    **joining,
                    LAUNCHED: state.address,
                }
            return
        if self._slurm_id:
            found = hosts.of_allocation(job.python)
        else:
            found = hosts.by_ssh(job.hosts, job.python)
        with Cluster(found, self._arguments) as self._cluster:
            try:
                records.write_privately(self._folder.token, self._cluster.token.encode())
                state.address = self._cluster.address
                os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=self._cluster.token)
                yield self._cluster.environment()
            finally:
                self._folder.token.unlink(missing_ok=True)

    def _run_program(self, environment: dict[str, str]) -> tuple[int, _Cause | None]:
        program = Program([sys.executable, *self._arguments], environment)
        if self._cluster is not None:
            self._cluster.on_loss_of_head = program.kill
        meter = Meter(self._job.engine, self._state.address, program.process.pid)
        self._save()
        cause: _Cause | None = None
        kill_at = math.inf
        while (status := program.process.poll()) is None:
            time.sleep(_POLL_S)  # `sigtimedwait` makes a signal up if SIGSTOP outlasts its timeout.
            got = signal.sigtimedwait(children.FORWARDED, 0)
            if got and got.si_signo in (signal.SIGUSR1, signal.SIGUSR2):
                program.process.send_signal(got.si_signo)
            elif cause is None and (cause := "signal" if got else self._cause_to_stop()):
                program.process.send_signal(signal.SIGINT)
                kill_at = time.monotonic() + (self._margin_s / 2 if cause == "time" else _GRACE_S)
            if time.monotonic() > kill_at:
                program.kill()
            is_news = meter.latest != self._state.progress
            gap_s = _SAVE_EVERY_S if is_news else _SAVE_AT_LEAST_EVERY_S
            if time.monotonic() > self._saved_at + gap_s:
                self._state.progress = meter.latest
                self._save()
        return status, cause or ("signal" if status and signal.sigpending() else None)

    def _cause_to_stop(self) -> _Cause | None:
        if self._folder.cancel.exists():
            return "cancel"
        if time.monotonic() > self._stop_at:
            with contextlib.suppress(OSError):
                self._look_at_limit()  # It may have been raised.
            if time.monotonic() > self._stop_at - 2:
                say("Slurm's time limit is near, so the program is interrupted.")
                return "time"
        return None

    def _look_at_limit(self) -> None:
        if self._slurm_id:
            facts = slurm.facts(self._slurm_id)
            self._margin_s = min(max(_MIN_MARGIN_S, _MARGIN_SHARE * facts.limit_s), _MAX_MARGIN_S)
            self._stop_at = time.monotonic() + facts.left_s - self._margin_s

    def _after(self, status: int, cause: _Cause | None, how: str) -> int:
        self._state.exit_status = status if status >= 0 else 128 - status
        if cause is None and not status:
            return self._end("FINISHED")
        if self._folder.cancel.exists():
            return self._end("CANCELLED")
        if cause == "time":
            return self._requeue("It reached Slurm's time limit.", is_out_of_time=True)
        if self._slurm_id:  # Slurm signals all processes at once, so the program may end first.
            with contextlib.suppress(OSError):
                facts = slurm.facts(self._slurm_id)
                if facts.restarts > int(os.environ.get("SLURM_RESTART_COUNT") or 0):
                    return self._requeue("Slurm has stopped it.", is_queued=True)
                if facts.is_preempted:
                    return self._requeue("It was preempted.")
                if facts.state == "TIMEOUT" or facts.left_s <= 0:
                    return self._requeue("It reached Slurm's time limit.", is_out_of_time=True)
                cause = cause if facts.state == "RUNNING" else "signal"
        if cause == "signal":
            return self._end("CANCELLED", "It was stopped from outside.")
        return self._end("FAILED", how)

    def _requeue(self, why: str, is_out_of_time: bool = False, is_queued: bool = False) -> int:
        assert self._slurm_id is not None
        state, marks = self._state, self._take_marks()
        requeuing.note_run(state, marks)
        state.exit_status = None
        objection = requeuing.objection(state, marks, is_out_of_time)
        try:
            if objection is None:
                state.name, state.reason, state.address = "QUEUED", why, ""
                self._save()
                say(f"{why} It is queued again.")
                if not is_queued:
                    slurm.call("scontrol", "requeue", self._slurm_id)
                return 0
            if is_queued:
                slurm.call("scancel", self._slurm_id)
        except OSError as error:
            objection = objection or str(error)
        reason = f"{why} It is not queued again. {objection}"
        say(reason)
        return self._end("TIMEOUT" if is_out_of_time else "FAILED", reason)

    def _take_marks(self) -> requeuing.Marks:
        os.listdir(self._folder.path)  # Other nodes may have made them.
        paths = [self._marks.with_suffix(suffix) for suffix in ("", ".kept", ".resumed")]
        marks = requeuing.Marks(*(path.exists() for path in paths))
        for path in (*paths, self._marks.with_suffix(".count")):
            path.unlink(missing_ok=True)
        return marks

    def _end(self, name: StateName, reason: str = "") -> int:
        state = self._state
        state.name, state.reason, state.address, state.ended_at = name, reason, "", time.time()
        state.exit_status = states.exit_status(state)
        self._save()
        return state.exit_status

    def _save(self) -> None:
        self._state.seen_at, self._saved_at = time.time(), time.monotonic()
        with contextlib.suppress(OSError):  # A full disk, or a deleted record, stops no work.
            self._folder.save(self._state)


if __name__ == "__main__":
    ending = Supervisor(Folder(Path(sys.argv[1]))).run()
    os._exit(ending)  # The meter's thread may be inside a call to a cluster that has gone.
