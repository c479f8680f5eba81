"""Makes a freshly forked process look like its driver, as its `runtime_env` amends that."""

from __future__ import annotations

import os
import site
import sys
import time
from collections.abc import Mapping
from typing import NoReturn

from tidegate._os import affinity, descriptors, pages
from tidegate.embedded import wire
from tidegate.embedded.forking.launch import python_command
from tidegate.embedded.transport import fileio

_THREAD_POOLS = ("OMP", "MKL", "OPENBLAS", "NUMEXPR")
_READ_AT_START = ("LD_", "PYTHON", "MALLOC_", "GLIBC_", "LC_")

_variables: dict[bytes, bytes] = {}
_has_entered = False


def environ_for(job: wire.JobConfig, kind: wire.WorkerKind) -> dict[bytes, bytes]:
    environ = {os.fsdecode(key): os.fsdecode(value) for key, value in job.environ.items()}
    for key in affinity.BINDING_VARIABLES:  # All workers would bind to the same first core.
        environ.pop(key, None)
    for key, value in kind.runtime_env.env_vars:
        environ[key] = _expand(value, environ)
    if packages := kind.runtime_env.package_folder:
        for key, first in (("PYTHONPATH", packages), ("PATH", os.path.join(packages, "bin"))):
            environ[key] = os.pathsep.join(filter(None, (first, environ.get(key))))
    environ = with_thread_counts(environ, kind.threads)
    if kind.gpu_devices:
        environ["CUDA_VISIBLE_DEVICES"] = ",".join(kind.gpu_devices)
    return {os.fsencode(key): os.fsencode(value) for key, value in environ.items()}


def with_thread_counts(environ: dict[str, str], threads: int) -> dict[str, str]:
    names = ["POLARS_MAX_THREADS", "NUMBA_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"]
    if "OMP_NUM_THREADS" not in environ:  # The others fall back on it, so the user's word holds.
        names += (f"{pool}_NUM_THREADS" for pool in _THREAD_POOLS)
    return dict.fromkeys(names, str(threads)) | environ


def _expand(value: str, environ: dict[str, str]) -> str:
    """Replace $NAME and ${NAME}, as Ray does. If it is not set, the first stays as it is."""
    import re

    def value_of(match: re.Match[str]) -> str:
        return environ.get(match[1], "") if match[1] else environ.get(match[2], match[0])

    return re.sub(r"\$\{(\w+)\}|\$(\w+)", value_of, value, flags=re.ASCII)


def needs_fresh_interpreter(kind: wire.WorkerKind) -> bool:
    """Say whether it has packages of its own, or a variable that only a starting process reads."""
    env = kind.runtime_env
    return bool(env.package_folder) or any(
        key == "LANG" or key.startswith(_READ_AT_START) for key, _ in env.env_vars
    )


def start_interpreter(
    module: str, payload: bytes, environ: Mapping[bytes, bytes], *arguments: str
) -> NoReturn:
    """Become a new interpreter that runs a module's `main`, which calls `read_payload`."""
    fd = pages.anonymous_file("tidegate-start", 0)
    descriptors.write_all(fd, payload)
    os.set_inheritable(fd, True)
    command = python_command(module, str(fd), *arguments)
    os.execve(command[0], command, environ)


def read_payload() -> bytes:
    with open(int(sys.argv[1]), "rb") as file:
        file.seek(0)
        return file.read()


def set_variables(environ: dict[bytes, bytes]) -> None:
    """Change just what differs from the last call. Libraries may have added their own since."""
    global _variables
    if environ is not _variables:
        before, _variables = _variables or dict(os.environb), environ
        for key in before.keys() - environ.keys():
            os.environb.pop(key, None)
        os.environb.update(environ.items() - before.items())
        if before.get(b"TZ") != environ.get(b"TZ"):
            time.tzset()
        if before.get(b"TMPDIR") != environ.get(b"TMPDIR") and "tempfile" in sys.modules:
            vars(sys.modules["tempfile"])["tempdir"] = None


def enter_folders(job: wire.JobConfig, kind: wire.WorkerKind) -> None:
    global _has_entered
    if _has_entered:  # A template has, and its libraries may have added to the path since.
        return
    _has_entered = True
    runtime_env = kind.runtime_env
    first = [runtime_env.working_dir] if runtime_env.working_dir else []
    first += [
        p if p.endswith((".whl", ".zip")) else os.path.dirname(p) for p in runtime_env.py_modules
    ]
    if runtime_env.package_folder or "PYTHONPATH" in dict(runtime_env.env_vars):
        first += filter(None, os.environ["PYTHONPATH"].split(os.pathsep))
    sys.path[:] = [*first, *map(os.fsdecode, job.sys_path)]
    if runtime_env.package_folder:
        site.addsitedir(runtime_env.package_folder)  # For its .pth files.
    try:
        os.chdir(runtime_env.working_dir or job.cwd)
    except OSError:
        if runtime_env.working_dir:
            raise


def redirect_output(start: wire.WorkerStart) -> None:
    for number, pipe in ((1, start.stdout), (2, start.stderr)):
        with fileio.borrowed(pipe, os.O_WRONLY) as fd:
            os.dup2(fd, number)
