"""The hosts of a job, and the command that runs something on each."""

from __future__ import annotations

import os
import re
import shlex
import socket
import sys
from collections.abc import Sequence
from typing import NamedTuple

from tidegate.launch import slurm
from tidegate.launch.messages import Share

_SSH_OPTIONS = ("BatchMode=yes", "ConnectTimeout=20", "ServerAliveInterval=5")


class Host(NamedTuple):
    name: str
    python: str = sys.executable
    is_here: bool = False
    slurm_id: str | None = None
    share: Share | None = None

    def command(self, words: Sequence[str]) -> list[str]:
        if self.is_here:
            return list(words)
        if self.slurm_id is not None:
            return [*slurm.step_on(self.name, self.slurm_id), *words]
        options = (word for option in _SSH_OPTIONS for word in ("-o", option))
        return ["ssh", "-T", *options, "--", self.name, f"exec {shlex.join(words)}"]


def names_in(text: str) -> list[str]:
    """Read the value of --hosts. ssh may put a name into a ProxyCommand, which a shell runs."""
    names = [name for name in re.split(r"[,\s]+", text) if name]
    for name in names:
        if not re.fullmatch(r"[\w\[][\w.@:%\[\]/+-]*", name):
            raise ValueError(f"{name!r} is not a host's name. Give names as for ssh: a,user@b.")
        if names.count(name) > 1:
            raise ValueError(f"--hosts names {name} twice. Each host gives all of its CPUs once.")
    if not names:
        raise ValueError("--hosts names no host. Give names as for ssh: a,user@b.")
    return names


def by_ssh(names: Sequence[str], python: str | None) -> list[Host]:
    own = socket.gethostname()
    here = next((n for n in names if n in ("localhost", own, own.partition(".")[0])), None)
    return [Host(name, python or sys.executable, name == here) for name in names]


def of_allocation(python: str | None) -> list[Host]:
    nodes, here = slurm.allocation(), slurm.this_node()
    return [
        Host(name, python or sys.executable, name == here, os.environ["SLURM_JOB_ID"], share)
        for name, share in nodes.items()
    ]
