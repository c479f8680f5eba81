"""What must hold once a program has dropped all its references."""

import gc

import tidegate as tg
from tests.support import eventually
from tidegate.api.lifecycle import engine


def leftovers(actors=0):
    """Return whatever the cluster, or this process's client, still keeps. `actors` may live."""
    gc.collect()
    summary, client = tg.memory_summary(), engine()
    handles = [row for row in summary.references if row.kind == "ACTOR_HANDLE"]
    found = {
        "references": [row for row in summary.references if row not in handles],
        "actors": len({row.object_id for row in handles}) > actors and handles,
        "stored": sum(store.used_bytes + store.spilled_bytes for store in summary.stores.values()),
        "awaited": list(client.refs.awaited),
        "calls": list(client.actors.calls),
        "inline_bytes": client.refs.inline_bytes,
    }
    return {name: what for name, what in found.items() if what}


def assert_nothing_is_kept(actors=0):
    try:
        eventually(lambda: not leftovers(actors), 20)
    except AssertionError:
        raise AssertionError(leftovers(actors)) from None
