"""Starts a Ray node without a new interpreter for each of its helper processes.

Ray starts three on each node, and each imports Ray before the node can register. The log monitor
and the agent for `runtime_env` are forked here instead, from a process that has imported it. The
third only serves Ray's dashboard, which does not run.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import runpy
import shlex
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

import ray
from ray._private import ray_constants, services
from ray._private.node import Node

_REGISTER_TIMEOUT_S, _LOOK_EVERY_S = 30.0, 0.01
_LOG_TAIL_BYTES = 1500
_ENV_AGENT, _DASHBOARD_AGENT = "--runtime_env_agent_command=", "--dashboard_agent_command="
_IDLE = 'sh -c "exec sleep 2147483647"'
"""The raylet insists on a command for each agent, and ends when that does."""


class Helper:
    """Make it before Ray has a thread. It waits to be told its command."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("fork")
        theirs, self._commands = context.Pipe(duplex=False)
        self._process = context.Process(target=_run_script, args=(theirs,))
        self._process.start()
        self.pid = self._process.pid
        theirs.close()

    def run(self, command: list[str], **variables: str) -> None:
        script = next(at for at, word in enumerate(command) if word.endswith(".py"))
        self._commands.send((command[script:], {**os.environ, **variables}))

    def poll(self) -> int | None:
        return self._process.exitcode


def _run_script(commands: Connection) -> None:
    sys.argv, environment = commands.recv()
    os.environ.update(environment)
    runpy.run_path(sys.argv[0], run_name="__main__")


class QuickNode(Node):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._log_monitor, self.env_agent = Helper(), Helper()
        self._start_process = services.start_ray_process
        services.start_ray_process = self._start
        try:
            super().__init__(*args, **kwargs)
        finally:
            services.start_ray_process = self._start_process

    def _start(self, command: list[str], process_type: str, *args: Any, **kwargs: Any) -> Any:
        if process_type == ray_constants.PROCESS_TYPE_LOG_MONITOR:
            self._log_monitor.run(command)
            fields: dict[str, Any] = dict.fromkeys(services.ProcessInfo._fields)
            return services.ProcessInfo(**fields | {"process": self._log_monitor})
        if process_type == ray_constants.PROCESS_TYPE_RAYLET:
            (agent,) = (word for word in command if word.startswith(_ENV_AGENT))
            self.env_agent.run(
                shlex.split(agent.removeprefix(_ENV_AGENT)),
                RAY_RAYLET_PID=str(os.getpid()),  # It ends when its parent is no longer this.
                RAY_enable_pipe_based_agent_to_parent_health_check="0",
            )
            command = [w for w in command if not w.startswith((_ENV_AGENT, _DASHBOARD_AGENT))]
            command += [_ENV_AGENT + _IDLE, _DASHBOARD_AGENT + _IDLE]
            _note_no_dashboard_agent(self)
        return self._start_process(command, process_type, *args, **kwargs)

    def start_ray_processes(self) -> None:
        """Return once the node has registered. Ray itself looks only every second."""
        super().start_ray_processes()
        raylet = self.all_processes[ray_constants.PROCESS_TYPE_RAYLET][0].process
        deadline = time.monotonic() + _REGISTER_TIMEOUT_S
        while time.monotonic() < deadline:
            for name, process in {"raylet": raylet, "runtime_env_agent": self.env_agent}.items():
                if process.poll() is not None:
                    raise RuntimeError(f"its {name} has ended. {self.log_tail(name)}".strip())
            nodes = self.get_gcs_client().get_all_node_info(timeout=_REGISTER_TIMEOUT_S)
            if self._node_id in (each.hex() for each in nodes):
                return
            time.sleep(_LOOK_EVERY_S)

    def log_tail(self, name: str) -> str:
        """The logs go with the node's folder."""
        path = f"{self.get_logs_dir_path()}/{name}.err"
        with contextlib.suppress(OSError), open(path, "rb") as log:
            log.seek(max(0, os.fstat(log.fileno()).st_size - _LOG_TAIL_BYTES))
            return log.read().decode(errors="replace")
        return ""


def _note_no_dashboard_agent(node: Any) -> None:
    """A newer raylet waits for that agent's ports. It has none, as in a minimal install."""
    for kind in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"):
        if name := getattr(ray._raylet, f"{kind}_PORT_NAME", None):
            ray._raylet.persist_port(node.get_session_dir_path(), node._node_id, name, -1)
