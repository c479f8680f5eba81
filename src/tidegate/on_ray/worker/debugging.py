"""Sets up a worker for `tidegate stack` and `tidegate debug`."""

from __future__ import annotations

import functools
import os
import select
import threading

import ray

from tidegate._os import procfs
from tidegate.debugging import bars, breakpoints, stacks


def debug_folder() -> str:
    session_folder = ray._private.worker._global_node.get_session_dir_path()
    return os.path.join(session_folder, f"tidegate-debug-{os.geteuid()}")


@functools.cache
def enter_worker() -> None:
    _keep_rays_debugger_out()
    breakpoints.enter_worker(debug_folder())
    bars.enter_worker()
    started = threading.Event()
    threading.Thread(target=_answer, args=(started,), name="tidegate-stacks", daemon=True).start()
    started.wait()


def _answer(started: threading.Event) -> None:
    try:
        responder = stacks.Responder(threading.get_native_id())
    finally:
        started.set()
    poller = select.poll()
    poller.register(responder.fd, select.POLLIN)
    while poller.poll()[0][1] == select.POLLIN:  # Or else the user's code has closed it.
        responder.answer()


def _keep_rays_debugger_out() -> None:
    """It listens on a network port. Ray has written its own hook over the user's choice."""
    if os.environ.pop(breakpoints.RAYS_POST_MORTEM, "") == "1":
        os.environ[breakpoints.POST_MORTEM] = "1"
    of_node = procfs.environment_at_start(os.getppid())
    given = of_node | ray.get_runtime_context().runtime_env.get("env_vars", {})
    chosen = given.get("PYTHONBREAKPOINT", "")
    os.environ["PYTHONBREAKPOINT"] = "" if chosen.startswith("ray.") else chosen
