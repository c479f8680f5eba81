"""What this machine, or the container around us, allows."""

from __future__ import annotations

from collections.abc import Iterator

from tidegate._os.calls import read_file
from tidegate._os.meminfo import machine_memory_bytes
from tidegate._os.processes import usable_cores


class Cgroups:
    """The limits that a container puts on this process, under cgroup v1 or v2."""

    def __init__(self, root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> None:
        self._root = root
        rows = (line.split(":", 2) for line in read_file(membership).decode().splitlines())
        self._paths = {name: path for _, names, path in rows for name in names.split(",")}

    def cpu_quota(self) -> float | None:
        """Return the tightest quota, in cores."""
        quotas = []
        for folder in self._folders("cpu"):
            words = read_file(f"{folder}/cpu.max").split() or [
                read_file(f"{folder}/cpu.cfs_quota_us").strip(),
                read_file(f"{folder}/cpu.cfs_period_us").strip(),
            ]
            if words[0].isdigit():
                quotas.append(int(words[0]) / int(words[1]))
        return min(quotas, default=None)

    def memory_limit(self) -> tuple[int, str] | None:
        """Return the tightest limit in bytes, and the folder of the group that sets it."""
        limits = []
        for folder in self._folders("memory"):
            # Past `memory.high` nothing is killed, but all is throttled to a crawl.
            for name in ("max", "high", "limit_in_bytes"):
                if (text := read_file(f"{folder}/memory.{name}")).strip().isdigit():
                    limits.append((int(text), folder))
        return min(limits, default=None)

    @staticmethod
    def memory_in_use(folder: str) -> int:
        """Return the bytes of a group that the kernel cannot take back by dropping its cache."""
        used = read_file(f"{folder}/memory.current") or read_file(f"{folder}/memory.usage_in_bytes")
        words = read_file(f"{folder}/memory.stat").split()
        stat = dict(zip(words[::2], words[1::2], strict=False))
        cache = sum(
            int(stat.get(b"total_" + key, stat.get(key, b"0")))
            for key in (b"active_file", b"inactive_file", b"slab_reclaimable")
        )
        # Version 1 does not say which part of the kernel's memory is cache. Nearly all of it is.
        cache += int(read_file(f"{folder}/memory.kmem.usage_in_bytes") or 0)
        return int(used or 0) - cache

    def dies_as_a_whole(self) -> bool:
        """Say whether the kernel, out of memory, kills all our processes, as under Kubernetes."""
        flags = (read_file(f"{folder}/memory.oom.group") for folder in self._folders("memory"))
        return b"1" in map(bytes.strip, flags)

    def _folders(self, controller: str) -> Iterator[str]:
        if controller in self._paths:
            base, path = f"{self._root}/{controller}", self._paths[controller]
        else:
            base, path = self._root, self._paths.get("", "/")
        parts = [part for part in path.split("/") if part]
        for depth in range(len(parts) + 1):
            yield "/".join([base, *parts[:depth]])


def cpu_count(cgroups: Cgroups) -> int:
    quota = cgroups.cpu_quota()
    cores = usable_cores()
    return cores if quota is None else max(1, min(cores, int(quota)))


def memory_bytes(cgroups: Cgroups) -> int:
    limit = cgroups.memory_limit()
    total = machine_memory_bytes()
    return total if limit is None else min(total, limit[0])
