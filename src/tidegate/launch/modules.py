"""The modules beside a script, and their copies on hosts that do not have them."""

from __future__ import annotations

import hashlib
import io
import os
import zipfile
from collections.abc import Iterator, Sequence

from tidegate._sizes import MIB, format_size

_CODE = (".py", ".so")
_MAX_DATA_FILE_BYTES = MIB
_MAX_BYTES = 64 * MIB


def folder_of(program: Sequence[str]) -> str:
    """Return the folder that Python puts first on the path of `python *program`."""
    for word in program:
        if word[:2] in ("-m", "-c"):
            break
        if os.path.exists(word):
            path = os.path.realpath(word)
            return path if os.path.isdir(path) else os.path.dirname(path)
    return os.getcwd()


def _files(folder: str, is_package: bool = False, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield code, and small files in packages. Folders with no code are not looked below."""
    real = os.path.realpath(folder)
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError:
        return
    names = {entry.name for entry in entries}
    is_package |= bool(above) and "__init__.py" in names
    if real in above or not (is_package or not above or any(n.endswith(_CODE) for n in names)):
        return
    for entry in entries:
        if entry.name.startswith((".", "__pycache__")):
            continue
        if entry.is_dir() and entry.name.isidentifier():
            yield from _files(entry.path, is_package, (*above, real))
        elif entry.is_file() and os.access(entry, os.R_OK):
            is_data = is_package and entry.stat().st_size <= _MAX_DATA_FILE_BYTES
            if is_data or entry.name.endswith(_CODE):
                yield entry.path


def digest(folder: str) -> str:
    """Two hosts that get the same have the same modules there. Only code is looked at."""
    found = hashlib.sha256()
    for path in _files(folder):
        if path.endswith(_CODE):
            status = os.stat(path)
            found.update(os.fsencode(f"{path}\0{status.st_size}\0{int(status.st_mtime)}\0"))
    return found.hexdigest()


def pack(folder: str) -> bytes:
    paths = list(_files(folder))
    if (size_bytes := sum(map(os.path.getsize, paths))) > _MAX_BYTES:
        raise ValueError(
            f"The modules in {folder} come to {format_size(size_bytes)}, and at most "
            f"{format_size(_MAX_BYTES)} are copied to a host that lacks them. Give the script a "
            "folder of its own, or put that folder on every host with `rsync -a`."
        )
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path in paths:
            archive.write(path, os.path.relpath(path, folder))
    return packed.getvalue()


def unpack(packed: bytes, folder: str) -> None:
    os.mkdir(folder)
    with zipfile.ZipFile(io.BytesIO(packed)) as archive:
        archive.extractall(folder)
