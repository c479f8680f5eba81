"""Which GPUs this process may use. Nothing here starts CUDA."""

from __future__ import annotations

import os
import re
import sys
from typing import NamedTuple

_DRIVER_FILES = "/dev/nvidiactl", "/dev/dxg"
"""The second is WSL's, where there is no /proc/driver/nvidia."""
_PROC_FOLDER = "/proc/driver/nvidia/gpus"
_DEVICE_STEM = "/dev/nvidia"
_WSL_FOLDER = "/usr/lib/wsl/lib"
_SMI_TIMEOUT_S = 10
_DRIVER_LIBRARY = "libcuda.so.1"
_STICKY_ERRORS = frozenset({214, *range(700, 720)})
"""After one of these, such as an illegal address or an assert, every call of the process fails."""


class Gpu(NamedTuple):
    uuid: str
    model: str | None


def visible_gpus() -> list[str] | None:
    """Return the devices that `CUDA_VISIBLE_DEVICES` allows, or None where it is not set."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return None
    devices = []
    for device in map(str.strip, setting.split(",")):
        if not (device.isdigit() or device.startswith(("GPU-", "MIG-"))):
            break  # CUDA, too, stops at the first entry that names no device.
        if device in devices:
            return []  # As for CUDA.
        devices.append(device)
    return devices


def gpu_count() -> int:
    return len(_usable())


def gpu_model() -> str | None:
    """Return the name of our first GPU, such as "NVIDIA A100-SXM4-40GB", if there is one."""
    return next((gpu.model for gpu in _usable()), None)


def is_cuda_broken() -> bool:
    """Return whether a kernel has failed in a way that only a new process can recover from."""
    if "ctypes" not in sys.modules:  # Each library for CUDA loads it.
        return False
    import ctypes

    try:
        driver = ctypes.CDLL(_DRIVER_LIBRARY, os.RTLD_NOLOAD)
    except OSError:
        return False
    return driver.cuStreamQuery(None) in _STICKY_ERRORS


def _usable() -> list[Gpu]:
    visible = visible_gpus()
    if visible == [] or not any(map(os.path.exists, _DRIVER_FILES)):
        return []
    present = _from_nvml() or _from_proc() or _from_nvidia_smi()
    if visible is None or not present:
        return present
    usable: list[Gpu] = []
    for device in visible:
        if device.isdigit():
            named = present[int(device) :][:1]
        elif device.startswith("MIG-"):  # A part of a GPU, which is taken on trust.
            named = [Gpu(device, present[0].model)]
        else:  # The start of a UUID is enough, if only one starts so.
            named = [gpu for gpu in present if gpu.uuid.startswith(device)]
            if not all(gpu.uuid for gpu in present):
                named = [Gpu(device, present[0].model)]
        if len(named) != 1:
            break
        if named[0].uuid and named[0] in usable:
            return []
        usable += named
    return usable


def _from_nvml() -> list[Gpu]:
    try:
        import pynvml as nvml

        nvml.nvmlInit()
        try:
            handles = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
            texts = ((nvml.nvmlDeviceGetUUID(h), nvml.nvmlDeviceGetName(h)) for h in handles)
            return [Gpu(os.fsdecode(uuid), os.fsdecode(model)) for uuid, model in texts]
        finally:
            nvml.nvmlShutdown()
    except Exception:  # No binding, or a driver that will not answer it.
        return []


def _from_proc() -> list[Gpu]:
    """A GPU that nothing has opened yet may have "Unknown" for a model, and "?" in its UUID.

    In a container, /proc lists the host's GPUs, and only their device files say which are ours.
    """
    found, is_all = [], True
    try:
        for name in sorted(os.listdir(_PROC_FOLDER)):
            with open(os.path.join(_PROC_FOLDER, name, "information")) as file:
                facts = dict(re.findall(r"(?m)^([^:\n]+):[ \t]*(.*?)[ \t]*$", file.read()))
            minor = facts.get("Device Minor")
            if minor and not os.access(f"{_DEVICE_STEM}{minor}", os.R_OK | os.W_OK):
                is_all = False
                continue
            uuid, model = facts.get("GPU UUID", ""), facts.get("Model", "")
            found.append(Gpu("" if "?" in uuid else uuid, model.replace("Unknown", "") or None))
    except OSError:
        return []
    return found if is_all else _from_nvidia_smi() or found  # A file may be made at first use.


def _from_nvidia_smi() -> list[Gpu]:
    import shutil
    import subprocess

    program = shutil.which("nvidia-smi") or os.path.join(_WSL_FOLDER, "nvidia-smi")
    try:
        done = subprocess.run([program, "-L"], capture_output=True, timeout=_SMI_TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired):
        return []
    lines = re.findall(r"(?m)^GPU \d+: (.+) \(UUID: (GPU-[^)]+)\)", os.fsdecode(done.stdout))
    return [Gpu(uuid, model) for model, uuid in lines]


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
