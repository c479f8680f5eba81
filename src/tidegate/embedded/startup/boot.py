"""The head process's first moments, in a new interpreter or in a child of the driver."""

from __future__ import annotations

import functools
import gc
import os
import resource
import signal
import socket
import sys
from typing import Any

import msgspec

from tidegate._os import processes
from tidegate.embedded import wire
from tidegate.embedded.forking import forkserver
from tidegate.embedded.transport import folder
from tidegate.embedded.transport.link import Link


def _leave_the_terminal() -> None:
    """Start a session, and drop the blocked signals that came meanwhile for our owner's group."""
    os.setsid()
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    while signal.sigtimedwait(blocked, 0):
        pass
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def main() -> None:
    """In a new interpreter. Descriptor 3 leads to its owner, and 4 locks its folder."""
    gc.disable()
    processes.become_effective_user()
    for name in os.listdir("/dev/fd"):  # Whatever else the owner let us inherit.
        if int(name) > 4:
            os.closerange(int(name), int(name) + 1)
    run(3, 4, sys.argv[1])


def run(owner_fd: int, lock_fd: int, origin: Any) -> None:
    _leave_the_terminal()
    os.chdir("/")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    processes.set_process_name("tidegate-head")
    processes.adopt_orphans()

    owner = Link(socket.socket(fileno=owner_fd))
    first = owner.next_message()
    if not isinstance(first, wire.Fork):
        return
    config = msgspec.msgpack.decode(first.payload, type=wire.ClusterConfig)
    cluster = os.urandom(8).hex()

    def unlock_and_tidy() -> None:
        os.close(lock_fd)
        folder.tidy(config.folder)

    def prepare_launcher() -> forkserver.PrepareChild:
        owner.close()  # Our death has to close it.
        from tidegate.embedded.forking import seeds
        from tidegate.embedded.node import main as node  # While the head loads the ledger.

        seeds.find_generators()  # Once for all nodes. Each would copy 6 MiB of pages to do it.
        return lambda *child: functools.partial(node.run, cluster, config, *child)

    launcher = forkserver.start("tidegate-launch", prepare_launcher, [lock_fd], unlock_and_tidy)
    in_good_order = False
    try:
        from tidegate.embedded.head.housekeeping import Housekeeping
        from tidegate.embedded.head.loop import Head

        housekeeping = Housekeeping(config.folder, origin, lock_fd)
        in_good_order = Head(
            cluster, config, launcher, owner, origin != "command", housekeeping
        ).run()
    except SystemExit:  # SIGTERM.
        in_good_order = True
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        # All at once, since a large process takes a while to end.
        processes.signal_all(processes.descendants(os.getpid()), signal.SIGKILL)
        forkserver.kill_children()
        if in_good_order and origin == "command":
            folder.unlink(*os.path.split(folder.log_path(config.folder)))
        unlock_and_tidy()
        os._exit(0)
