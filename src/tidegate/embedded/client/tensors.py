"""PyTorch's CPU tensors as buffers, which are read from the store in place.

A tensor cannot be read-only. So each reader maps it copy-on-write: it shares the store's pages
until it writes, and then has its own copy of just those pages.
"""

from __future__ import annotations

import ctypes
import pickle
from typing import Any

_MAP_FROM_BYTES = 64 << 10
"""A smaller tensor is quicker to copy, and a process may have only so many mappings."""


class _Memory(ctypes.c_char * (1 << 46)):  # type: ignore[misc]
    storage: Any


def _bytes_of(storage: Any) -> memoryview:
    memory: Any = _Memory.from_address(storage.data_ptr())
    memory.storage = storage
    return memoryview(memory).cast("B")[: storage.nbytes()]


def reduce_storage(storage: Any) -> Any:
    """PyTorch itself pickles a tensor's shape, strides and class around this."""
    untyped = getattr(storage, "_untyped_storage", storage)
    if type(untyped).__name__ != "UntypedStorage" or untyped.device.type != "cpu":
        return NotImplemented
    if not untyped.nbytes() or not untyped.data_ptr():
        return NotImplemented
    dtype = None if untyped is storage else storage.dtype
    return load_storage, (pickle.PickleBuffer(_bytes_of(untyped)), dtype)


def load_storage(buffer: Any, dtype: Any) -> Any:
    import torch

    view = memoryview(buffer)
    map_privately = getattr(view.obj, "map_privately", None)
    if map_privately is not None and len(view) >= _MAP_FROM_BYTES:
        untyped = torch.frombuffer(map_privately(view), dtype=torch.uint8).untyped_storage()
    else:
        untyped = torch.UntypedStorage(len(view), device="cpu")
        _bytes_of(untyped)[:] = view
    dtype = dtype or torch.uint8  # PyTorch's own pickles give a typed one too.
    return torch.storage.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)
