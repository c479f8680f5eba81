"""xparl's master, workers and monitor, which here are a cluster, its nodes and its snapshot."""

from __future__ import annotations

import atexit
import contextlib
import socket
import threading
from typing import Any

import msgspec

from tidegate.api.lifecycle import node_spec
from tidegate.api.watching import snapshot
from tidegate.cluster_utils import Cluster
from tidegate.compat._parl.client import local_form
from tidegate.embedded import wire
from tidegate.embedded.forking.launch import node_config
from tidegate.embedded.startup import connect
from tidegate.exceptions import RayError

_LOOK_EVERY_S = 0.5


def worker_config(cpu_num: int | None, gpu: str) -> wire.NodeConfig:
    """`gpu` lists devices, such as "0,1". Each gets a CPU, unless `cpu_num` gives some."""
    devices = tuple(device.strip() for device in gpu.split(",") if device.strip())
    config = node_config(node_spec(cpu_num or len(devices) if devices else cpu_num, len(devices)))
    return msgspec.structs.replace(config, gpu_devices=devices)


class Master:
    """A cluster at `localhost:port`, from its construction until `exit`."""

    def __init__(self, port: int | str, monitor_port: object = None, device: object = None) -> None:
        head = {"num_cpus": 0, "object_store_memory": None}
        self._cluster = Cluster(True, head_node_args=head, port=int(port))
        self._monitor, self._exited = ClusterMonitor(f"localhost:{port}"), threading.Event()

    @property
    def cpu_num(self) -> int:
        """The vacant CPUs."""
        return int(self._monitor.data["total_vacant_cpus"])

    @property
    def gpu_num(self) -> int:
        return int(self._monitor.data["total_vacant_gpus"])

    @property
    def worker_num(self) -> int:
        return len(self._monitor.data["workers"])

    def run(self) -> None:
        self._exited.wait()

    def exit(self) -> None:
        self._cluster.shutdown()
        self._exited.set()


class Worker:
    """A node, from its construction until `exit`."""

    def __init__(
        self,
        master_address: str,
        cpu_num: int | None = None,
        log_server_port: object = None,
        gpu: str = "",
    ) -> None:
        config = worker_config(cpu_num, gpu)
        self._manager = connect.watch(local_form(master_address))
        self._node_id, _ = self._manager.add_node(config)
        self._exited = threading.Event()
        atexit.register(self.exit)

    def run(self) -> None:
        """Return after `exit`, or when the master has gone."""
        while not self._exited.wait(_LOOK_EVERY_S) and self._manager.reactor.ended is None:
            pass

    def exit(self) -> None:
        atexit.unregister(self.exit)
        if not self._exited.is_set():
            with contextlib.suppress(RayError):
                self._manager.remove_node(self._node_id)
            self._manager.shutdown()
            self._exited.set()


class ClusterMonitor:
    """Each look at `data` asks the cluster."""

    def __init__(self, master_address: str, gpu_cluster: bool = False) -> None:
        self._address = local_form(master_address)

    @property
    def data(self) -> dict[str, Any]:
        taken, hostname = snapshot("nodes", "clients", address=self._address), socket.gethostname()
        workers: list[dict[str, Any]] = []
        for node in taken.nodes:
            if node.state == "ALIVE" and (not node.is_head or "CPU" in node.total):
                workers.append({"hostname": hostname})
                for name in ("CPU", "GPU"):
                    vacant = int(node.available.get(name, 0))
                    workers[-1][f"vacant_{name.lower()}s"] = vacant
                    workers[-1][f"used_{name.lower()}s"] = int(node.total.get(name, 0)) - vacant
        clients = [
            {"client_hostname": hostname, "file_path": client.name, "actor_num": client.actors}
            for client in taken.clients
        ]
        data: dict[str, Any] = {"workers": workers, "clients": clients}
        for kind in ("cpus", "gpus"):
            vacant = data[f"total_vacant_{kind}"] = sum(each[f"vacant_{kind}"] for each in workers)
            data[f"total_{kind}"] = vacant + sum(each[f"used_{kind}"] for each in workers)
        return data

    def get_data(self) -> dict[str, Any]:
        return self.data
