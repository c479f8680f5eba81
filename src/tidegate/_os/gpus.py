"""Which GPUs this process may use."""

from __future__ import annotations

import os
import re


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


def gpu_model() -> str | None:
    """Return the name of the first GPU, such as "NVIDIA A100-SXM4-40GB", if there is one."""
    if not has_nvidia_driver():
        return None
    try:
        import pynvml

        pynvml.nvmlInit()
        try:
            return os.fsdecode(pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0)))
        finally:
            pynvml.nvmlShutdown()
    except Exception:
        return listed_model()


def listed_model(folder: str = "/proc/driver/nvidia/gpus") -> str | None:
    try:
        with open(os.path.join(folder, min(os.listdir(folder)), "information")) as file:
            found = re.search(r"^Model:[ \t]*(\S.*)", file.read(), re.MULTILINE)
    except (OSError, ValueError):
        return None
    return found[1].strip() if found and found[1] != "Unknown" else None


def accelerator_type(model: str) -> str:
    """Shorten a GPU's name as Ray does: to its words in capitals, up to the one with a digit."""
    kept = []
    for word in model.split()[1:]:
        capitals = re.split("[^A-Z0-9]", word)[0]
        kept.append(capitals)
        if any(map(str.isdigit, capitals)) and len("-".join(kept)) > 1:
            return "-".join(kept)
        if capitals != word or not word.isalpha():
            break
    return "-".join(model.removeprefix("NVIDIA ").split())


def nvidia_device_count() -> int:
    try:
        return len(os.listdir("/proc/driver/nvidia/gpus"))
    except OSError:
        return 0


def has_nvidia_driver() -> bool:
    return os.path.exists("/dev/nvidiactl") or os.path.exists("/dev/dxg")
