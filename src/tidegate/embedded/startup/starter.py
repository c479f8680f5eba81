"""Decides at `init` how a job's workers come by their libraries, and forks the head if it may."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import sys
from collections.abc import Mapping

from tidegate._os import cgroups, processes
from tidegate.embedded import wire
from tidegate.embedded.forking import forkserver, hazards, inherited, libraries, seeds
from tidegate.embedded.forking.launch import FROM_A_TERMINAL
from tidegate.engine.specs import InitSpec, RuntimeEnv


class WarmStarter:
    """Make it before the cluster's folder and sockets are opened."""

    def __init__(self, spec: InitSpec) -> None:
        self._preload = spec.preload
        self._obstacle: str | None = None
        self.inherited_modules: list[str] = []
        if spec.address is not None:
            self._obstacle = "it joined a cluster that was running already"
        elif spec.runtime_env != RuntimeEnv():
            self._obstacle = "libraries may read what its runtime_env sets as they load"
        elif spec.preload is True:
            self._obstacle = inherited.obstacle(cgroups.memory_bytes(cgroups.Cgroups()))

    def fork_head(self, owner_fd: int, lock_fd: int) -> int | None:
        """Return the head's process id, or None if it must be a new interpreter."""
        if self._preload is not True or self._obstacle is not None:
            return None
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()  # type: ignore[union-attr]
        processes.flush_c_streams()
        # These go through every module, which after the fork would copy its pages.
        users = libraries.users_modules()
        seeds.find_generators(skipped=users)
        self.inherited_modules = list(sys.modules.keys() - users.keys())
        mask, collects = signal.pthread_sigmask(signal.SIG_BLOCK, FROM_A_TERMINAL), gc.isenabled()
        try:
            gc.disable()  # The child must not finalize our garbage as well.
            pid = forkserver.fork_quietly()
            if not pid:
                forkserver.run_and_exit(lambda: _become_head(owner_fd, lock_fd, users))
        except OSError as error:
            self._obstacle = f"it could not be forked ({error.strerror})"
            return None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            if collects:
                gc.enable()
        self._obstacle = hazards.after_fork()
        if self._obstacle is not None:  # The child does nothing until it is sent its settings.
            os.kill(pid, signal.SIGKILL)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)
            return None
        return pid

    def describe(self) -> wire.WarmStart:
        if self._preload is not True:
            return wire.WarmStart("named" if self._preload else "off", "", self._preload or ())
        if self._obstacle is not None:
            return wire.WarmStart("template", self._obstacle.encode(errors="replace").decode())
        packages = {name for name in self.inherited_modules if "." not in name}
        return wire.WarmStart("driver", "", tuple(filter(libraries.is_third_party, packages)))


def _become_head(owner_fd: int, lock_fd: int, users: Mapping[str, object]) -> None:
    inherited.forget_the_driver(frozenset({owner_fd, lock_fd}), users)
    from tidegate.embedded.startup import boot

    boot.run(owner_fd, lock_fd, "script")
