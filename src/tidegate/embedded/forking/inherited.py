"""Forking the engine from the driver: when that is safe, and what the child then forgets."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import fcntl
import gc
import os
import signal
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

from tidegate import _libraries
from tidegate._os import meminfo
from tidegate._sizes import MIB, format_size
from tidegate.embedded.forking import hazards, libraries, seeds
from tidegate.serialization import modules, serializers
from tidegate.usercode import inheritance

_MAX_HEAP_BYTES = 512 * MIB
_kept: list[object] = []
"""The driver's objects. Their finalizers must not run here too."""
_has_asked = False


def obstacle(memory_bytes: int) -> str | None:
    """Return why this process must not be forked for a cluster, or None."""
    global _has_asked
    is_repeat, _has_asked = _has_asked, True
    if is_repeat:
        return "it has called init() before"
    if threading.current_thread() is not threading.main_thread():
        return "init() was not called on its main thread"
    monitoring: Any = getattr(sys, "monitoring", None)
    if (
        sys.gettrace()
        or sys.getprofile()
        or (monitoring and any(map(monitoring.get_tool, range(6))))
    ):
        return "a debugger or profiler is attached"
    if reason := hazards.before_fork():
        return reason
    if (path := _output_file()) and _imported(libraries.users_modules()):
        return f"{path} is open, and one of its modules may write to that"
    heap_bytes = meminfo.anonymous_bytes(os.getpid())
    if heap_bytes > min(_MAX_HEAP_BYTES, memory_bytes // 8):
        return f"it holds {format_size(heap_bytes)}, which its copy would keep for good"
    return None


def forget_the_driver(own_fds: frozenset[int], users: Mapping[str, object]) -> None:
    """Make a child of the driver look like a new interpreter that has imported some libraries."""
    _close_files(own_fds)
    _reset_signals()
    _reset_exit_handlers()
    inheritance.in_this_copy.update(users)
    modules.of_the_driver.update(_imported(users))
    for name in users:
        del sys.modules[name]
    sys.modules["__main__"] = types.ModuleType("__main__")
    seeds.searched.move_to_end()
    sys.argv[:] = ["-c"]
    sys.path_importer_cache.clear()
    _reset_logging()
    # Libraries add filters for their own messages or categories, and programs for all.
    filters: Any = warnings.filters
    filters[:] = [
        (action, text, category, module, line)
        for action, text, category, module, line in filters
        if text or module or category.__module__ != "builtins" or _is_default(action, category)
    ]
    with contextlib.redirect_stderr(None):  # The driver has said which of them are invalid.
        warnings._processoptions(sys.warnoptions)  # type: ignore[attr-defined]
    _kept.append(serializers.custom.copy())
    serializers.custom.clear()
    gc.freeze()


def _output_file() -> str | None:
    """Name a file that this process has opened for writing. In a copy it leads to /dev/null."""
    handlers = getattr(sys.modules.get("logging"), "_handlerList", ())  # Records reach the driver.
    logs = {os.path.realpath(getattr(ref(), "baseFilename", os.devnull)) for ref in handlers}
    for fd in map(int, os.listdir("/proc/self/fd")):
        is_own = os.path.isfile(path := f"/proc/self/fd/{fd}") and not os.get_inheritable(fd)
        is_output = is_own and fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
        if is_output and os.readlink(path) not in logs:
            return os.readlink(path)
    return None


def _imported(users: Mapping[str, object]) -> dict[str, object]:
    """Return the modules that are no script, and whose import has ended."""
    specs = {name: _libraries.attributes_of(each).get("__spec__") for name, each in users.items()}
    return {
        name: users[name]
        for name, spec in specs.items()
        if not name.endswith("_main__") and not getattr(spec, "_initializing", False)
    }


def _is_default(action: str, category: type) -> bool:
    quiet = DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning
    return action == "ignore" and category in quiet


def _close_files(own_fds: frozenset[int]) -> None:
    hazards.disarm_descriptors(own_fds)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1):
        os.dup2(nowhere, fd)
    if nowhere > 2:
        os.close(nowhere)
    _kept.extend((sys.stdin, sys.stdout, sys.stderr))
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__


def _reset_signals() -> None:
    signal.set_wakeup_fd(-1)
    faulthandler.disable()
    for number in signal.valid_signals():
        if callable(handler := signal.getsignal(number)):
            _kept.append(handler)
            signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)


class _Everything:
    """Equals every exit handler, and keeps it, where `atexit._clear` would drop its object."""

    def __eq__(self, handler: object) -> bool:
        _kept.append(handler)
        return True


def _reset_exit_handlers() -> None:
    atexit.unregister(_Everything())  # type: ignore[arg-type]
    finalize: Any = weakref.finalize
    _kept.append(finalize._registry)
    finalize._registry, finalize._registered_with_atexit = {}, False
    if "logging" in sys.modules:
        atexit.register(sys.modules["logging"].shutdown)
    if "multiprocessing.util" in sys.modules:
        atexit.register(sys.modules["multiprocessing.util"]._exit_function)


def _reset_logging() -> None:
    logging: Any = sys.modules.get("logging")
    if logging is None:
        return
    loggers = logging.root.manager.loggerDict
    theirs = [logging.root]
    theirs += [loggers.pop(n) for n in list(loggers) if libraries.package_of(n) not in sys.modules]
    handlers = [handler for each in theirs for handler in getattr(each, "handlers", ())]
    _kept.append((theirs, handlers))
    logging._handlerList[:] = [ref for ref in logging._handlerList if ref() not in handlers]
    logging.root.handlers = []
    logging.root.setLevel(logging.WARNING)
