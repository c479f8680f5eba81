"""Makes a freshly forked process look like its driver, as its `runtime_env` amends that."""

from __future__ import annotations

import faulthandler
import io
import os
import sys
from collections.abc import Callable
from typing import Any

from tidegate.embedded import fileio, wire

_THREAD_POOLS = ("OMP", "MKL", "OPENBLAS", "NUMEXPR")
_READ_AT_START = ("LD_", "PYTHON", "MALLOC_", "GLIBC_")


def environ_for(job: wire.JobConfig, kind: wire.WorkerKind) -> dict[bytes, bytes]:
    environ = {os.fsdecode(key): os.fsdecode(value) for key, value in job.environ.items()}
    given = {key: _expand(value, environ) for key, value in kind.runtime_env.env_vars}
    environ |= given
    if "OMP_NUM_THREADS" not in environ:  # The others fall back on it, so the user's word holds.
        for pool in _THREAD_POOLS:
            environ.setdefault(f"{pool}_NUM_THREADS", str(kind.threads))
    if kind.gpu_devices:
        environ["CUDA_VISIBLE_DEVICES"] = ",".join(kind.gpu_devices)
    return {os.fsencode(key): os.fsencode(value) for key, value in environ.items()}


def _expand(value: str, environ: dict[str, str]) -> str:
    """Replace ${NAME}, as Ray does, so that a path can be added to."""
    import re

    return re.sub(r"\$\{(\w+)\}", lambda match: environ.get(match[1], ""), value)


def needs_fresh_interpreter(kind: wire.WorkerKind) -> bool:
    """Say whether a variable is set that only a starting process reads."""
    return any(key.startswith(_READ_AT_START) for key, _ in kind.runtime_env.env_vars)


def enter(job: wire.JobConfig, kind: wire.WorkerKind) -> None:
    environ = environ_for(job, kind)
    for key in os.environb.keys() - environ.keys():
        del os.environb[key]
    os.environb.update(environ.items() - os.environb.items())
    runtime_env = kind.runtime_env
    first = [runtime_env.working_dir] if runtime_env.working_dir else []
    first += [
        p if p.endswith((".whl", ".zip")) else os.path.dirname(p) for p in runtime_env.py_modules
    ]
    first += filter(None, dict(runtime_env.env_vars).get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:] = [*first, *map(os.fsdecode, job.sys_path)]
    try:
        os.chdir(runtime_env.working_dir or job.cwd)
    except OSError:
        if runtime_env.working_dir:
            raise


def redirect_output(start: wire.WorkerStart) -> None:
    for number, pipe in ((1, start.stdout), (2, start.stderr)):
        with fileio.borrowed(pipe, os.O_WRONLY) as fd:
            os.dup2(fd, number)


def label_output(label: Callable[[], str]) -> None:
    """Have what Python code prints leave at once, marked with the task that printed it."""
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(_Labelled(fd, label), "utf-8", "backslashreplace", write_through=True)
        for fd in (1, 2)
    )
    faulthandler.enable(2)


def _label_mark(label: str) -> bytes:
    """Return the bytes that tell our node which task writes what follows."""
    return b"\0\x01" + label.replace("\0", "").encode(errors="replace")[:400] + b"\0"


class _Labelled(io.FileIO):
    def __init__(self, fd: int, label: Callable[[], str]) -> None:
        super().__init__(fd, "w", closefd=False)
        self._label = label
        self._pipe = os.fstat(fd).st_ino

    def write(self, data: Any) -> int:
        fd = self.fileno()
        # The user may have pointed the descriptor elsewhere, where a mark would be litter.
        mark = _label_mark(self._label()) if os.fstat(fd).st_ino == self._pipe else b""
        rest = memoryview(mark + bytes(data))
        size = len(rest) - len(mark)
        while size and rest:
            rest = rest[os.write(fd, rest) :]
        return size
