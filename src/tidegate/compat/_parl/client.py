"""`parl.connect`, and the client that it makes."""

from __future__ import annotations

import glob
import os
import shutil
import sys
import tempfile
from dataclasses import dataclass
from typing import Any

import psutil

import tidegate
from tidegate.api.lifecycle import engine_name
from tidegate.api.watching import snapshot

__version__ = "2.2.1"
"""The PARL whose API this is."""


@dataclass
class Client:
    master_address: str
    distributed_files: list[str]
    process_id: int

    @property
    def actor_num(self) -> int:
        job_id = tidegate.get_runtime_context().get_job_id()
        return sum(row.actors for row in snapshot("clients").clients if row.job_id == job_id)

    def destroy(self) -> None:
        disconnect()


_clients: list[Client] = []
"""The one client, which after a fork may be the parent's."""


def local_form(address: str) -> str:
    """xparl programs often name this machine by one of its IP addresses."""
    host, _, port = address.rpartition(":")
    own = (each.address for card in psutil.net_if_addrs().values() for each in card)
    return f"localhost:{port}" if host in own else address


def connect(master_address: str, distributed_files: list[str] | None = None) -> None:
    """Join the cluster. Instances can open `distributed_files`, which may be globs or folders."""
    patterns = [] if distributed_files is None else distributed_files
    if not isinstance(patterns, list):
        raise TypeError(f"distributed_files must be a list of paths, not {patterns!r}.")
    for pattern in patterns:
        if not glob.glob(pattern):
            raise ValueError(f"distributed_files has {pattern!r}, and no file here matches that.")
    if _clients and _clients[0].process_id == os.getpid() and tidegate.is_initialized():
        return
    if engine_name(None) == "embedded":  # Its workers see the files where they are.
        tidegate.init(local_form(master_address))
    else:
        with tempfile.TemporaryDirectory() as copies:
            tidegate.init(master_address, runtime_env=_with_files(patterns, copies))
    _clients[:] = [Client(master_address, patterns, os.getpid())]


def _with_files(patterns: list[str], copies: str) -> dict[str, Any]:
    """As in xparl, the modules beside the script go along too."""
    for module in glob.glob(os.path.join(glob.escape(os.path.dirname(sys.argv[0])), "*.py")):
        shutil.copy(module, copies)
    for path in (path for pattern in patterns for path in glob.glob(pattern)):
        if os.path.isabs(path) or os.path.normpath(path).startswith(os.pardir):
            raise ValueError(f"{path!r} cannot be sent to other hosts. Give a path below this one.")
        copy = os.path.join(copies, path)
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        if os.path.isdir(path):
            shutil.copytree(path, copy, dirs_exist_ok=True)
        else:
            shutil.copy(path, copy)
    return {"working_dir": copies}


def get_global_client() -> Client:
    """A forked child becomes a client of its own."""
    if not _clients:
        raise AssertionError("There is no client yet. Call parl.connect('localhost:PORT') first.")
    if _clients[0].process_id != os.getpid():
        connect(_clients[0].master_address, _clients[0].distributed_files)
    return _clients[0]


def disconnect() -> None:
    if _clients:
        _clients.clear()
        tidegate.shutdown()
