"""Results into a cache's entries, and back."""

from __future__ import annotations

from typing import Any

from tidegate.cache.keys import Key
from tidegate.serialization import attachments

MISSING: Any = object()


def load(entry: bytes | None, key: Key) -> Any:
    """Return MISSING for an entry that no longer loads, as when a library has dropped a class."""
    if entry is None:
        return MISSING
    try:
        return attachments.unpack(attachments.unflatten(entry), key.classes.__getitem__)
    except MemoryError:
        raise
    except Exception:
        return MISSING


def references_warning(name: str) -> str:
    return (
        f"A result of {name}() is not kept, because it holds an ObjectRef or an actor's handle, "
        "which ends with its cluster. Return the value itself."
    )
