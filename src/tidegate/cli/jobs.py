"""`tidegate submit`, `jobs`, `wait` and `cancel`, and what `logs` prints of a job."""

from __future__ import annotations

import datetime
import json
import math
import os
import re
import shlex
import socket
import sys
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import click
import msgspec

from tidegate.api.summary import aligned
from tidegate.cli.run import AS_PYTHON, hosts_options, program_argument
from tidegate.engine.records import MapRecord
from tidegate.launch import control, hosts, records, states
from tidegate.observe.text import mishaps, plain, rate

_COLUMNS = ("NAME", "STATE", "PROGRESS", "LEFT", "EXIT", "SUBMITTED", "ARGUMENTS")
_TIMED_OUT = 124
_PIECE_BYTES = 1 << 16
_LINE_END = re.compile(rb"\r\n?|\n")
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
"""Ray colours the name of each worker that prints, also in a file."""


@click.command(context_settings=AS_PYTHON)
@click.option("--name", help="What the other commands call it. [the script's name]")
@hosts_options
@click.option("--sbatch", help='Queue it with Slurm, with these options: "-N4 -t 60".')
@click.option("--priority", type=click.IntRange(-(10**6), 10**6), help="Higher goes first. [0]")
@program_argument
def submit(
    name: str | None,
    host_names: str | None,
    python: str | None,
    sbatch: str | None,
    priority: int | None,
    program: tuple[str, ...],
) -> None:
    """Run a program in the background: on this machine, on hosts, or in Slurm's queue."""
    is_local = host_names is None and sbatch is None
    if host_names is not None and sbatch is not None:
        raise click.UsageError("Give either --hosts or --sbatch.")
    if python is not None and is_local:
        raise click.UsageError("--python is for other hosts. Give --hosts or --sbatch too.")
    for option, text in ("--python", python), ("--sbatch", sbatch):
        if text is not None and text.encode(errors="replace").decode() != text:
            raise click.UsageError(f"{option} has bytes that are not UTF-8. Rename what it names.")
    if priority is not None and not is_local:
        raise click.UsageError(
            "--priority orders the jobs on this machine. For Slurm, put --nice in --sbatch."
        )
    if not program[0].startswith("-") and not os.path.exists(program[0]):
        raise click.UsageError(f"There is no script {program[0]!r}.")
    script = next((word for word in program if not word.startswith("-")), "")
    stem = "job" if program[0] == "-c" else re.sub(r"\W+", "-", Path(script).stem).strip("-")
    job = records.Job(
        version=records.VERSION,
        name=(stem[:64] or "job") if name is None else name,
        arguments=list(map(os.fsencode, program)),
        submitted_at=time.time(),
        host=socket.gethostname(),
        engine="embedded" if is_local else "ray",
        hosts=[] if host_names is None else hosts.names_in(host_names),
        python=python,
        sbatch=None if sbatch is None else _words(sbatch),
        priority=priority or 0,
    )
    control.submit(job, may_rename=name is None)
    as_what = f", as Slurm's job {job.slurm_id}" if job.slurm_id else ""
    click.echo(f"Submitted {job.name}{as_what}. `tidegate logs {job.name} -f` shows its output.")


def _words(options: str) -> list[str]:
    try:
        words = shlex.split(options)
    except ValueError as error:
        raise click.UsageError(f"--sbatch cannot be split into words: {error}.") from None
    for word in words:
        if re.match(r"--(array|wrap|output|error|wait|clusters)(=|$)|-[aoeWM]|:$", word):
            raise click.UsageError(
                f"--sbatch cannot have {word}: a job is one allocation on this cluster, "
                "and `tidegate logs` has its output."
            )
    return words


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON list.")
def jobs(as_json: bool) -> None:
    """List the submitted jobs, those that have ended too."""
    rows = []
    for folder in records.folders():
        try:
            rows.append(_row(folder))
        except (OSError, ValueError) as error:
            click.echo(plain(str(error)), err=True)
    rows.sort(key=lambda row: row["submitted_at"])
    if as_json:
        click.echo(json.dumps(rows))
        return
    latest = {row["name"]: row for row in rows}
    lines = aligned([_COLUMNS, *(_cells(row, latest[row["name"]] is row) for row in rows)])
    click.echo(lines[0] if rows else "No jobs.")
    for row, line in zip(rows, lines[1:], strict=True):
        click.echo(f"{line}\n  {plain(row['reason'])}" if row["reason"] else line)


def _row(folder: records.Folder) -> dict[str, Any]:
    job, state = folder.job(), states.current(folder)
    progress = None if state.name == "FINISHED" else state.progress
    counts = progress and {"done": progress.done, "total": progress.total, "unit": progress.unit}
    return {
        "name": job.name,
        "id": folder.id,
        "arguments": list(map(os.fsdecode, job.arguments)),
        "state": state.name,
        "reason": state.reason,
        "progress": counts,
        "map": progress.map and msgspec.structs.asdict(progress.map) if progress else None,
        "time_left_s": progress.left_s if progress and state.name == "RUNNING" else None,
        "exit_status": states.exit_status(state) if state.has_ended else None,
        **{key: getattr(job, key) for key in ("submitted_at", "priority", "hosts", "slurm_id")},
        **{key: getattr(state, key) for key in ("started_at", "ended_at", "runs", "host")},
        "log": str(folder.log),
    }


def _progress(counts: dict[str, Any], of_map: dict[str, Any] | None) -> str:
    total = "" if counts["total"] is None else f"/{counts['total']:,}"
    said = f"{counts['done']:,}{total} {counts['unit']}"
    if of_map is None:
        return said
    found = MapRecord(**of_map)
    return ", ".join((f"{said} of {plain(found.name)}", *mishaps(found), rate(found.per_s)))


def _cells(row: dict[str, Any], is_latest: bool) -> list[str]:
    progress, left_s = row["progress"], row["time_left_s"]
    arguments = shlex.join(row["arguments"]).encode(errors="backslashreplace").decode()
    return [
        row["name" if is_latest else "id"],
        row["state"] + (f" (run {row['runs']})" if row["runs"] > 1 else ""),
        _progress(progress, row["map"]) if progress else "",
        "" if left_s is None else str(datetime.timedelta(seconds=math.ceil(left_s))),
        "" if row["exit_status"] is None else str(row["exit_status"]),
        time.strftime("%Y-%m-%d %H:%M", time.localtime(row["submitted_at"])),
        plain(arguments),
    ]


@click.command()
@click.option("--timeout", type=click.FloatRange(0), help="Give up after these seconds, with 124.")
@click.argument("name")
def wait(timeout: float | None, name: str) -> None:
    """Wait until a job has ended, and exit with its status."""
    state = control.wait(records.find(name), math.inf if timeout is None else timeout)
    if state.name != "FINISHED":
        click.echo(plain(f"{name} is {state.name}. {state.reason}".strip(), keep="\n"), err=True)
    sys.exit(states.exit_status(state) if state.has_ended else _TIMED_OUT)


@click.command()
@click.argument("names", nargs=-1, required=True, metavar="NAME...")
def cancel(names: tuple[str, ...]) -> None:
    """Interrupt jobs, as Ctrl-C does, and kill what is left of them ten seconds later."""
    for folder in list(map(records.find, names)):
        if (state := states.current(folder)).has_ended:
            click.echo(f"{folder.name} has ended already, as {state.name}.")
        else:
            click.echo(f"{folder.name} is {control.cancel(folder).name}.")


def print_log(name: str, as_json: bool, follow: bool, tail: int | None) -> None:
    folder = records.find(name)
    with open(folder.log, "rb") as log:
        lines = _lines(folder, log, follow)
        past = iter(lambda: next(lines), None)
        try:
            for part in (past if tail is None else deque(past, tail), lines):
                for line in (_COLOURS.sub("", line) for line in part if line is not None):
                    click.echo(json.dumps({"text": line}) if as_json else plain(line, keep="\t"))
        except KeyboardInterrupt:
            sys.exit(0)


def _lines(folder: records.Folder, log: BinaryIO, follow: bool) -> Iterator[str | None]:
    """Yield None whenever the end has been reached. A write may end anywhere, even in a CRLF."""
    begun, was_return = bytearray(), False
    while True:
        is_last = not follow or states.current(folder).has_ended
        os.close(os.open(folder.log, os.O_RDONLY))  # NFS looks for new data when a file is opened.
        while piece := log.read(_PIECE_BYTES):
            *whole, rest = _LINE_END.split(piece.removeprefix(b"\n") if was_return else piece)
            was_return = piece.endswith(b"\r")
            for line in whole:
                yield (begun + line).decode(errors="replace")
                begun.clear()
            begun += rest
        yield from [begun.decode(errors="replace")] if is_last and begun else []
        yield None
        if is_last:
            return
        time.sleep(0.2)
