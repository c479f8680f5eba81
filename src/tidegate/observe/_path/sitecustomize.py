"""Under `tidegate run --report`: tells the command of the program's last error. Python runs it."""

import contextlib
import importlib.machinery
import importlib.util
import os
import sys


def _tell(text: str, name: str = os.environ.get("_TIDEGATE_ANNOUNCE", "")) -> None:
    import socket

    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(30)
        connection.connect(f"\0{name}")
        connection.sendall(f"exit - - {text}".encode(errors="backslashreplace"))
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)


def _begin() -> None:
    folder = os.path.dirname(__file__)
    sys.path.remove(folder)
    os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].removeprefix(folder).removeprefix(":")
    spec = importlib.util.spec_from_file_location("_", f"{folder}/../last_words.py")
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(last_words := importlib.util.module_from_spec(spec))
    last_words.at_exit(_tell)
    if importlib.machinery.PathFinder.find_spec(__name__):  # The one that this has hidden.
        del sys.modules[__name__]
        importlib.import_module(__name__)


_begin()
