"""Which GPUs this process may use."""

from __future__ import annotations

import os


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
    if not has_nvidia_driver():
        return 0
    try:
        import pynvml

        pynvml.nvmlInit()
        try:
            present = int(pynvml.nvmlDeviceGetCount())
        finally:
            pynvml.nvmlShutdown()
    except Exception:  # No binding, or a driver that will not answer it.
        present = nvidia_device_count()
    visible = visible_gpus()
    return present if visible is None else min(present, len(visible))


def nvidia_device_count() -> int:
    try:
        return len(os.listdir("/proc/driver/nvidia/gpus"))
    except OSError:
        return 0


def has_nvidia_driver() -> bool:
    return os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/dxg")
