"""Starting and ending this process's session."""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Never, Self

from tidegate._locks import RLock
from tidegate._names import suggest
from tidegate._sizes import MIB, parse_size
from tidegate.api import announcing, checks
from tidegate.api.resource_names import likely_meant
from tidegate.engine import current
from tidegate.engine.protocol import Engine
from tidegate.engine.specs import InitSpec, NodeSpec
from tidegate.exceptions import RayTaskError, TidegateWarning
from tidegate.serialization import read_only
from tidegate.serialization.error_text import with_summary

# By name, so that neither the API nor `import tidegate` depends on any engine.
_ENGINES = {
    "embedded": "tidegate.embedded.startup.connect",
    "inline": "tidegate.inline.engine",
    "ray": "tidegate.on_ray.driver.connect",
}

_lock = RLock()

after_init: list[Callable[[], object]] = []
before_looking: list[Callable[[], object]] = []
"""Each tells the cluster what this process has held back: before its snapshots, and its end."""
at_end: list[Callable[[str | None], object]] = []
"""Each is called before a shutdown, with the traceback if an exception is the cause."""
before_shutdown: set[Callable[[], object]] = set()
"""Each ends something that uses the engine, and may add another."""
before_cancel_all: set[Callable[[], object]] = set()
"""Each cancels calls that the engine has not been sent yet."""


class Connection:
    """What `init` returns. As a context manager, it shuts down at the end."""

    dashboard_url = None
    """`init` starts no dashboard. `tidegate dashboard` does."""

    def __init__(self, connected: Engine) -> None:
        context = connected.context()
        self.address_info = {
            "address": context.address,
            "gcs_address": context.address,
            "node_id": context.node_id,
            "node_ip_address": context.host,
        }

    def __getitem__(self, key: str) -> str:
        return self.address_info[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self.address_info.get(key, default)

    def keys(self) -> Iterable[str]:
        return self.address_info.keys()

    def values(self) -> Iterable[str]:
        return self.address_info.values()

    def items(self) -> Iterable[tuple[str, str]]:
        return self.address_info.items()

    def disconnect(self) -> None:
        shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        shutdown()


def node_spec(
    num_cpus: float | None = None,
    num_gpus: int | None = None,
    resources: dict[str, float] | None = None,
    object_store_memory: int | str | None = None,
    memory: int | str | None = None,
    labels: dict[str, str] | None = None,
    object_spilling_directory: str | os.PathLike[str] | None = None,
    *,
    warn: bool = True,
) -> NodeSpec:
    """Check a node's options. With `warn`, also look for misspelt ones among `resources`."""

    def size(value: object, name: str, least_mib: int) -> int | None:
        if value is not None and parse_size(value, name) < least_mib * MIB:
            raise ValueError(f"{name}={value!r} is under {least_mib} MiB. A number counts bytes.")
        return None if value is None else parse_size(value, name)

    if num_gpus is not None and checks.amount(num_gpus, "num_gpus") % 1:
        raise ValueError(f"A node's num_gpus must be a whole number, not {num_gpus!r}.")
    custom = checks.custom_resources({} if resources is None else resources)
    options = {
        "CPU": ("num_cpus", num_cpus),
        "GPU": ("num_gpus", num_gpus),
        "memory": ("memory", memory),
        "object_store_memory": ("object_store_memory", object_store_memory),
    }
    for name in custom if warn else ():
        if (meant := likely_meant(name)) and options[meant][1] is None:
            text = f"{name!r} in resources is taken for a custom resource."
            advice = f"Did you mean the option {options[meant][0]}?"
            warnings.warn(f"{text} {advice}", TidegateWarning, stacklevel=3)
    spill_folder = object_spilling_directory
    if spill_folder is not None:
        spill_folder = checks.folder(spill_folder, "object_spilling_directory")
    return NodeSpec(
        num_cpus=None if num_cpus is None else checks.amount(num_cpus, "num_cpus"),
        num_gpus=None if num_gpus is None else int(num_gpus),
        resources=custom,
        object_store_bytes=size(object_store_memory, "object_store_memory", 1),
        memory_bytes=size(memory, "memory", 64),
        labels=checks.strings({} if labels is None else labels, "labels"),
        spill_folder=spill_folder,
    )


def init(
    address: str | None = None,
    *,
    num_cpus: float | None = None,
    num_gpus: int | None = None,
    resources: dict[str, float] | None = None,
    labels: dict[str, str] | None = None,
    object_store_memory: int | str | None = None,
    memory: int | str | None = None,
    object_spilling_directory: str | os.PathLike[str] | None = None,
    namespace: str | None = None,
    runtime_env: dict[str, Any] | None = None,
    ignore_reinit_error: bool = False,
    log_to_driver: bool = True,
    engine: str | None = None,
    preload: bool | Sequence[str] | None = None,
    **unknown: Never,
) -> Connection:
    """Start a cluster for this program, or join one. The first use of tidegate calls this itself.

    Args:
        address: "HOST:PORT" or "auto" joins a running cluster, and "local" starts one.
            The default is `TIDEGATE_ADDRESS`, or else "local".
        num_cpus: By default, what the machine or its container allows.
        num_gpus: By default, the GPUs found.
        resources: The node's custom resources.
        labels: The node's labels, for `label_selector`.
        object_store_memory: The size of the store; by default 30% of the memory.
        memory: A budget for the workers' own memory, all together.
        object_spilling_directory: Where objects go that do not fit the store; by default TMPDIR.
        namespace: Where the names of actors and groups are looked up; by default a new one.
        runtime_env: Variables, folders, packages and a set-up hook for all workers of this job.
        ignore_reinit_error: Whether a second call does nothing, rather than raise.
        log_to_driver: Whether workers' output is printed here.
        engine: "embedded", for one machine; "ray"; or "inline", which runs all in this process, for
            tests. The default is `TIDEGATE_ENGINE`, or else "embedded", except in one of Ray's
            workers.
        preload: With True, workers are born with the libraries that the driver or other workers
            have imported. With False each imports its own, and with a list of modules they are
            born with just those. The default is True, unless `TIDEGATE_PRELOAD` is 0.
    """
    for name in unknown:
        known = init.__code__.co_varnames[: 1 + init.__code__.co_kwonlyargcount]
        raise TypeError(f"init() does not take {name!r}. {suggest(name, known)}")
    with _lock:
        if current.engine is not None:
            if ignore_reinit_error:
                return Connection(current.engine)
            raise RuntimeError(
                "tidegate is initialized already, by init() or by its first use. Call shutdown() "
                "first, or pass ignore_reinit_error=True."
            )
        address = address or os.environ.get("TIDEGATE_ADDRESS") or "local"
        sizes = object_store_memory, memory
        node = node_spec(num_cpus, num_gpus, resources, *sizes, labels, object_spilling_directory)
        if address == os.environ.get("_TIDEGATE_LAUNCHED") and node != NodeSpec():
            text = "init() joins the job's cluster, and ignores the options that describe a node."
            warnings.warn(text, TidegateWarning, stacklevel=2)
            node = NodeSpec()
        if checks.text(address, "address") != "local" and node != NodeSpec():
            raise ValueError(
                f"init() joins the running cluster at {address!r}, and cannot set its resources, "
                "labels, memory or spill folder. Give those where its nodes are started."
            )
        spec = InitSpec(
            address=None if address == "local" else address,
            node=node,
            namespace=None if namespace is None else checks.text(namespace, "namespace"),
            runtime_env=checks.runtime_env({} if runtime_env is None else runtime_env),
            log_to_driver=checks.flag(log_to_driver, "log_to_driver"),
            preload=_preload(preload),
        )
        if engine is None and spec == InitSpec(preload=spec.preload) and _is_ray_worker():
            engine = "ray"
        connected: Engine = engine_module(engine).connect(spec)
        current.engine = connected
        if connected.is_driver:
            _calls().start_session()
            read_only.explain_when_uncaught()
            announcing.announce(connected)
            if os.environ.get(announcing.PROFILE_VARIABLE) and connected.name != "inline":
                importlib.import_module("tidegate.observe.profiled_driver").Driver(connected)
        atexit.unregister(shutdown)
        atexit.register(shutdown)
        for hook in after_init:
            hook()
        return Connection(connected)


def _preload(given: Any) -> bool | tuple[str, ...]:
    if given is None:
        text = os.environ.get("TIDEGATE_PRELOAD") or "1"
        if text not in ("0", "1"):
            raise ValueError(f"TIDEGATE_PRELOAD must be 0 or 1, not {text!r}.")
        return text == "1"
    if isinstance(given, bool):
        return given
    if not isinstance(given, list | tuple) or not all(isinstance(name, str) for name in given):
        raise TypeError(f"preload takes True, False or a list of modules' names, not {given!r}.")
    from importlib.util import find_spec

    for name in given:
        package = name.partition(".")[0]
        if package not in sys.modules and not (package and find_spec(package)):
            raise ValueError(f"preload names {name!r}, but there is no such module. Install it.")
    return tuple(given)


def _is_ray_worker() -> bool:
    worker = getattr(sys.modules.get("ray._private.worker"), "global_worker", None)
    return worker is not None and worker.mode == sys.modules["ray"].WORKER_MODE


def engine_name(given: str | None) -> str:
    name = given or os.environ.get("TIDEGATE_ENGINE") or "embedded"
    if name not in _ENGINES:
        raise ValueError(f"There is no engine {name!r}. {suggest(name, _ENGINES)}")
    return name


def engine_module(name: str | None) -> Any:
    return importlib.import_module(_ENGINES[engine_name(name)])


def shutdown() -> None:
    """End the session. A cluster that `init` started stops; one that it joined goes on."""
    with _lock:
        ending = current.engine
        if ending is not None and ending.is_driver:
            try:
                _calls().end_session()
                for tell in before_looking:
                    tell()
                ending.tell_of_end(error := _failure())
                for hook in list(at_end):
                    hook(error)
                if error is not None:
                    announcing.announce_failure(ending, error)
                while stops := list(before_shutdown):
                    before_shutdown.difference_update(stops)
                    for stop in stops:
                        stop()
                if recording := sys.modules.get("tidegate.debugging.recording"):
                    recording.flush()
                ending.shutdown()
            finally:
                current.engine = None
                if settings := sys.modules.get("tidegate.debugging.log_settings"):
                    settings.flush_records()
                if screen := sys.modules.get("tidegate.debugging.screen"):
                    screen.close()


def _calls() -> Any:
    """The engine has loaded this, and `import tidegate` should not."""
    return importlib.import_module("tidegate.usercode.calls")


def _failure() -> str | None:
    """Return the traceback of the exception over which the program shuts down, if there is one."""
    error = sys.exception()
    is_exiting = not threading.main_thread().is_alive()
    if error is None and is_exiting and not hasattr(sys, "ps1"):
        error = getattr(sys, "last_value", None)  # At a prompt, the last error has ended nothing.
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return None
    import traceback

    cause = error.cause if isinstance(error, RayTaskError) else error
    return (
        with_summary("".join(traceback.format_exception(error)), cause)
        .encode(errors="backslashreplace")
        .decode()
    )


def is_initialized() -> bool:
    """Say whether this process is connected to a cluster."""
    return current.engine is not None


def engine() -> Engine:
    """Return this process's engine, starting one if there is none."""
    if current.connected() is None:
        init(ignore_reinit_error=True)
    assert current.engine is not None
    return current.engine


def _after_fork() -> None:
    global _lock
    _lock = RLock()
    at_end.clear()
    before_shutdown.clear()
    before_cancel_all.clear()
    inherited, current.engine = current.engine, None
    if inherited is not None:
        inherited.disown()
        if inherited.name == "embedded":
            current.join = functools.partial(_join_after_fork, inherited)


def _join_after_fork(inherited: Engine) -> None:
    parent = inherited.context()
    _join_for_parent(parent.address, parent.namespace, parent.runtime_env)


def _join_for_parent(address: str, namespace: str, env: dict[str, Any] | None = None) -> None:
    """A child that has outlived its parent's cluster is as one that never had any."""
    with _lock, contextlib.suppress(ConnectionError):
        try:
            if current.engine is None:
                init(address, namespace=namespace, runtime_env=env, engine="embedded")
        finally:
            current.join = None


current.join_for_parent = _join_for_parent

os.register_at_fork(after_in_child=_after_fork)
