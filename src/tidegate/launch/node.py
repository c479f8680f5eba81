"""Starts one Ray node as `ray start` would, with free ports and only the servers that we use."""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import socket
import subprocess
from collections.abc import Callable
from typing import Any

from tidegate._os import cgroups, gpus
from tidegate._sizes import MIB
from tidegate.compat import _finder
from tidegate.launch import joining, messages, modules, slurm

_REACH_TIMEOUT_S, _STOP_TIMEOUT_S, _LOOK_EVERY_S = 10.0, 2.0, 0.5
_STORE_SHARE, _SMALLEST_STORE_BYTES = 0.3, 80 * MIB
_VITAL = ("gcs_server", "raylet")


def run(
    setup: messages.Setup,
    folder: str,
    orders: socket.socket,
    report: Callable[[messages.Message], object],
) -> None:
    """Return when `orders` closes, or the node has failed."""
    os.environ.update(_finder.environment("ray"), RAY_TMPDIR=folder)
    from ray._private.parameter import RayParams
    from ray._private.services import get_node_ip_address

    from tidegate.launch.ray_helpers import QuickNode
    from tidegate.on_ray.driver import usage_stats

    with orders.makefile("rb") as lines:
        order = messages.decode(lines.readline())
    options = _resources(setup.share) | {
        "temp_dir": folder,
        "plasma_store_socket_name": os.path.join(folder, "store"),  # Ray's own are often too long.
        "raylet_socket_name": os.path.join(folder, "raylet"),
        "dashboard_agent_listen_port": 0,
    }
    if isinstance(order, messages.StartHead):
        options |= {"node_ip_address": order.ip or get_node_ip_address()}
        options |= {"no_monitor": True, "include_dashboard": False}
        options |= {} if order.works else {"num_cpus": 0, "num_gpus": 0, "memory": 0}
    elif isinstance(order, messages.Join):
        host, _, port = order.address.rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), _REACH_TIMEOUT_S).close()
        except OSError as error:
            advice = "Open the firewall between them, or run the command on one of the hosts."
            report(
                messages.Failed(f"cannot reach this machine at {order.address} ({error}). {advice}")
            )
            return
        report(messages.Reached())
        own = messages.own_address(host.strip("[]"))
        options |= {"gcs_address": order.address, "node_ip_address": own}
        if order.modules is not None:
            copies = os.path.join(folder, "modules")
            os.environ.update(_TIDEGATE_COPIES=copies)
            modules.unpack(order.modules, copies)
            options |= {"worker_path": os.path.join(joining.PATH, "worker_with_copies.py")}
    else:
        return
    try:
        with usage_stats.left_out():
            parameters = RayParams(node_name=socket.gethostname(), **options)
            is_head = isinstance(order, messages.StartHead)
            node = QuickNode(parameters, head=is_head, shutdown_at_exit=False)
    except Exception as error:
        report(messages.Failed(f"could not start Ray: {error}"))
        return
    report(messages.Ready(node.gcs_address, os.fsencode(folder)))
    running = {name: node.all_processes[name][0].process for name in _VITAL[not is_head :]}
    running["runtime_env_agent"] = node.env_agent
    while not select.select([orders], [], [], _LOOK_EVERY_S)[0]:
        for name in (name for name, process in running.items() if process.poll() is not None):
            report(messages.Failed(f"lost Ray's {name}. {node.log_tail(name)}".strip()))
            return
    running["raylet"].terminate()  # It lets its workers exit.
    with contextlib.suppress(subprocess.TimeoutExpired):
        running["raylet"].wait(_STOP_TIMEOUT_S)


def _resources(share: messages.Share | None) -> dict[str, Any]:
    limits = cgroups.Cgroups()
    cpus, memory_bytes = cgroups.cpu_count(limits), cgroups.memory_bytes(limits)
    if share is not None:
        cpus = min(cpus, share.cpus)
        memory_bytes = min(memory_bytes, share.memory_bytes or memory_bytes)
        slurm.hide_others_gpus()
    store_bytes = min(_STORE_SHARE * memory_bytes, 0.9 * shutil.disk_usage("/dev/shm").free)
    store_bytes = max(int(store_bytes), _SMALLEST_STORE_BYTES)
    return {
        "num_cpus": cpus,
        "num_gpus": gpus.gpu_count(),
        "object_store_memory": store_bytes,
        "memory": max(0, memory_bytes - store_bytes),
    }
