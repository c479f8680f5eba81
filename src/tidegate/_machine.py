"""What this machine, or the container around us, has to offer."""

from __future__ import annotations

import os

from tidegate import _linux


def cpu_count(cgroups: _linux.Cgroups) -> int:
    quota = cgroups.cpu_quota()
    cores = _linux.usable_cores()
    return cores if quota is None else max(1, min(cores, int(quota)))


def memory_bytes(cgroups: _linux.Cgroups) -> int:
    limit = cgroups.memory_limit()
    total = _linux.machine_memory_bytes()
    return total if limit is None else min(total, limit[0])


def visible_gpus() -> list[str] | None:
    """Return the devices that `CUDA_VISIBLE_DEVICES` allows, or None where it is not set."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return None
    devices = []
    for device in map(str.strip, setting.split(",")):
        if not (device.isdigit() or device.startswith(("GPU-", "MIG-"))):
            break  # CUDA, too, stops at the first entry that names no device.
        devices.append(device)
    return devices


def gpu_count() -> int:
    """Return how many GPUs we may use, without starting CUDA in this process."""
    if not _linux.has_nvidia_driver():
        return 0
    try:
        import pynvml

        pynvml.nvmlInit()
        try:
            present = int(pynvml.nvmlDeviceGetCount())
        finally:
            pynvml.nvmlShutdown()
    except Exception:  # No binding, or a driver that will not answer it.
        present = _linux.nvidia_device_count()
    visible = visible_gpus()
    return present if visible is None else min(present, len(visible))
