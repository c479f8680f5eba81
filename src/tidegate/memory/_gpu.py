"""The waiting allocator behind CuPy's and PyTorch's GPU memory."""

from __future__ import annotations

import functools
import gc
import traceback
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

from tidegate.memory._allocator import AllocationTimeout, AllocatorStatistics, RetryingAllocator

P = ParamSpec("P")
R = TypeVar("R")

# Nothing tells us when another process frees GPU memory, so waiters look this often.
_POLL_S = 0.05
_NO_ROOM = (
    "CUDA error: out of memory",
    "CUDA driver error: out of memory",
    "_ALLOC_FAILED",  # As in CUBLAS_STATUS_ALLOC_FAILED; also cuFFT, cuSOLVER, cuSPARSE, cuDNN 8.
    "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
)
"""Outside PyTorch's own allocator, only the text of a RuntimeError or AcceleratorError tells."""


class _Pooled:
    """A pointer from a CuPy pool, which takes the memory back when the pointer is dropped."""

    def __init__(self, pointer: Any) -> None:
        self.pointer = pointer

    def drop(self) -> None:
        self.pointer = None


class _Lease:
    """Lives as long as the arrays over a block, and frees it after them."""

    def __init__(self, allocator: RetryingAllocator[_Pooled], block: _Pooled) -> None:
        self._allocator, self._block = allocator, block

    def __del__(self) -> None:
        self._allocator.free(self._block)


class CupyAllocator:
    """Makes CuPy wait for GPU memory: `cupy.cuda.set_allocator(CupyAllocator())`.

    Memory comes from `pool`, by default CuPy's own. Each device has its own queue of waiters.
    """

    def __init__(self, pool: Any = None, *, timeout_s: float = 10) -> None:
        import cupy

        self._cuda = cupy.cuda
        self._pool = cupy.get_default_memory_pool() if pool is None else pool
        self._timeout_s = timeout_s
        self._by_device: dict[int, RetryingAllocator[_Pooled]] = {}

    def __call__(self, size: int) -> Any:
        if size == 0:  # A null pointer, with nothing to wait for or to free.
            return self._pool.malloc(0)
        allocator = self._for_current_device()
        block = allocator.allocate(size)
        memory = self._cuda.UnownedMemory(
            block.pointer.ptr, size, _Lease(allocator, block), block.pointer.device_id
        )
        return self._cuda.MemoryPointer(memory, 0)

    def statistics(self) -> AllocatorStatistics:
        """Return who holds and who waits for the current device's memory."""
        return self._for_current_device().statistics()

    def _for_current_device(self) -> RetryingAllocator[_Pooled]:
        device = self._cuda.runtime.getDevice()
        if device not in self._by_device:
            allocator = RetryingAllocator(
                self._try, _Pooled.drop, timeout_s=self._timeout_s, poll_s=_POLL_S
            )
            self._by_device.setdefault(device, allocator)
        return self._by_device[device]

    def _try(self, size: int, alignment: int) -> _Pooled | None:
        try:
            return _Pooled(self._pool.malloc(size))
        except self._cuda.memory.OutOfMemoryError:
            return None


@overload
def retry_on_oom(
    step: Callable[P, R], *, timeout_s: float = ..., device: Any = ...
) -> Callable[P, R]: ...
@overload
def retry_on_oom(
    *, timeout_s: float = ..., device: Any = ...
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def retry_on_oom(step: Any = None, *, timeout_s: float = 10, device: Any = None) -> Any:
    """Wrap a PyTorch step so that it runs again after a CUDA out-of-memory error.

    It runs again whenever `device` has more room than at its last try, whichever process made
    that room, and once more at the deadline. So it must be safe to start over.
    """
    if step is None:
        return functools.partial(retry_on_oom, timeout_s=timeout_s, device=device)

    @functools.wraps(step)
    def run(*args: Any, **kwargs: Any) -> Any:
        return _TorchStep(lambda: step(*args, **kwargs), device).run(timeout_s)

    return run


class _TorchStep:
    def __init__(self, call: Callable[[], Any], device: Any) -> None:
        import torch

        self._cuda, self._call, self._device = torch.cuda, call, device
        self._result: Any = None
        self._error: BaseException | None = None
        self._room_at_last_try = -1

    def run(self, timeout_s: float) -> Any:
        if not self._try():
            waiting = RetryingAllocator(self._try_if_roomier, id, poll_s=_POLL_S)
            try:
                waiting.allocate(0, timeout_s=timeout_s)
            except AllocationTimeout:
                if not self._try():
                    raise AllocationTimeout(
                        f"The step found no room on the GPU within {timeout_s:g} s. Use a smaller "
                        f"batch, or raise timeout_s. PyTorch reported: {self._error}"
                    ) from self._error
        return self._result

    def _try_if_roomier(self, size: int, alignment: int) -> bool | None:
        cuda, device = self._cuda, self._device
        cached = cuda.memory_reserved(device) - cuda.memory_allocated(device)
        try:
            room = cuda.mem_get_info(device)[0] + cached
        except RuntimeError as error:  # Asking takes a CUDA context, and that takes room too.
            if not self._is_for_room(error):
                raise
            return None
        roomier, self._room_at_last_try = room > self._room_at_last_try, room
        return (roomier and self._try()) or None

    def _is_for_room(self, error: Exception) -> bool:
        says_so = isinstance(error, RuntimeError) and any(t in str(error) for t in _NO_ROOM)
        return says_so or isinstance(error, self._cuda.OutOfMemoryError)

    def _try(self) -> bool:
        try:
            self._result = self._call()
        except Exception as error:
            if not self._is_for_room(error):
                raise
            traceback.clear_frames(error.__traceback__)  # They hold the failed try's tensors.
            self._error = error
        else:
            return True
        gc.collect()
        self._cuda.empty_cache()  # So that a process that waits for us can go on.
        return False
