"""Numbers for what the head makes, and ids as people see them."""

from __future__ import annotations

import itertools

from tidegate.embedded import wire


class Ids:
    def __init__(self, cluster: str) -> None:
        self.cluster = cluster
        self.new_number = itertools.count(1).__next__
        """For a node, a client or a scope."""
        self.next_order = itertools.count().__next__
        """For whatever must be told apart by age."""

    def hex(self, an_id: int) -> str:
        return wire.to_hex(self.cluster, an_id)

    def from_hex(self, text: str) -> int:
        return wire.from_hex(self.cluster, text)
