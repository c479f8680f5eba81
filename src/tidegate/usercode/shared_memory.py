"""Memory that is shared on purpose stays shared: a worker maps it, and gets no copy.

That is a writable `memmap` or `mmap`, `SharedMemory`, a `RawArray`, a shared tensor, and any view
of one. All are told by their address, which lies in a shared mapping of some file.
"""

from __future__ import annotations

import mmap
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from tidegate._os import sharing
from tidegate._os.sharing import Region

_mapped: weakref.WeakValueDictionary[Region, mmap.mmap] = weakref.WeakValueDictionary()
_regions: dict[int, tuple[object, tuple[int, Region] | None]] = {}
"""By the id of the object that owns some memory: a weak reference to it, and its mapping."""


class View(NamedTuple):
    make: Callable[..., Any]
    region: Region
    offset: int
    layout: tuple[Any, ...]
    owner: object
    """It must live until the worker has mapped the memory."""

    @property
    def identity(self) -> tuple[Any, ...]:
        return tuple(self.region), self.offset, repr(self.layout)

    @property
    def reduced(self) -> tuple[Any, ...]:
        return _load, (self.make, self.region, self.offset, self.layout)


def view_of(obj: Any) -> View | None:
    kind = type(obj)
    module = kind.__module__
    if module == "numpy":
        return _of_array(obj) if kind.__name__ in ("ndarray", "memmap") else None
    if module in ("torch", "torch.nn.parameter"):
        return _of_tensor(obj) if kind.__name__ in ("Tensor", "Parameter") else None
    if kind is mmap.mmap:
        return None if obj.closed else _of_buffer(obj, obj, _whole_mapping, (len(obj),))
    if kind is memoryview:
        return _of_buffer(obj, obj.obj, _memoryview, (obj.nbytes, obj.format, obj.shape))
    if _is_c_value(obj):
        item = getattr(kind, "_length_", None) and kind._type_
        return _of_buffer(obj, obj, _c_value, (item, len(obj)) if item else (kind, None))
    return None


def _of_array(array: Any) -> View | None:
    owner = array.base
    if owner is None or not array.flags.writeable or array.dtype.hasobject or not array.size:
        return None
    while hasattr(owner, "base") and owner.base is not None:
        owner = owner.base
    if type(owner).__name__ == "ndarray":
        return None
    owner = owner.obj if type(owner) is memoryview else owner
    file = getattr(array, "filename", None)
    layout = array.shape, array.dtype, array.strides, file and str(file)
    return _view(_array, owner, array.__array_interface__["data"][0], layout)


def _of_tensor(tensor: Any) -> View | None:
    if tensor.device.type != "cpu" or tensor.layout is not sys.modules["torch"].strided:
        return None
    storage = tensor.untyped_storage()
    if not storage.nbytes() or not (storage.is_shared() or _mapped):
        return None
    place = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    layout = storage.nbytes(), tensor.dtype, place, type(tensor), tensor.requires_grad
    return _view(_tensor, storage, storage.data_ptr(), layout, is_fixed=storage.is_shared())


def _of_buffer(obj: Any, owner: Any, make: Callable[..., Any], layout: Any) -> View | None:
    with memoryview(obj) as view:
        if view.readonly or not view.nbytes or not view.contiguous:
            return None
        return _view(make, owner, sharing.address_of(view), layout)


def _view(
    make: Callable[..., Any], owner: Any, address: int, layout: Any, is_fixed: bool = True
) -> View | None:
    kind, key = type(owner), id(owner)
    if not (kind is mmap.mmap or _is_c_value(owner) or kind.__module__.startswith("torch")):
        return None
    if kind.__name__ == "Tensor" and not (_mapped or owner.is_shared()):
        return None
    if not is_fixed or kind.__name__ == "Tensor":
        found = sharing.region_at(address)
    elif key in _regions:
        found = _regions[key][1]
    else:
        found = sharing.region_at(address)
        _regions[key] = weakref.ref(owner, lambda _: _regions.pop(key, None)), found
    return found and View(make, found[1], address - found[0], layout, owner)


def _is_c_value(obj: Any) -> bool:
    return type(type(obj)).__module__ == "_ctypes"


# In a worker


def _load(make: Callable[..., Any], region: Region, offset: int, layout: tuple[Any, ...]) -> Any:
    memory = _mapped.get(region)
    if memory is None or memory.closed:
        memory = _mapped[region] = sharing.map_region(region)
    return make(memory, offset, *layout)


def _array(memory: Any, offset: int, shape: Any, dtype: Any, strides: Any, file: Any) -> Any:
    import numpy

    if file is None:
        return numpy.ndarray(shape, dtype, memory, offset, strides)
    array: Any = numpy.ndarray.__new__(numpy.memmap, shape, dtype, memory, offset, strides)
    vars(array).update(_mmap=memory, filename=file, offset=offset, mode="r+")
    return array


def _tensor(
    memory: Any, offset: int, size_bytes: int, dtype: Any, place: Any, kind: Any, has_grad: bool
) -> Any:
    import torch

    raw = torch.frombuffer(memory, dtype=torch.uint8, count=size_bytes, offset=offset)
    tensor = torch.empty(0, dtype=dtype).set_(raw.untyped_storage(), *place)
    return tensor.requires_grad_(has_grad) if kind is torch.Tensor else kind(tensor, has_grad)


def _whole_mapping(memory: mmap.mmap, offset: int, size_bytes: int) -> mmap.mmap:
    return memory


def _memoryview(memory: Any, offset: int, size_bytes: int, item: Any, shape: Any) -> Any:
    return memoryview(memory)[offset : offset + size_bytes].cast(item, shape)


def _c_value(memory: Any, offset: int, item: Any, length: int | None) -> Any:
    return (item if length is None else item * length).from_buffer(memory, offset)
