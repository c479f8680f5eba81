"""What one use of Ray, from `init` to `shutdown`, shares with its references and handles."""

from __future__ import annotations

import ray

from tidegate.exceptions import ENDED_SESSION, RaySystemError


class Session:
    __slots__ = ("ended", "is_resolving")

    def __init__(self) -> None:
        self.ended = False
        self.is_resolving = False
        """Ray's own thread may not yet have seen a call that has references as arguments."""

    def check(self) -> None:
        if self.ended or not ray.is_initialized():
            raise RaySystemError(ENDED_SESSION)
