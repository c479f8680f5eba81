"""The commands that the ledger has decided on, until the loop around it takes them."""

from __future__ import annotations

from collections import defaultdict

from tidegate.embedded import wire

Commands = dict[int, list[wire.Message]]
"""Messages by the number of their receiver. Those for `wire.HEAD` are for the loop itself."""


class Outbox:
    def __init__(self) -> None:
        self.commands: defaultdict[int, list[wire.Message]] = defaultdict(list)
        """Hot paths add to this themselves, which saves a call."""

    def send(self, receiver: int, message: wire.Message) -> None:
        self.commands[receiver].append(message)

    def reply(self, client: int, request: int, body: object = None) -> None:
        if request:
            self.send(client, wire.Reply(request, wire.encode(body)))

    def refuse(self, client: int, request: int, text: str, kind: str = "ValueError") -> None:
        self.send(client, wire.Reply(request, b"", wire.Failure(kind, text)))

    def take(self) -> Commands:
        if not self.commands:
            return {}
        commands, self.commands = self.commands, defaultdict(list)
        return commands
