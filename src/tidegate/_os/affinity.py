"""Which cores this process was given, before OpenMP bound its main thread to one of them."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
from collections.abc import Iterator

from tidegate._os.calls import read_file

BINDING_VARIABLES = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"
_RUNTIME = re.compile(rb" (/.*/lib[gi]?omp[^/\n]*\.so[.\d]*)\n")


def given_cores() -> set[int]:
    """OpenMP's places are made of the cores that the process had when it was loaded."""
    cores = os.sched_getaffinity(0)
    if len(cores) == os.cpu_count() or not any(name in os.environ for name in BINDING_VARIABLES):
        return cores
    for path in set(_RUNTIME.findall(read_file("/proc/self/maps"))):
        with contextlib.suppress(OSError, AttributeError):
            runtime = ctypes.CDLL(os.fsdecode(path), os.RTLD_NOLOAD)
            for place in range(runtime.omp_get_num_places()):
                ids = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
                runtime.omp_get_place_proc_ids(place, ids)
                cores.update(ids)
    return cores


@contextlib.contextmanager
def unbound() -> Iterator[None]:
    """A process that this thread starts meanwhile may use all of `given_cores`."""
    bound, given = os.sched_getaffinity(0), given_cores()
    if bound != given:
        os.sched_setaffinity(0, given)
    try:
        yield
    finally:
        if bound != given:
            os.sched_setaffinity(0, bound)
