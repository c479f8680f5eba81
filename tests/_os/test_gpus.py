"""Detection against mocks of NVML, of the driver's files in /proc, and of WSL's nvidia-smi."""

import os
import sys
import types

import pytest

import tidegate
from tidegate._os import gpus

PRESENT = {"GPU-aa11-0": "NVIDIA A10G", "GPU-aa22-1": "Tesla T4", "GPU-bb33-2": "Tesla T4"}


def mock_nvml(monkeypatch, folder):
    nvml = types.SimpleNamespace(
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=PRESENT.__len__,
        nvmlDeviceGetHandleByIndex=list(PRESENT).__getitem__,
        nvmlDeviceGetUUID=str.encode,
        nvmlDeviceGetName=PRESENT.get,
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)


def mock_proc(monkeypatch, folder, present=PRESENT):
    for index, (uuid, model) in enumerate(present.items()):
        (one := folder / f"proc/0000:00:0{index}.0").mkdir(parents=True)
        (one / "information").write_text(f"Model: \t\t {model}\nIRQ: 34\nGPU UUID: \t {uuid}\n")


def mock_wsl(monkeypatch, folder):
    lines = [f"GPU {n}: {PRESENT[uuid]} (UUID: {uuid})" for n, uuid in enumerate(PRESENT)]
    lines.insert(1, "  MIG 1g.5gb Device 0: (UUID: MIG-1)")
    (folder / "nvidia-smi").write_text("#!/bin/sh\n" + "".join(f"echo '{x}'\n" for x in lines))
    (folder / "nvidia-smi").chmod(0o700)


@pytest.fixture(autouse=True)
def driver(monkeypatch, tmp_path, nothing_is_left):
    """A machine with the driver's device file, and nothing else of NVIDIA's."""
    (tmp_path / "dxg").touch()
    monkeypatch.setattr(gpus, "_DRIVER_FILES", [tmp_path / "nvidiactl", tmp_path / "dxg"])
    monkeypatch.setattr(gpus, "_PROC_FOLDER", tmp_path / "proc")
    monkeypatch.setattr(gpus, "_WSL_FOLDER", tmp_path)
    monkeypatch.setitem(sys.modules, "pynvml", None)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))


@pytest.mark.parametrize("mock", [mock_nvml, mock_proc, mock_wsl])
def test_gpus_are_those_that_cuda_would_see(monkeypatch, tmp_path, mock):
    mock(monkeypatch, tmp_path)
    assert (gpus.gpu_count(), gpus.gpu_model()) == (3, "NVIDIA A10G")
    expected = {
        "": (0, None),
        "2, 0": (2, "Tesla T4"),
        "0,7,1": (1, "NVIDIA A10G"),
        "1,-1,2": (1, "Tesla T4"),
        "1,1": (0, None),
        "GPU-bb33-2,GPU-aa11-0": (2, "Tesla T4"),
        "GPU-aa2,GPU-b": (2, "Tesla T4"),
        "GPU-b,GPU-aa": (1, "Tesla T4"),
        "GPU-b,GPU-bb33": (0, None),
        "GPU-cc": (0, None),
        "MIG-1,MIG-2,MIG-3,MIG-GPU-aa11-0/1/0": (4, "NVIDIA A10G"),
    }
    for setting, found in expected.items():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
        assert (gpus.gpu_count(), gpus.gpu_model()) == found, setting


def test_container_counts_only_the_gpus_whose_device_files_it_has(monkeypatch, tmp_path):
    mock_proc(monkeypatch, tmp_path)
    for minor, file in enumerate(sorted(tmp_path.glob("proc/*/information"))):
        file.write_text(f"{file.read_text()}Device Minor: \t {minor}\n")
    monkeypatch.setattr(gpus, "_DEVICE_STEM", tmp_path / "nvidia")
    (tmp_path / "nvidia2").touch()
    assert (gpus.gpu_count(), gpus.gpu_model()) == (1, "Tesla T4")


def test_wsl_without_an_nvidia_card_has_no_gpu():
    assert (gpus.gpu_count(), gpus.gpu_model()) == (0, None)


def test_uuid_is_trusted_while_the_driver_does_not_know_them(monkeypatch, tmp_path):
    mock_proc(monkeypatch, tmp_path, {"GPU-????": "Unknown", "GPU-?????": "Unknown"})
    assert (gpus.gpu_count(), gpus.gpu_model()) == (2, None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-aa")
    assert gpus.gpu_count() == 1


def test_each_actor_is_given_one_of_the_uuids(monkeypatch, tmp_path):
    mock_wsl(monkeypatch, tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-bb,GPU-aa22-1")

    @tidegate.remote(num_gpus=1, accelerator_type="T4")
    class Holder:
        def gpu(self):
            return os.environ["CUDA_VISIBLE_DEVICES"], *tidegate.get_gpu_ids()

    tidegate.init(num_cpus=2)
    holders = [Holder.remote(), Holder.remote()]
    found = tidegate.get([holder.gpu.remote() for holder in holders], timeout=60)
    assert sorted(found) == [("GPU-aa22-1",) * 2, ("GPU-bb",) * 2]
