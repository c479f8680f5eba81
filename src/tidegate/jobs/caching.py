"""`cache=` for the calls of one function, in a map or an executor."""

from __future__ import annotations

import pickle
from typing import Any

from tidegate.cache import reads, results
from tidegate.cache.keys import Key, Keyer
from tidegate.cache.reasons import Reasons
from tidegate.cache.store import Entry, Store
from tidegate.jobs import packing
from tidegate.serialization import attachments
from tidegate.serialization.attachments import Packed

Ticket = tuple[bytes, int]
"""A call's key, and how many equal calls came before it."""


class Caching:
    def __init__(self, store: Store, keyer: Keyer, repeats: results.Repeats, is_map: bool) -> None:
        self.store, self.keyer, self._repeats = store, keyer, repeats
        self.pickled_outside = pickle.dumps(keyer.outside)
        self.reasons = Reasons(store.folder, keyer)
        self._folders: dict[reads.Path, bool] | None = {} if is_map else None
        """A map looks at each folder once."""

    def look_up(self, key: Key, given: Any) -> tuple[results.Found, Ticket]:
        repeat, known = self._repeats.next(key.digest), self._folders
        found = results.look_up(
            self.store.get, self.keyer, key, repeat, given, {} if known is None else known
        )
        if found.value is results.MISSING:
            self.reasons.note(found.change)
        elif not found.is_random:
            self._repeats.forget(key.digest)
        return found, (key.digest, repeat)

    def entry(self, ticket: Ticket, encoded_reads: bytes, packed: Packed) -> Entry:
        if not results.is_random(encoded_reads):
            self._repeats.forget(ticket[0])
        pieces = attachments.flatten(packing.with_lasting_names(packed))
        return results.key_for(*ticket, encoded_reads), (encoded_reads, *pieces)
