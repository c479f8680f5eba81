"""What the command and a host's agent tell each other, one line each."""

from __future__ import annotations

import importlib.metadata
import platform
import socket

import msgspec

from tidegate._version import __version__

_MARK = b"tidegate:"
"""A login script may print to the same stream."""

BEAT = b"\n"
BEAT_EVERY_S = 2.0


class Share(msgspec.Struct, frozen=True):
    """What a Slurm allocation has on one node."""

    cpus: int
    memory_bytes: int
    """0 if Slurm does not count memory."""


class Setup(msgspec.Struct, tag=True):
    """The first message. Its `environment` has the token."""

    cwd: bytes
    environment: list[tuple[bytes, bytes]]
    modules_folder: bytes
    modules_digest: str
    share: Share | None
    silence_s: float | None
    """After so long with no beat, the link counts as cut."""


class Hello(msgspec.Struct, tag=True):
    """Every version must be able to read `versions`."""

    versions: dict[str, str | None]
    toward: str | None = None
    """The command's route to this address is the one over which the host reaches it."""
    lacks_modules: bool = False


class StartHead(msgspec.Struct, tag=True):
    ip: str | None
    works: bool
    """Whether this machine is one of the job's hosts, and so offers its resources."""


class Join(msgspec.Struct, tag=True):
    address: str
    modules: bytes | None


class Reached(msgspec.Struct, tag=True):
    """The host can open a connection to the head."""


class Ready(msgspec.Struct, tag=True):
    address: str
    folder: bytes


class Failed(msgspec.Struct, tag=True):
    reason: str


Message = Setup | Hello | StartHead | Join | Reached | Ready | Failed


def encode(message: Message) -> bytes:
    return _MARK + msgspec.json.encode(message) + b"\n"


def decode(line: bytes) -> Message | None:
    """Return None for a line that is no message."""
    try:
        message: Message = msgspec.json.decode(line.partition(_MARK)[2], type=Message)
    except msgspec.DecodeError:
        return None
    return message


def versions() -> dict[str, str | None]:
    """Return what must be equal on all hosts, without importing Ray."""
    try:
        ray = importlib.metadata.version("ray")
    except importlib.metadata.PackageNotFoundError:
        ray = None
    return {"Python": platform.python_version(), "Ray": ray, "tidegate": __version__}


def own_address(toward: str) -> str:
    """Return this machine's address on the route to another. That sends no packet."""
    family, _, _, _, peer = socket.getaddrinfo(toward, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(peer)
        return str(probe.getsockname()[0])
