"""A Ray cluster for one program. Its head is on this machine, where the program runs.

All agents start at once. Each host then has a thread, which brings it back whenever it is lost.
"""

from __future__ import annotations

import functools
import ipaddress
import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Self

from tidegate.compat import _finder
from tidegate.launch import children, joining, messages, modules
from tidegate.launch.hosts import Host
from tidegate.launch.link import HostError, Link
from tidegate.launch.notices import say

_HELLO_TIMEOUT_S, _START_TIMEOUT_S, _STOP_TIMEOUT_S = 90.0, 180.0, 8.0
_SILENCE_S = 20.0
_FIRST_RETRY_S, _LAST_RETRY_S = 1.0, 15.0
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray would take up to a minute to give up on a host, and the work on it would wait.
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "4000",
    # And a task that was sent to it would be waited for seven minutes.
    "RAY_grpc_client_keepalive_time_ms": "5000",
    "RAY_grpc_client_keepalive_timeout_ms": "20000",
}
_PASSED_ON = (b"RAY_", b"TIDEGATE_", b"PYTHONPATH", b"PYTHONUNBUFFERED")
_NOT_PASSED_ON = (b"RAY_ADDRESS", b"TIDEGATE_ADDRESS", b"RAY_AUTH_TOKEN_PATH")

LAUNCHED = "_TIDEGATE_LAUNCHED"
"""The address at which `init` ignores the options of a node, and does not refuse them."""


class Cluster:
    """Entering it returns once every host has been checked and the first can work."""

    def __init__(self, hosts: Sequence[Host], program: Sequence[str]) -> None:
        self._versions = messages.versions()
        if self._versions["Ray"] is None:
            raise ImportError("Several hosts need Ray, here and on each. Install `tidegate[ray]`.")
        self._here = next((host for host in hosts if host.is_here), None)
        self._others = [host for host in hosts if not host.is_here]
        self._folder = modules.folder_of(program)
        self._digest = modules.digest(self._folder)
        self._packed = functools.cache(functools.partial(modules.pack, self._folder))
        self.token = secrets.token_hex(32)
        self._settings = {name: os.environ.get(name, value) for name, value in _SETTINGS.items()}
        self._settings |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self.token}
        self.address = self._head_folder = ""
        self.on_loss_of_head: Callable[[], object] = bool

        self._changed = threading.Condition()
        self._links: dict[Host | None, Link] = {}
        """The head's is under None."""
        self._greeted: dict[Host, str | None] = {}
        self._reached: set[Host] = set()
        self._failures: dict[Host | None, str] = {}
        self._can_work = self._has_started = self._is_closing = False

    def environment(self) -> dict[str, str]:
        """Return the program's."""
        ours = _finder.environment("ray") | self._settings
        ours["PYTHONPATH"] = os.pathsep.join([joining.PATH, ours["PYTHONPATH"]])
        ours |= dict.fromkeys(("RAY_ADDRESS", "TIDEGATE_ADDRESS", LAUNCHED), self.address)
        return {**os.environ, **ours, "RAY_TMPDIR": self._head_folder}

    def __enter__(self) -> Self:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, children.FORWARDED)
        threading.Thread(target=self._keep_head, daemon=True).start()
        for host in self._others:
            threading.Thread(target=self._keep, args=(host,), daemon=True).start()
        try:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            with self._changed:
                self._changed.wait_for(self._has_an_outcome)
                if self._failures:
                    raise HostError("\n".join(sorted(self._failures.values())))
                self._has_started = True
        except BaseException:
            self.__exit__()
            raise
        return self

    def _has_an_outcome(self) -> bool:
        """A failure waits for the other hosts' greetings, so that one message names them all."""
        if self._failures:
            return {*self._greeted, *self._failures} >= {*self._others}
        return self._can_work and len(self._reached) == len(self._others)

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._is_closing = True
            self._changed.notify_all()
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        for link in self._links.values():
            link.close()
        for link in self._links.values():
            link.wait(max(0.1, deadline - time.monotonic()))

    def _open(self, key: Host | None, host: Host) -> tuple[Link, messages.Hello]:
        passed = {k: v for k, v in os.environb.items() if k.startswith(_PASSED_ON)}
        passed |= {os.fsencode(k): os.fsencode(v) for k, v in self._settings.items()}
        setup = messages.Setup(
            cwd=os.getcwdb(),
            environment=[pair for pair in passed.items() if pair[0] not in _NOT_PASSED_ON],
            modules_folder=os.fsencode(self._folder),
            modules_digest=self._digest,
            share=host.share,
            silence_s=None if host.is_here else _SILENCE_S,
        )
        with self._changed:
            self._check_is_open()
            link = self._links[key] = Link(host)
        link.send(setup)
        hello = link.expect(messages.Hello, _HELLO_TIMEOUT_S)
        if differing := [n for n, ours in self._versions.items() if hello.versions.get(n) != ours]:
            theirs, ours = (
                " and ".join(f"{n} {found[n]}" if found.get(n) else f"no {n}" for n in differing)
                for found in (hello.versions, self._versions)
            )
            raise HostError(
                f"{host.name} has {theirs} in {host.python}, and this machine has {ours}. "
                "Install the same there, or name another interpreter with --python."
            )
        return link, hello

    def _check_is_open(self) -> None:
        if self._is_closing:
            raise HostError("The job has ended.")

    def _await(self, condition: Callable[[], object]) -> None:
        with self._changed:
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._is_closing or condition())
            self._check_is_open()

    def _keep_head(self) -> None:
        here = self._here or Host(socket.gethostname())
        try:
            link, _ = self._open(None, Host(here.name, is_here=True, share=here.share))
            self._await(lambda: len(self._greeted) == len(self._others))
            link.send(messages.StartHead(self._own_ip(), works=self._here is not None))
            ready = link.expect(messages.Ready, _START_TIMEOUT_S)
            with self._changed:
                self.address, self._head_folder = ready.address, os.fsdecode(ready.folder)
                self._can_work = self._here is not None
                self._changed.notify_all()
            link.expect(messages.Ready, None)  # It raises when the head ends.
        except Exception as error:
            if self._fails_in_mid_run(None, error):
                say(f"{error} That was the cluster's head, so the program is stopped.")
                self.on_loss_of_head()

    def _own_ip(self) -> str | None:
        peers = filter(None, (self._greeted[host] for host in self._others))
        own = map(messages.own_address, peers)
        return next((ip for ip in own if not ipaddress.ip_address(ip).is_loopback), None)

    def _keep(self, host: Host) -> None:
        pause_s, told = _FIRST_RETRY_S, set[str]()
        while True:
            try:
                link = self._join(host)
                if told:
                    say(f"{host.name} has joined again.")
                pause_s, told = _FIRST_RETRY_S, set()
                link.expect(messages.Ready, None)  # It raises when the host is lost.
            except Exception as error:
                if not self._fails_in_mid_run(host, error):
                    return
                if len(told) < 2 and str(error) not in told:  # The loss, and why it stays away.
                    say(f"{error}{'' if told else ' The work goes on, and it is tried again.'}")
                    told.add(str(error))
            self._links[host].close()
            self._links[host].wait(_STOP_TIMEOUT_S)
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, _LAST_RETRY_S)

    def _join(self, host: Host) -> Link:
        link, hello = self._open(host, host)
        packed = self._packed() if hello.lacks_modules else None
        with self._changed:
            self._greeted[host] = hello.toward
        self._await(lambda: self.address)
        link.send(messages.Join(self.address, packed))
        link.expect(messages.Reached, _START_TIMEOUT_S)
        with self._changed:
            self._reached.add(host)
            self._changed.notify_all()
        link.expect(messages.Ready, _START_TIMEOUT_S)
        with self._changed:
            self._can_work = True
            self._changed.notify_all()
        return link

    def _fails_in_mid_run(self, key: Host | None, error: Exception) -> bool:
        """Before the program has started, any failure is the whole cluster's."""
        with self._changed:
            if not self._has_started:
                self._failures[key] = str(error)
                self._changed.notify_all()
            return self._has_started and not self._is_closing
