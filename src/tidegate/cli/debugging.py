"""`tidegate stack` and `tidegate debug`."""

from __future__ import annotations

import codecs
import contextlib
import json
import socket
import sys
import time

import click
import msgspec

from tidegate.api.watching import watching
from tidegate.cli.finding import cluster_options, locate, where_options
from tidegate.debugging import sockets
from tidegate.launch import states
from tidegate.observe import stacks
from tidegate.observe.text import plain

_NEXT_STOP_S, _POLL_S = 0.5, 0.02


@click.command("stack")
@where_options
@click.option("--json", "as_json", is_flag=True, help="Print one JSON list.")
@click.argument("subjects", nargs=-1, metavar="[JOB] [NAME|ID|PID]...")
def stack(
    address: str | None,
    engine: str | None,
    job: str | None,
    as_json: bool,
    subjects: tuple[str, ...],
) -> None:
    """Show where each running task and each actor is in your code. The work goes on."""
    if subjects and not (address or engine or job) and states.is_running(subjects[0]):
        job, subjects = subjects[0], subjects[1:]
    with watching(*locate(address, engine, job)) as watcher:
        processes = stacks.take(watcher, subjects)
    if subjects and not processes:
        raise ValueError(
            f"No running task or actor is {' or '.join(subjects)}. Give none to see all."
        )
    if as_json:
        click.echo(json.dumps(msgspec.to_builtins(processes)))
    else:
        texts = ("\n".join(map(plain, stacks.lines(process))) for process in processes)
        click.echo("\n\n".join(texts) or "No task or actor runs.")


@click.command("debug")
@cluster_options
@click.option("--list", "only_list", is_flag=True, help="Show what waits, and attach to nothing.")
@click.argument("pid", type=int, required=False)
def debug(address: str | None, engine: str | None, only_list: bool, pid: int | None) -> None:
    """Get a pdb prompt in a task or actor that waits at a breakpoint, or after an error.

    Without PID it takes the one that has waited longest. Ctrl-D detaches, and the work goes on.
    """
    with watching(address, engine) as watcher:
        folder = watcher.debug_folder
    stops = sockets.waiting(folder)
    if only_list:
        click.echo("\n".join(plain(s.description) for s in stops.values()) or "Nothing waits.")
        return
    if (pid := _attach(folder, pid, stops)) is None:
        others = "".join(f"\n{stop.description}" for stop in stops.values())
        raise ValueError(
            f"That process does not wait for a debugger. These do:{others}"
            if others
            else "Nothing on this host waits for a debugger. Call breakpoint() in a task or an "
            "actor, or run the program with TIDEGATE_POST_MORTEM=1 (on a Ray cluster that you "
            "join, put that in the env_vars of its runtime_env)."
        )
    deadline = time.monotonic() + _NEXT_STOP_S
    while pid and time.monotonic() < deadline:  # A breakpoint in a loop comes again at once.
        time.sleep(_POLL_S)
        if (again := _attach(folder, pid, sockets.waiting(folder))) is not None:
            pid, deadline = again, time.monotonic() + _NEXT_STOP_S
    left = len(sockets.waiting(folder))
    click.echo(f"Detached. Still waiting for a debugger: {left:,}." if left else "Detached.")


def _attach(folder: str, pid: int | None, stops: dict[str, sockets.Stop]) -> int | None:
    """Return the pid after a session, 0 if the user left it, and None if there was none."""
    for name in (name for name, stop in stops.items() if pid in (None, stop.pid)):
        if greeted := sockets.connect(folder, name):
            with greeted[0] as connection:
                connection.settimeout(None)
                connection.sendall(sockets.ATTACH)
                click.echo(f"{plain(greeted[1].description)}.")
                try:
                    _converse(connection)
                except (EOFError, KeyboardInterrupt):
                    click.echo()
                    return 0
                return greeted[1].pid
    return None


def _converse(connection: socket.socket) -> None:
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  Which gives `input` its editing and history.
    decode, text = codecs.getincrementaldecoder("utf-8")("replace").decode, ""
    with contextlib.suppress(ConnectionError):
        while data := connection.recv(1 << 16):
            lines, newline, text = (text + decode(data)).rpartition("\n")
            click.echo(plain(lines, keep="\n\t") + newline, nl=False)
            if text.endswith(sockets.READING):
                command, text = _read_command(plain(text[:-1])), ""
                connection.sendall(f"{command}\n".encode(errors="replace"))


def _read_command(prompt: str) -> str:
    """As in pdb, Ctrl-C at the prompt only drops the line."""
    while True:
        try:
            return input(prompt)
        except KeyboardInterrupt:
            click.echo()
