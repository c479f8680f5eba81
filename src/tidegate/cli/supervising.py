"""Runs a program as a child and watches its clusters, so that even a kill leaves a report."""

from __future__ import annotations

import functools
import os
import secrets
import signal
import socket
import subprocess
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from tidegate._os import descriptors, processes
from tidegate.api import announcing
from tidegate.cli.flame_graph import FlameGraph
from tidegate.debugging.wording import describe_exit
from tidegate.launch import children
from tidegate.launch.notices import say
from tidegate.observe import relay, report
from tidegate.observe.cluster_view import ClusterView
from tidegate.observe.sampler import MAX_ENDED

_READ_TIMEOUT_S = 5.0


def supervise(
    command: Sequence[str],
    environment: Mapping[str, str],
    path: Path | None,
    graph: FlameGraph | None,
) -> NoReturn:
    """End as the program does, by the same status or signal. `path` is the report's."""
    name = f"tidegate-report-{secrets.token_hex(16)}"
    listener = socket.create_server(f"\0{name}", family=socket.AF_UNIX)
    hook = os.path.join(os.path.dirname(report.__file__), "_path")
    search_path = os.pathsep.join(filter(None, (hook, environment.get("PYTHONPATH"))))
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, children.FORWARDED)
    child = subprocess.Popen(
        command,
        env={**environment, announcing.VARIABLE: name, "PYTHONPATH": search_path},
        close_fds=False,
        preexec_fn=functools.partial(_prepare_child, os.getpid(), mask),
    )
    threading.Thread(target=children.forward_signals, args=(child,), daemon=True).start()
    threading.Thread(target=_stop_at_exit, args=(child, listener), daemon=True).start()
    views, last_words = _watch_announced(listener, child.pid, path is not None, graph)
    status = child.wait()
    for view in views:
        view.take_whole()
    outcome = report.Outcome(f"The program {describe_exit(status)}.", status != 0)
    try:
        if path is not None:
            report.write(path, views[::-1], outcome.over(last_words if status else None))
            say(f"The report is in {path}")
    except OSError as error:
        say(str(error))
        status = status or 1
    if graph is not None and not graph.finish():
        status = status or 1
    for view in views:
        view.close()
    children.end_with(status)


def _prepare_child(parent_pid: int, mask: set[int]) -> None:
    processes.die_with_parent(parent_pid)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _stop_at_exit(child: subprocess.Popen[bytes], listener: socket.socket) -> None:
    child.wait()
    listener.shutdown(socket.SHUT_RDWR)


def _watch_announced(
    listener: socket.socket, pid: int, has_report: bool, graph: FlameGraph | None
) -> tuple[list[ClusterView], str | None]:
    """Return when the program has ended, with its last error. It waits here after each message."""
    views: list[ClusterView] = []
    last_words = None
    while True:
        try:
            connection, _ = listener.accept()
        except OSError:
            return views, last_words
        with connection, connection.makefile("rb") as message:
            sender, user = descriptors.peer_of(connection)[:2]
            if user != os.geteuid():
                continue
            try:
                connection.settimeout(_READ_TIMEOUT_S)
                what, engine, address, text = message.read().decode().split(" ", 3)
                view = next((v for v in views if v.address == address and not v.has_ended), None)
                if what == "init" and graph is not None:
                    graph.start(pid)
                if what == "init" and view is None and has_report:
                    views.append(ClusterView(relay.watch(engine, address)))
                    views[-1].start()
                elif what == "exit":
                    last_words = text
                elif what == "look" and view is not None:
                    view.look()
                elif what == "end" and view is not None and sender == pid:
                    view.end_with(pid, text)
            except Exception as error:  # The program runs on all the same.
                say(f"The report will lack a cluster, which could not be watched: {error}")
        forgotten = [view for view in views if view.has_ended][:-MAX_ENDED]
        views = [view for view in views if view not in forgotten]
