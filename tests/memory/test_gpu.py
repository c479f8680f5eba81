"""The GPU hooks: their logic against a model of a device. tests/gpu has a real one."""

import contextlib
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from tests.support import eventually, needs_module, run_script
from tidegate.memory import AllocationTimeout, CupyAllocator, retry_on_oom


class DeviceFull(Exception):
    pass


class Device:
    """Hands out buffers whose room comes back when they are dropped."""

    def __init__(self, room):
        self.room = room

    def malloc(self, size):
        if size > self.room:
            raise DeviceFull(f"tried to allocate {size}")
        self.room -= size
        buffer = type("Buffer", (), {"ptr": 4096, "device_id": 0})()
        weakref.finalize(buffer, self.give, size)
        return buffer

    def give(self, size):
        self.room += size


@pytest.fixture
def device(monkeypatch):
    device, space = Device(10), types.SimpleNamespace
    cupy_cuda = space(
        memory=space(OutOfMemoryError=DeviceFull),
        runtime=space(getDevice=lambda: 0),
        UnownedMemory=lambda ptr, size, owner, device_id: space(ptr=ptr, size=size, owner=owner),
        MemoryPointer=lambda memory, offset: space(mem=memory, ptr=memory.ptr + offset),
    )
    torch_cuda = space(
        OutOfMemoryError=DeviceFull,
        empty_cache=lambda: None,
        mem_get_info=lambda _: (device.room, 10),
        memory_reserved=lambda _: 0,
        memory_allocated=lambda _: 0,
    )
    cupy = space(cuda=cupy_cuda, get_default_memory_pool=lambda: device)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "torch", space(cuda=torch_cuda))
    return device


@pytest.mark.parametrize("holder", ["this process", "another process"])
def test_cupy_allocation_waits_for_room(device, holder):
    allocator = CupyAllocator(timeout_s=60)
    held = allocator(8) if holder == "this process" else device.malloc(8)
    with ThreadPoolExecutor() as threads:
        future = threads.submit(allocator, 5)
        eventually(lambda: allocator.statistics().waiters)
        del held
        assert future.result(30).mem.size == 5
    del future
    assert device.room == 10


def test_cupy_allocation_times_out(device):
    with pytest.raises(AllocationTimeout, match="No room for 11 B"):
        CupyAllocator(timeout_s=0.1)(11)


def test_torch_step_runs_again_only_when_there_is_more_room(device):
    elsewhere, rooms = device.malloc(4), []

    @retry_on_oom(timeout_s=60)
    def step(size):
        rooms.append(device.room)
        first = device.malloc(size)
        return len([first, device.malloc(size)])

    with ThreadPoolExecutor() as threads:
        future = threads.submit(step, 5)
        eventually(lambda: len(rooms) == 2 and device.room == 6)
        with pytest.raises(TimeoutError):
            future.result(0.3)
        del elsewhere
        assert future.result(30) == 2
    assert rooms == [6, 6, 10]  # Each failed try had let go of what it took.


def test_torch_step_gives_up_with_the_cause_and_passes_other_errors(device):
    with pytest.raises(AllocationTimeout, match="tried to allocate 11"):
        retry_on_oom(device.malloc, timeout_s=0.1)(11)
    with pytest.raises(ZeroDivisionError):
        retry_on_oom(lambda: 1 / 0)()


@pytest.mark.parametrize(
    ("text", "runs_again"),
    [
        ("CUDA error: out of memory", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("CUDA driver error: out of memory", True),
        ("cusolver error: CUSOLVER_STATUS_ALLOC_FAILED, when calling `cusolverDnCreate(h)`", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR", False),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_torch_step_runs_again_when_cuda_or_cublas_finds_no_room(device, text, runs_again):
    step = mock.Mock(side_effect=[RuntimeError(text), None])
    with contextlib.suppress(RuntimeError):
        retry_on_oom(lambda: step())()
    assert step.call_count == 1 + runs_again


def test_torch_step_waits_while_there_is_no_room_even_for_a_context(device):
    full = RuntimeError("CUDA error: out of memory")
    sys.modules["torch"].cuda.mem_get_info = mock.Mock(side_effect=[full, full, (5, 10)])
    step = mock.Mock(side_effect=[full, "done"])
    assert retry_on_oom(lambda: step(), timeout_s=60)() == "done"


@pytest.mark.slow
def test_pytorchs_own_classes_of_error_are_caught(tmp_path):
    program = """
        import torch
        from tidegate.memory import retry_on_oom

        errors = [torch.AcceleratorError("CUDA error: out of memory"), torch.OutOfMemoryError()]
        def step():
            if errors:
                raise errors.pop()
            return "done"
        torch.cuda.mem_get_info = lambda _: (10 - len(errors), 10)
        print(retry_on_oom(step)())
    """
    needs_module("torch")
    assert run_script(tmp_path, program).stdout == "done\n"
