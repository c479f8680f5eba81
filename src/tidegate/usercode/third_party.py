"""Libraries' objects whose pickles show more than their content: a layout in memory, or an id.

Each function returns plainer values to be hashed in the object's place, or None to leave it to
its own pickling. None of these libraries is imported before an object of theirs is met.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from typing import Any

import msgspec
import xxhash

_STEP_BYTES = 1 << 20


def _numpy(obj: Any) -> Any:
    numpy = sys.modules["numpy"]
    if isinstance(obj, numpy.dtype):
        return None if obj.metadata else ("dtype", repr(obj))
    if isinstance(obj, numpy.ufunc):  # It pickles as its name, also if `frompyfunc` made it.
        wrapped = [each for each in gc.get_referents(obj) if callable(each)]
        return (obj.nin, obj.nout, wrapped) if wrapped else None
    if type(obj).__name__ == "MaskedArray":
        return obj.data, numpy.ma.getmaskarray(obj), obj.fill_value, obj.hardmask
    if type(obj) not in (numpy.ndarray, numpy.memmap):
        return None
    if obj.dtype.names:  # The padding between fields holds anything.
        return obj.dtype, [obj[name] for name in obj.dtype.names]
    if obj.dtype.hasobject or obj.dtype.kind == "T":
        return obj.dtype, obj.shape, obj.tolist()
    digest = xxhash.xxh3_128()
    rows = max(1, _STEP_BYTES * len(obj) // max(obj.nbytes, 1)) if obj.ndim else 1
    whole = obj.flags.c_contiguous
    for part in [obj] if whole else (obj[at : at + rows] for at in range(0, len(obj), rows)):
        if part.nbytes:
            digest.update(numpy.ascontiguousarray(part).reshape(-1).view(numpy.uint8))
    metadata = obj.dtype.metadata or None  # NumPy 1 unpickles dates with an empty one.
    return obj.dtype.str, metadata, obj.shape, digest.digest()


def _pandas(obj: Any) -> Any:
    pandas, kind = sys.modules["pandas"], type(obj)
    if kind is pandas.DataFrame:
        columns = [column.array for _, column in obj.items()]
        return obj.columns, obj.index, columns, obj.attrs, obj.flags.allows_duplicate_labels
    if kind is pandas.Series:
        return obj.name, obj.index, obj.array, obj.attrs, obj.flags.allows_duplicate_labels
    if isinstance(obj, pandas.arrays.ArrowExtensionArray):
        return obj.dtype, obj.__arrow_array__()
    if kind in (
        pandas.arrays.IntegerArray,
        pandas.arrays.FloatingArray,
        pandas.arrays.BooleanArray,
    ):
        return str(obj.dtype), obj.isna(), obj.to_numpy(obj.dtype.numpy_dtype, na_value=0)
    if isinstance(obj, pandas.api.extensions.ExtensionArray):
        return _without_cache(obj.__reduce_ex__(4))
    return None


def _without_cache(part: Any) -> Any:
    """pandas pickles the properties that happen to have been read."""
    if type(part) is tuple:
        return tuple(map(_without_cache, part))
    if type(part) is dict:
        return {name: part[name] for name in sorted(part) if name not in ("_cache", "_readonly")}
    return part


def _arrow(obj: Any) -> Any:
    arrow = sys.modules["pyarrow"]
    if isinstance(obj, arrow.Table | arrow.RecordBatch):
        return obj.schema, obj.num_rows, obj.columns
    if isinstance(obj, arrow.Buffer):
        return xxhash.xxh3_128_digest(obj)
    if not isinstance(obj, arrow.Array | arrow.ChunkedArray):
        return None
    table = arrow.table([obj], [""]).combine_chunks()
    size = len(table)
    rows = arrow.arange(0, size) if hasattr(arrow, "arange") else arrow.array(range(size), "int64")
    try:  # Writes a slice anew, without its neighbours' bytes or a bitmap that says nothing.
        table = table.take(rows)
    except NotImplementedError:
        pass
    sink = arrow.BufferOutputStream()
    with arrow.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)
    return sink.getvalue()


def _torch(obj: Any) -> Any:
    torch = sys.modules["torch"]
    if not isinstance(obj, torch.Tensor):
        return None
    about = str(obj.dtype), tuple(obj.shape), obj.device.type, obj.requires_grad, vars(obj)
    if obj.is_quantized:
        return about, obj.int_repr(), obj.dequantize()
    if obj.layout is not torch.strided:
        entries = obj.detach().to_sparse_coo().coalesce()
        return about, str(obj.layout), entries.indices(), entries.values()
    values = obj.detach().cpu().resolve_conj().resolve_neg()
    flat = torch.empty(values.numel(), dtype=values.dtype).copy_(values.reshape(-1))
    return about, flat.view(torch.uint8).numpy()


def _numba(obj: Any) -> Any:
    """Its pickle has a random id."""
    return (obj.py_func, obj.targetoptions) if hasattr(obj, "py_func") else None


def _msgspec(obj: Any) -> Any:
    """A struct's settings, and what makes a field's default, do not pickle."""
    if type(obj).__name__ not in ("Factory", "StructConfig"):
        return None
    return {name: getattr(obj, name) for name in dir(obj) if not name.startswith("_")}


def kept_by_metaclass(cls: Any) -> Any:
    """Return what a class has that is not in its `__dict__`."""
    if not issubclass(cls, msgspec.Struct):
        return None
    names = cls.__struct_fields__, cls.__struct_encode_fields__
    return names, cls.__struct_defaults__, cls.__struct_config__


def _pydantic(obj: Any) -> Any:
    """A validator's record has the address of its class."""
    is_record = type(obj).__name__ == "Decorator"
    return (obj.cls_var_name, obj.func, obj.info) if is_record else None


def _polars(obj: Any) -> Any:
    polars = sys.modules["polars"]
    if not isinstance(obj, polars.DataFrame | polars.Series):
        return None
    frame = obj.to_frame() if isinstance(obj, polars.Series) else obj
    if polars.Object in frame.dtypes:
        return frame.to_dict(as_series=False)
    # Writes the rows anew, in one chunk and without their neighbours' bytes.
    rows = frame[polars.int_range(len(frame), eager=True)].rechunk()
    stream = rows.write_ipc_stream(None, compat_level=polars.CompatLevel.oldest())
    return str(frame.schema), xxhash.xxh3_128_digest(stream.getbuffer())


def _sklearn(obj: Any) -> Any:
    """A text model notes the address of its stop words."""
    state = getattr(obj, "__dict__", {})
    if "_stop_words_id" not in state:
        return None
    return {name: part for name, part in state.items() if name != "_stop_words_id"}


BY_PACKAGE: dict[str, Callable[[Any], Any]] = {
    "msgspec": _msgspec,
    "numba": _numba,
    "numpy": _numpy,
    "pandas": _pandas,
    "polars": _polars,
    "pyarrow": _arrow,
    "pydantic": _pydantic,
    "sklearn": _sklearn,
    "torch": _torch,
}
