"""Finds a dataset's files, and opens them whatever they are packed in."""

from __future__ import annotations

import contextlib
import datetime
import fnmatch
import glob
import io
import lzma
import os
import re
import tarfile
import urllib.parse
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.fs

_DATA_FILE = re.compile(
    r"\.(parquet|parq|pq|csv|tsv|libsvm|svm)(\.tar)?(\.(gz|bz2|xz|zst|lz4|zip))?$", re.IGNORECASE
)
_CODECS = {
    rb"\x1f\x8b": "gzip",
    rb"BZh\d(1AY&SY|\x17rE8P)": "bz2",
    rb"\x28\xb5\x2f\xfd": "zstd",
    rb"\x04\x22\x4d\x18": "lz4",
}
_CHUNK_BYTES = 1 << 16
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
UNPACKING_ERRORS = (EOFError, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)


@dataclass
class File:
    filesystem: Any
    path: str

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        """Yield its bytes, unpacked. Its first bytes tell how it is packed, and not its name."""
        with contextlib.ExitStack() as opened:
            stream = self._decompressed(opened)
            is_tar = stream.read(262)[257:] == b"ustar"
            stream = self._decompressed(opened)
            if is_tar:
                archive = opened.enter_context(tarfile.open(fileobj=stream, mode="r|"))
                name = _only_table([member.name for member in archive if member.isfile()])
                stream = self._decompressed(opened)
                archive = opened.enter_context(tarfile.open(fileobj=stream, mode="r|"))
                stream = archive.extractfile(next(m for m in archive if m.name == name))
            yield stream

    def _decompressed(self, opened: contextlib.ExitStack) -> Any:
        raw = opened.enter_context(self.filesystem.open_input_file(self.path))
        magic = raw.read(10)
        raw.seek(0)
        for pattern, codec in _CODECS.items():
            if re.match(pattern, magic):
                return opened.enter_context(pa.CompressedInputStream(raw, codec))
        if magic.startswith(b"\xfd7zXZ"):
            return opened.enter_context(lzma.open(raw))
        if not magic.startswith(b"PK\x03\x04"):
            return raw
        archive = opened.enter_context(zipfile.ZipFile(raw))
        if {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
            raise ValueError("it is a spreadsheet. Save its sheet as CSV")
        name = _only_table([name for name in archive.namelist() if not name.endswith("/")])
        try:
            return opened.enter_context(archive.open(name))
        except RuntimeError as error:  # A password, or a method that Python lacks.
            raise ValueError(f"it cannot be unpacked ({error}). Unpack it first") from None

    @contextlib.contextmanager
    def open_text(self, encoding: str, errors: str = "strict") -> Iterator[Any]:
        with self.open() as stream:
            buffered = io.BufferedReader(_Readable(stream.read), _CHUNK_BYTES)
            yield io.TextIOWrapper(buffered, encoding, errors, newline="")

    def detect_encoding(self) -> str:
        """Tell which of Unicode's it is. Older encodings can only be guessed, and must be given."""
        import chardet

        with self.open() as stream:
            sample = stream.read(_CHUNK_BYTES).rstrip(b"\x1a")
        encoding = chardet.detect(sample, include_encodings=_ENCODINGS)["encoding"]
        if encoding is None:
            raise ValueError(
                "it is neither Parquet nor text. Save it as CSV, or give its encoding="
            )
        return encoding if encoding.lower().startswith("utf") else "utf-8"

    def describe_undecodable(self, encoding: str) -> str:
        where = "it"
        with contextlib.suppress(UnicodeError), self.open_text(encoding, "replace") as lines:
            where = next((f"line {n}" for n, line in enumerate(lines, 1) if "\ufffd" in line), "it")
        return (
            f"{where} is not {encoding} text. Save it as UTF-8, or give its encoding=, which is "
            "'cp1252' for what Excel saves in Western Europe and the Americas"
        )


class _Readable(io.RawIOBase):
    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def _only_table(names: list[str]) -> str:
    visible = [name for name in names if not re.search(r"(^|/)(\.[^/]|__MACOSX)", name)]
    tables = [name for name in visible if _DATA_FILE.search(name)] or visible
    if len(tables) != 1:
        raise ValueError(f"it is an archive of {len(tables)} files, {tables[:3]}. Unpack it first")
    return tables[0]


def find(source: str, filesystem: Any) -> tuple[str, list[File]]:
    """Return the folder in which the search began, and the files in their natural order."""
    path = source
    if filesystem is None and "://" in source:
        filesystem, path = pyarrow.fs.FileSystem.from_uri(source)
    elif filesystem is None:
        filesystem, path = pyarrow.fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(source))

    def below(folder: str, recursive: bool) -> list[str]:
        selector = pyarrow.fs.FileSelector(folder, allow_not_found=True, recursive=recursive)
        found = (info.path for info in filesystem.get_file_info(selector) if info.is_file)
        return [name for name in found if not re.search(r"/[._]", name[len(folder) :])]

    kind, folder = filesystem.get_file_info(path).type, path.rpartition("/")[0]
    paths = [path] if kind == pyarrow.fs.FileType.File else []
    if kind == pyarrow.fs.FileType.Directory:
        folder = path.rstrip("/")
        paths = [name for name in below(folder, True) if _DATA_FILE.search(name)]
    elif not paths and glob.has_magic(path):
        folder = re.split(r"[*?\[]", path)[0].rpartition("/")[0]
        deep = "**" in path
        paths = [
            name
            for name in below(folder, deep or "/" in path[len(folder) + 1 :])
            if fnmatch.fnmatchcase(name, path.replace("**/", "*"))
            and (deep or name.count("/") == path.count("/"))
        ]
    if not paths:
        raise FileNotFoundError(f"No Parquet or CSV file was found at {source!r}.")
    return folder, [File(filesystem, name) for name in sorted(paths, key=_natural)]


def _natural(path: str) -> list[Any]:
    """Sort part-2 before part-10."""
    return [int(text) if i % 2 else text for i, text in enumerate(re.split(r"([0-9]+)", path))]


def folder_keys(paths: list[str]) -> list[dict[str, Any]]:
    """Return for each path what its `key=value` folders say. A key has one type in all paths."""
    unquote = urllib.parse.unquote
    found: list[dict[str, Any]] = [
        {unquote(k): unquote(v) for k, v in re.findall(r"(?:^|(?<=/))([^/=]+)=([^/]*)(?=/)", path)}
        for path in paths
    ]
    for key in {key for keys in found for key in keys}:
        texts = {keys[key] for keys in found if key in keys} - {"", "__HIVE_DEFAULT_PARTITION__"}
        values = _typed(texts)
        for keys in (keys for keys in found if key in keys):
            keys[key] = values.get(keys[key])
    return found


def _typed(texts: set[str]) -> dict[str, Any]:
    parsers: list[Callable[[str], Any]] = [
        lambda text: pa.scalar(text).cast(pa.int64()).as_py(),
        lambda text: pa.scalar(text).cast(pa.float64()).as_py(),
        lambda text: pa.scalar(text).cast(pa.bool_()).as_py(),
        datetime.datetime.fromisoformat,
    ]
    for parse in parsers:
        with contextlib.suppress(ValueError):
            return {text: parse(text) for text in texts}
    return {text: text for text in texts}
