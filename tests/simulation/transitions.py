"""Checks each change of a record's state against the ledger's table, as it is made."""

import contextlib

from tidegate.embedded.ledger import model
from tidegate.embedded.ledger.states import TRANSITIONS

RECORDS = model.Task, model.Actor, model.Worker, model.Node, model.Group


@contextlib.contextmanager
def checked_transitions(seen):
    """Add each change to the set `seen`. The ledger itself spends no time on this."""
    slots = {record: record.state for record in RECORDS}

    def checking(slot):
        def change(record, new):
            old = slot.__get__(record)
            if new is not old:
                assert (old, new) in TRANSITIONS, f"{record} may not go from {old} to {new}"
                seen.add((old, new))
            slot.__set__(record, new)

        return property(slot.__get__, change)

    for record, slot in slots.items():
        record.state = checking(slot)
    try:
        yield
    finally:
        for record, slot in slots.items():
            record.state = slot
