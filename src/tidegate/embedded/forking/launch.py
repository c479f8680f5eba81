"""Starts a cluster: fills in what the machine decides, and spawns the head."""

from __future__ import annotations

import os
import resource
import signal
import socket
import sys
import time
import warnings
from collections.abc import Callable

from tidegate._os import affinity, cgroups, descriptors, gpus, meminfo, pages
from tidegate._sizes import MIB, format_size
from tidegate._version import __version__
from tidegate.embedded import wire
from tidegate.embedded.transport import folder
from tidegate.embedded.transport.link import Link
from tidegate.embedded.transport.log import LOG_FLAGS
from tidegate.engine.specs import NodeSpec, ScalingSpec, to_demand
from tidegate.exceptions import TidegateWarning

_STORE_SHARE = 0.3
_STOP_TIMEOUT_S = 10.0
FROM_A_TERMINAL = signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP, signal.SIGHUP
"""Blocked until the head has left our session. Conda's `posix_spawn` cannot do that for it."""


def node_config(spec: NodeSpec) -> wire.NodeConfig:
    limits = cgroups.Cgroups()
    memory_bytes = cgroups.memory_bytes(limits)
    store_bytes = _store_bytes(spec, memory_bytes)
    if spec.memory_bytes is not None:
        warn_if_memory_is_unclear("The budget of memory=")
    num_gpus = gpus.gpu_count() if spec.num_gpus is None else spec.num_gpus
    visible = gpus.visible_gpus()
    if visible is not None and num_gpus > len(visible):
        raise ValueError(
            f"num_gpus is {num_gpus}, but CUDA_VISIBLE_DEVICES allows {len(visible)}. Change one."
        )
    resources, labels = _with_accelerator_type(spec, gpus.gpu_model() if num_gpus else None)
    total = {
        **resources,
        "CPU": cgroups.cpu_count(limits) if spec.num_cpus is None else spec.num_cpus,
        "GPU": num_gpus,
        "memory": spec.memory_bytes or memory_bytes - store_bytes,
        "object_store_memory": store_bytes,
    }
    devices = tuple(visible or map(str, range(num_gpus)))[:num_gpus]
    spill_folder = _usable_folder(spec.spill_folder or folder.temporary_folder())
    return wire.NodeConfig(
        to_demand(total), devices, store_bytes, spec.memory_bytes, labels, spill_folder
    )


def _with_accelerator_type(
    spec: NodeSpec, model: str | None
) -> tuple[dict[str, float], dict[str, str]]:
    if model is None:
        return spec.resources, spec.labels
    name = gpus.accelerator_type(model)
    resources = {f"accelerator_type:{name}": 1.0} | spec.resources
    return resources, {"ray.io/accelerator-type": name} | spec.labels


def _store_bytes(spec: NodeSpec, memory_bytes: int) -> int:
    largest_file, address_space = pages.largest_file_bytes(), pages.address_space_bytes()
    share = (spec.memory_bytes or memory_bytes) * _STORE_SHARE
    # Each process maps all of the store, and needs addresses for its own work as well.
    allowed = min(largest_file - pages.PAGE_BYTES, address_space / 4)
    store_bytes = spec.object_store_bytes or int(max(min(share, allowed), MIB))
    for limit, what in (
        (memory_bytes, "there is only {} of memory here"),
        (largest_file, "`ulimit -f` allows only {}"),
        (address_space / 2, "`ulimit -v` leaves only {} for it"),
    ):
        if store_bytes > limit:
            raise ValueError(
                f"object_store_memory is {format_size(store_bytes)}, but "
                f"{what.format(format_size(int(limit)))}. Choose less: what does not fit spills."
            )
    return store_bytes


def warn_if_memory_is_unclear(what: str) -> None:
    if not meminfo.tells_memory_apart():
        warnings.warn(
            f"{what} is only roughly enforced here: /proc does not tell a process's own memory "
            "from shared pages, as under gVisor. So libraries and arrays read from the store "
            "count against it, and child processes do not. Leave room for that.",
            TidegateWarning,
            stacklevel=1,
        )


def _usable_folder(path: str) -> str:
    try:
        os.makedirs(path, exist_ok=True)
        os.close(descriptors.nameless_file(path))
    except OSError as error:
        raise ValueError(
            f"The spill folder {path!r} cannot be used: {error.strerror}. Give a folder that you "
            "can write to as object_spilling_directory."
        ) from None
    return os.path.abspath(path)


def _scaling_config(spec: ScalingSpec) -> wire.ScalingConfig:
    node_types = {
        name: wire.NodeTypeConfig(node_config(kind.node), kind.min_workers, kind.max_workers)
        for name, kind in spec.node_types.items()
    }
    return wire.ScalingConfig(
        node_types, spec.idle_timeout_s, spec.max_workers, spec.evacuate_idle_nodes
    )


def _silence_limit_s() -> float:
    text = os.environ.get("TIDEGATE_NODE_TIMEOUT_S", "10")
    if not text.replace(".", "", 1).isdecimal() or float(text) < 0.1:
        raise ValueError(f"TIDEGATE_NODE_TIMEOUT_S={text!r} must be 0.1 or more seconds.")
    return float(text)


def _max_workers() -> int:
    """A worker costs its node four descriptors, and the engine raises its limit to the hard one."""
    return max(4, (resource.getrlimit(resource.RLIMIT_NOFILE)[1] - 128) // 4)


def python_command(module: str, *arguments: str) -> list[str]:
    """Return a command that runs a module's `main` with the tidegate that we are."""
    homes = {
        os.path.dirname(os.path.dirname(sys.modules[name].__file__ or ""))
        for name in ("tidegate", "msgspec")
    }
    code = (
        f"import sys; sys.path += [p for p in {sorted(homes)!r} if p not in sys.path]; "
        f"from {module} import main; main()"
    )
    optimize = ["-" + "O" * sys.flags.optimize] if sys.flags.optimize else []
    return [sys.executable, "-P", *optimize, "-c", code, *arguments]


class HeadProcess:
    """A head that we started. Unless a command did, it stops its cluster when `link` closes."""

    def __init__(
        self,
        node: NodeSpec,
        scaling: ScalingSpec | None = None,
        port: int | None = None,
        origin: folder.Origin = "script",
        fork: Callable[[int, int], int | None] | None = None,
    ) -> None:
        """`fork` may start the head, given its socket and lock, and return its process id."""
        parts = node_config(node), _scaling_config(scaling) if scaling else None, _silence_limit_s()
        self.folder, lock = folder.create(port, origin)
        ours, theirs = socket.socketpair()
        try:
            with affinity.unbound():
                forked = fork and fork(theirs.fileno(), lock)
                self.pid = forked or self._spawn(theirs.fileno(), lock, origin)
        finally:
            os.close(lock)
            theirs.close()
        config = wire.ClusterConfig(__version__, self.folder, *parts, _max_workers(), bool(forked))
        self.link = Link(ours)
        self.link.send([wire.Fork(0, wire.encode(config))])

    def _spawn(self, owner: int, lock: int, origin: folder.Origin) -> int:
        moved = max(lock, owner, 4) + 1  # Clear of 3 and 4, so that neither lands on the other.
        actions: list[tuple[object, ...]] = [
            (os.POSIX_SPAWN_DUP2, lock, moved),
            (os.POSIX_SPAWN_DUP2, owner, 3),
            (os.POSIX_SPAWN_DUP2, moved, 4),
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDWR, 0),
            (os.POSIX_SPAWN_DUP2, 0, 1),
        ]
        if origin == "command":
            actions.append((os.POSIX_SPAWN_OPEN, 2, folder.log_path(self.folder), LOG_FLAGS, 0o600))
        command = python_command("tidegate.embedded.startup.boot", origin)
        return os.posix_spawn(
            command[0], command, os.environ, file_actions=actions, setsigmask=FROM_A_TERMINAL
        )

    def stop(self) -> None:
        """Stop the cluster, and return when all its processes are gone."""
        self.link.send([wire.StopCluster()])
        self.link.close()
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        try:
            while not os.waitpid(self.pid, os.WNOHANG)[0]:
                if time.monotonic() > deadline:
                    os.kill(self.pid, signal.SIGKILL)
                time.sleep(0.001)
        except ChildProcessError:  # The program reaps children itself.
            pass
        folder.tidy(self.folder)
